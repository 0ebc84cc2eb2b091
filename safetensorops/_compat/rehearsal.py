"""Running dynamo's graph eagerly, for comparison, where that can have no effect beyond its own arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from safetensorops._compat import private
from safetensorops._findings.interruptions import tolerating

_flatten = private.needed("torch.utils._pytree.tree_flatten")
_set_grad_enabled = private.optional("torch._C._set_grad_enabled")
_HOMES_OF_OPERATORS = frozenset(
    "builtins math _operator torch torch.functional torch.nn.functional torch._tensor torch._ops.aten torch._C._nn "
    "torch._C._fft torch._C._linalg torch._C._special".split()
)
_STEPS = frozenset("ceil floor floor_divide fmod frac heaviside remainder round sgn sign trunc".split())


class Rehearsal(NamedTuple):
    results: Sequence[Any]
    is_continuous: bool
    """False if a rounding error could have tipped a decision, or if it made memory without writing it."""


class _UnrepeatableError(Exception):
    pass


class _Watching(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_continuous = True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if function.namespace not in ("aten", "prim") or _draws_numbers(function, args, kwargs):
            raise _UnrepeatableError
        result = function(*args, **kwargs)
        if any(each.is_floating_point() for each in _tensors(args)):
            decides = name.rstrip("_") in _STEPS or not all(each.is_floating_point() for each in _tensors(result))
            self.is_continuous &= not decides
        self.is_continuous &= "empty" not in name
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _flatten(tree)[0] if isinstance(leaf, Tensor)]


def _draws_numbers(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in function.tags:
        return False
    names = [argument.name for argument in function._schema.arguments]
    return "dropout_p" not in names or bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))


def _can_be_abandoned(node: Any) -> bool:
    """Whether it is an operator, as opposed to a switch of autocast, a stream or a transform that would stay thrown."""
    if node.op != "call_function":
        return bool(node.op != "call_module")
    return node.target is _set_grad_enabled or getattr(node.target, "__module__", None) in _HOMES_OF_OPERATORS


def rehearse(module: Any, arguments: Sequence[Any]) -> Rehearsal | None:
    """None if the graph draws random numbers, calls anything but torch's own operators, or fails."""
    if all(map(_can_be_abandoned, module.graph.nodes)):
        with tolerating(Exception), torch.no_grad(), _Watching() as watching:
            return Rehearsal(module.forward(*arguments), watching.is_continuous)
    return None
