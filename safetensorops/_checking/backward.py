"""Objecting to calls whose forward is sound, and whose backward is not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safetensorops._checking.causes import here
from safetensorops._checking.rule import Rule
from safetensorops._compat.autograd import running_backward_pass
from safetensorops._compat.tensors import is_real, layers_of
from safetensorops._operators.call import Call

_told_in_pass: dict[str, int] = {}
"""Per rule, the last backward pass in which a hook on a node has reported."""


def is_backward(call: Call) -> bool:
    """Whether it is an operator of backward, which compiled graphs call without any node that a hook could be on."""
    return call.operator.endswith("_backward")


def was_told_by_node(rule: Rule) -> bool:
    return _told_in_pass.get(rule.name, -1) == running_backward_pass() != -1


def has_backward(result: Any) -> bool:
    return bool(_nodes_of(result))


def _nodes_of(result: Any) -> list[Any]:
    """Under torch.func, each level of differentiation has a graph of its own."""
    layers = layers_of(result)
    return [layer.grad_fn for layer in layers if layer.grad_fn is not None] if is_real(layers[-1]) else []


def check_before_backward(rule: Rule, result: Any, find_fault: Callable[[], str | None]) -> None:
    """If backward ever passes through `result`, first ask for a fault, and report it with the forward line."""
    if not (nodes := _nodes_of(result)):
        return
    cause = here()

    def check(gradients: tuple[Any, ...]) -> None:
        if any(gradient is not None for gradient in gradients) and (fault := find_fault()) is not None:
            rule.report(fault, cause=cause)
            _told_in_pass[rule.name] = running_backward_pass()

    for node in nodes:
        node.register_prehook(rule.as_callback(check))


def refuse_backward(rule: Rule, result: Any, fault: str) -> None:
    check_before_backward(rule, result, lambda: fault)
