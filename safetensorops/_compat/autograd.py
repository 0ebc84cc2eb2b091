"""Looking into autograd graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat.tensors import unobserved

Node = Any
RUN_BACKWARD = "torch._C._ImperativeEngine.run_backward"

_private: Any = torch._C
current_node: Callable[[], Node] = _private._current_autograd_node


def without_saved_tensors() -> str | None:
    return None if hasattr(_private._autograd.SavedTensor, "data") else "this torch does not show saved tensors"


def clock() -> int:
    """Orders events against nodes: a node that this thread has already made has a lower `birth`."""
    return int(_private._autograd._get_sequence_nr())


def birth(node: Node) -> int:
    return int(node._sequence_nr())


def identity(tensor: Tensor) -> int:
    """Tells tensors apart without holding them."""
    return int(tensor._cdata)


def accumulator_of(leaf: Tensor) -> Node:
    """The node that sums the leaf's gradients. If no graph holds one, it dies with the result."""
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        return leaf.view_as(leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]


def roots(outputs: Any) -> list[Node]:
    """The nodes at which a backward from these tensors or gradient edges begins."""
    nodes = [output.grad_fn if isinstance(output, Tensor) else getattr(output, "node", None) for output in outputs]
    return [node for node in nodes if node is not None]


def nodes_behind(outputs: Any) -> Iterator[Node]:
    pending = roots(outputs)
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
    return () if without_saved_tensors() else tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_by(node: Node) -> list[Tensor]:
    """What the node has saved for backward. No unpack hook is run, so packed tensors are left out."""
    found = []
    kind: Any = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # an earlier backward has released them
            continue
        found += [
            item.data
            for item in (saved if isinstance(saved, tuple) else [saved])
            if item is not None and item.unpack_hook is None
        ]
    return [value for value in found if isinstance(value, Tensor)]


def before_nodes(nodes: Iterable[Node], check: Callable[[Node], None]) -> Callable[[object], None]:
    """Call `check(node)` as backward reaches each node. Returns a function that undoes this."""
    handles = [node.register_prehook(lambda _: check(current_node())) for node in nodes]

    def remove(_: object) -> None:
        for handle in handles:
            handle.remove()

    return remove


def bump_versions(tensors: list[Tensor]) -> None:
    """Tell autograd that the values have changed in place."""
    try:
        torch.autograd.graph.increment_version(tensors)
    except TypeError:  # older releases take one at a time
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)


def without_version_bumps() -> str | None:
    return None if hasattr(torch.autograd.graph, "increment_version") else "this torch cannot bump a version"


def is_version_error(error: BaseException) -> bool:
    return type(error) is RuntimeError and "modified by an inplace operation" in str(error)
