"""Looking into autograd graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat import dynamo, private
from safetensorops._compat.switches import no_modes_with_grad
from safetensorops._findings.interruptions import is_interruption, tolerating
from safetensorops._system import frames

Node = Any
RUN_BACKWARD = "torch._C._ImperativeEngine.run_backward"
FUNCTION_ENTRY = "torch._C._are_functorch_transforms_active"
"""What the `apply` of a custom Function calls before forward."""
APPLY_CODE = getattr(torch.autograd.Function.apply, "__code__", None)
"""None where `apply` is written in C++, as in torch 2.16. It is not seen then."""
SET_HOOKS = "torch.Tensor._backward_hooks"
"""What a tensor's first `register_hook` sets."""

_is_forward_ad_on = private.optional("torch._C._is_fwd_grad_enabled", lambda: False)
_will_run = private.needed("torch._C._will_engine_execute_node")

current_node: Callable[[], Node] = private.needed("torch._C._current_autograd_node")
running_backward_pass: Callable[[], int] = private.optional("torch._C._current_graph_task_id", lambda: -1)
"""A number of its own for each; -1 outside any."""
next_sequence_number: Callable[[], int] = private.needed("torch._C._autograd._get_sequence_nr")
"""The nodes that this thread has made so far have lower ones. Each thread counts for itself."""


def why_no_saved_tensors() -> str | None:
    has_data = hasattr(private.optional("torch._C._autograd.SavedTensor"), "data")
    return None if has_data else "this torch does not show saved tensors"


def sequence_number(node: Node) -> int:
    return int(node._sequence_nr())


def identity(tensor: Tensor) -> int:
    """Tells tensors apart without holding them."""
    return int(tensor._cdata)


def accumulator_of(leaf: Tensor) -> Node:
    """The node that sums the leaf's gradients. If no graph holds one, it dies with the result."""
    with no_modes_with_grad():
        return leaf.view_as(leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]


def roots(outputs: Any) -> list[Node]:
    """The nodes at which a backward from these tensors or gradient edges begins."""
    nodes = [output.grad_fn if isinstance(output, Tensor) else getattr(output, "node", None) for output in outputs]
    return [node for node in nodes if node is not None]


def nodes_behind(outputs: Any) -> Iterator[Node]:
    return nodes_from(roots(outputs))


def nodes_from(starts: list[Node]) -> Iterator[Node]:
    pending = list(starts)
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)


@cache
def _saved_names(kind: Any) -> tuple[str, ...]:
    return () if why_no_saved_tensors() else tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_by(node: Node, *, apart_from: tuple[str, ...] = ()) -> list[Tensor]:
    """What the node has saved for backward. No unpack hook is run, so packed tensors are left out."""
    found = []
    kind: Any = type(node)
    for name in _saved_names(kind):
        if name.endswith(apart_from):
            continue
        saved = None
        with tolerating(RuntimeError):  # an earlier backward has released them
            saved = getattr(node, name)
        found += [
            item.data
            for item in (saved if isinstance(saved, tuple) else [saved])
            if item is not None and item.unpack_hook is None
        ]
    return [value for value in found if isinstance(value, Tensor)]


def is_custom(node: Node) -> bool:
    """Whether it is the `ctx` of a custom Function."""
    return isinstance(node, torch.autograd.function.FunctionCtx)


def needed_by(node: Node) -> list[Tensor]:
    """The saved tensors that its backward reads, and those that a custom Function has made attributes of `ctx`."""
    unread = ("_running_mean", "_running_var") if getattr(node, "_saved_training", False) else ()
    kept = [each for each in vars(node).values() if isinstance(each, Tensor)] if is_custom(node) else []
    return saved_by(node, apart_from=unread) + kept


def sees_change_itself(node: Node) -> bool:
    """Whether torch is about to raise its own error, for a saved tensor whose version has moved on."""
    kind: Any = type(node)
    try:
        for name in _saved_names(kind):
            getattr(node, "saved_tensors" if is_custom(node) else name.removeprefix("_raw"), None)
    except RuntimeError as error:
        if is_interruption(error):
            raise
        return True
    return False


def is_in_function() -> bool:
    """Whether the forward of a custom Function may be running. That is where torch turns forward-mode AD off."""
    return not _is_forward_ad_on()


def inputs_of_function() -> tuple[Any, ...]:
    """Those of the `apply` that makes the present call."""
    frame = frames.of_hooked_call()
    return () if frame is None else tuple(frame.f_locals.get("args", ()))


def will_run(node: Node) -> bool:
    """Whether the running backward needs this node."""
    with tolerating(RuntimeError):  # it is a leaf whose gradient torch.autograd.grad is to return
        return bool(_will_run(node))
    return True


def _is_backward_compiled() -> bool:
    """Compiled autograd would trace our hooks into its graph."""
    return bool(private.find("torch._dynamo.compiled_autograd:compiled_autograd_enabled"))


def _removed_on_exit(on_call_exit: Callable[[Callable[[], None]], object]) -> list[Any]:
    """A list for the handles of hooks."""
    current_node()  # if it is missing, that must show here, in a check, and not in the program's backward
    handles: list[Any] = []

    def remove() -> None:
        for handle in handles:
            handle.remove()

    on_call_exit(remove)
    return handles


def after_nodes(
    nodes: Iterable[Node], check: Callable[[Node, Any], None], on_call_exit: Callable[[Callable[[], None]], object]
) -> None:
    """As `before_nodes`, but call `check(node, gradients)` with what each node has computed."""
    nodes = () if _is_backward_compiled() else nodes
    hook = dynamo.skipped(lambda gradients, _: check(current_node(), gradients))
    _removed_on_exit(on_call_exit).extend(node.register_hook(hook) for node in nodes)


def before_nodes(
    nodes: Iterable[Node], check: Callable[[Node], None], on_call_exit: Callable[[Callable[[], None]], object]
) -> None:
    """Call `check(node)` as backward reaches each node, until what is given to `on_call_exit` is called."""
    nodes = () if _is_backward_compiled() else nodes
    hook = dynamo.skipped(lambda _: check(current_node()))
    _removed_on_exit(on_call_exit).extend(node.register_prehook(hook) for node in nodes)


def bump_versions(tensors: list[Tensor]) -> None:
    """Tell autograd that the values have changed in place."""
    with tolerating(TypeError):
        return torch.autograd.graph.increment_version(tensors)
    for tensor in tensors:  # older releases take one at a time
        torch.autograd.graph.increment_version(tensor)
    return None


def why_no_version_bumps() -> str | None:
    return None if hasattr(torch.autograd.graph, "increment_version") else "this torch cannot bump a version"


def is_version_error(error: BaseException) -> bool:
    return type(error) is RuntimeError and "modified by an inplace operation" in str(error)
