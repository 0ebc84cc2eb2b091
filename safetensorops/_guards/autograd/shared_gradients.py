"""A backward writes to a gradient that autograd has also handed to another branch."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from safetensorops import _hooks
from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd
from safetensorops._compat.tensors import is_real
from safetensorops._guards.autograd.needed_values import check_at_use
from safetensorops._hooks import AddressSet
from safetensorops._hooks.training import called_from, storage_key
from safetensorops._hooks.triggers import ALWAYS, WRITTEN, nonempty, watched
from safetensorops._memory.regions import Region
from safetensorops._operators.call import Call

SHARED_GRADIENT = Rule(
    "shared-gradient",
    summary="A custom backward or a hook changes its gradient in place, while another branch still waits for it.",
    explanation="An addition hands one gradient tensor to both of its operands, without a copy. `grad.mul_(2)` in one "
    "branch then changes the gradient of the other. The same code is right wherever nothing shares the gradient, so "
    "it passes its own tests.",
    remedy="return a new tensor, as grad * 2 does",
    strict=True,
)


class _Waiting(NamedTuple):
    """A gradient that lies in the engine until a node runs."""

    node: autograd.Node
    giver: str
    region: Region


_python_in_graphs = AddressSet()
"""It has a member if a custom Function or a hook has joined some graph since the last backward."""
_waiting = AddressSet()
"""For each storage, its gradients by their node's id and input."""


@SHARED_GRADIENT.before(autograd.FUNCTION_ENTRY, when=~nonempty(_python_in_graphs) & called_from(autograd.APPLY_CODE))
@SHARED_GRADIENT.before(autograd.SET_HOOKS, when=~nonempty(_python_in_graphs))
def note_python(*_: Any) -> None:
    _python_in_graphs.add(1)


@SHARED_GRADIENT.before(autograd.RUN_BACKWARD, when=nonempty(_python_in_graphs) if autograd.APPLY_CODE else ALWAYS)
def follow_gradients(_: Any, tensors: Any, *__: Any, **___: Any) -> None:
    nodes = list(autograd.nodes_behind(tensors))
    if not (_python_in_graphs or any(map(autograd.is_custom, nodes))):
        return
    _python_in_graphs.discard(1)
    backward = _Pass(nodes)
    _hooks.on_call_exit(backward.end)
    check_at_use(SHARED_GRADIENT, nodes, lambda _, node: backward.take(node))
    givers = (node for node in nodes if node.next_functions)
    autograd.after_nodes(givers, SHARED_GRADIENT.as_callback(backward.give), _hooks.on_call_exit)


class _Pass:
    """Mirrors the engine's buffers, in which each node's gradients wait for it."""

    def __init__(self, nodes: list[autograd.Node]) -> None:
        self._nodes = nodes  # or their ids would not last
        self._storages: dict[int, dict[int, int]] = {}
        """By a node's id and input, the storage of what waits there. It is 0 for a sum, which is the engine's own."""

    def give(self, giver: autograd.Node, gradients: tuple[Tensor | None, ...]) -> None:
        for gradient, (node, position) in zip(gradients, giver.next_functions, strict=False):
            if gradient is None or node is None:
                continue
            inputs = self._storages.setdefault(id(node), {})
            if position in inputs or not is_real(gradient) or gradient.is_nested:
                _forget(inputs.get(position, 0), (id(node), position))
                inputs[position] = 0
            elif storage := inputs.setdefault(position, storage_key(gradient)):
                _waiting[storage] = waiting = _waiting.get(storage) or {}
                waiting[id(node), position] = _Waiting(node, giver.name(), Region.of(gradient))

    def take(self, node: autograd.Node) -> None:
        self._release(id(node))

    def end(self) -> None:
        for node_id in list(self._storages):
            self._release(node_id)

    def _release(self, node_id: int) -> None:
        for position, storage in self._storages.pop(node_id, {}).items():
            _forget(storage, (node_id, position))


def _forget(storage: int, slot: tuple[int, int]) -> None:
    if storage and (waiting := _waiting.get(storage)) is not None:
        waiting.pop(slot, None)
        if not waiting:
            _waiting.discard(storage)


@SHARED_GRADIENT.before(EVERY_OPERATOR, when=watched(_waiting, WRITTEN))
def check_write(call: Call, /) -> None:
    if (running := autograd.current_node()) is None:
        return
    for tensor in call.writes:
        storage = storage_key(tensor)
        for node, giver, region in list(((storage and _waiting.get(storage)) or {}).values()):
            if node is not running and region.overlaps(Region.of(tensor)) and autograd.will_run(node):
                SHARED_GRADIENT.report(
                    f"it changes a gradient of size {tuple(tensor.shape)} that {giver} has also given to {node.name()}"
                )
                return
