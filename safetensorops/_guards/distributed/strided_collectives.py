"""Gloo takes a strided tensor for a flat one.

It sends and receives `numel` elements from a tensor's first address on, so the order in memory is the order on the
wire. A dense tensor in any order is right if the peers' have the same order, which no rank can see. So a call is
changed only if this rank's own operands show it to be wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from safetensorops import _hooks
from safetensorops._checking.guards import Operator, Order
from safetensorops._checking.rule import Followup, Function, Instead, Rule
from safetensorops._checking.scanning import can_scan_on_host
from safetensorops._compat.switches import no_modes_no_grad, no_version_bump
from safetensorops._compat.tensors import is_channels_last, is_dense
from safetensorops._hooks.triggers import not_contiguous, on_device
from safetensorops._memory.geometry import Geometry
from safetensorops._operators import collectives, works
from safetensorops._operators.call import Call

STRIDED_COLLECTIVE = Rule(
    "strided-collective",
    summary="A gloo collective takes a strided tensor for a flat one.",
    explanation="Several of gloo's collectives ignore strides. A broadcast of a column overwrites the other "
    "columns, an all-reduce of an expanded gradient runs past the end of its memory, and a scatter of transposed "
    "tensors into a contiguous one shuffles the elements.",
    remedy="give the collective contiguous tensors, and copy its result back",
)

DenseStrides = tuple[int, ...]
"""The strides of a dense tensor, with 0 for each dimension of size 1."""


def _order(tensor: Tensor) -> DenseStrides | None:
    """None if the tensor has gaps or overlaps itself."""
    return _order_of(Geometry.of(tensor)) if is_dense(tensor) else None


def _order_of(geometry: Geometry) -> DenseStrides:
    return tuple(stride if size > 1 else 0 for size, stride in zip(geometry.sizes, geometry.strides, strict=True))


def _row_major(tensor: Tensor) -> DenseStrides:
    return _order_of(Geometry.contiguous(tensor.shape, 0))


def _order_of_clone(tensor: Tensor) -> DenseStrides | None:
    with no_modes_no_grad():
        return _order(torch.empty_like(tensor, device="meta"))


class _StandIns(works.Ending):
    """The copies that take the place of one call's operands."""

    def __init__(self) -> None:
        self.given = []
        self._first_fault: str | None = None
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._copies_back: list[tuple[Tensor, Tensor]] = []
        self._overfull: list[Tensor] = []
        self._report_later = STRIDED_COLLECTIVE.as_callback(_report_lost_values)

    def replace(self, tensor: Tensor, order: DenseStrides | None = None, *, is_written: bool = False) -> Tensor:
        """The tensor, or else a copy of it, in this order or row-major."""
        order = order or _row_major(tensor)
        if not tensor.numel() or _order(tensor) == order:
            return tensor
        with no_modes_no_grad():
            copy = tensor.new_empty_strided(tensor.shape, [stride or 1 for stride in order]).copy_(tensor)
            if is_written:
                self._copies_back.append((tensor.detach(), copy))
        self.given.append(tensor)
        self._originals[id(copy)] = tensor, copy
        self._first_fault = self._first_fault or _describe(tensor)
        return copy

    def in_place_of(self, call: Call, doubt: str = "", /, **operands: Any) -> Followup | None:
        """`doubt` says what may still be wrong afterwards."""
        if self._first_fault is None or STRIDED_COLLECTIVE.goes_unrepaired(self._first_fault):
            return None
        tell = STRIDED_COLLECTIVE.notice if doubt else STRIDED_COLLECTIVE.repaired
        tell(f"{self._first_fault}; a copy has taken its place{doubt}")
        extend = partial(works.with_ending, ending=self, is_async=call.arguments.get("async_op", True))
        return Followup(*call.replacing(**operands), after=lambda result: Instead(extend(result)))

    def finish(self) -> None:
        _hooks.call_as(STRIDED_COLLECTIVE.name, self._copy_back)

    def _copy_back(self) -> None:
        with no_modes_no_grad(), no_version_bump():  # a collective leaves versions and graphs alone
            for tensor, copy in self._copies_back:
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor[once].copy_(copy[once])
                if not _agree(tensor, copy):
                    self._overfull.append(tensor)

    def verify(self) -> None:
        if self._overfull:
            self._report_later(self._overfull.pop())

    def restore(self, results: Any) -> Any:
        if isinstance(results, (list, tuple)):
            return type(results)(map(self.restore, results))
        return self._originals.get(id(results), (results,))[0]


def _describe(tensor: Tensor) -> str:
    fault = "would be taken for a flat one" if _order(tensor) is None else "is not laid out like the other operands"
    return f"a tensor of size {tuple(tensor.shape)} and strides {tensor.stride()} {fault}"


def _agree(tensor: Tensor, result: Tensor) -> bool:
    """Gloo adds the ranks up in another order for each part of a tensor, so equal sums may be rounded apart."""
    if torch.equal(tensor, result):
        return True
    is_rounded = tensor.is_floating_point() or tensor.is_complex()
    return is_rounded and torch.allclose(tensor, result, torch.finfo(tensor.dtype).eps ** 0.5, 0, equal_nan=True)


def _report_lost_values(tensor: Tensor) -> None:
    STRIDED_COLLECTIVE.report(
        f"differing values have arrived for elements that share memory, in a tensor of size {tuple(tensor.shape)} "
        f"and strides {tensor.stride()}",
        remedy="receive into a tensor that is not expanded, such as a clone()",
    )


def _gloo_group(call: Call) -> Any:
    """None unless gloo will be handed ordinary host tensors. Other backends check strides, or know better."""
    group = collectives.group_of(call.arguments)
    are_ordinary = all(can_scan_on_host(each) and not each.is_quantized for each in call.tensors())
    return group if are_ordinary and collectives.host_backend(group) == "gloo" else None


def _guard(*operators: str) -> Callable[[Function], Function]:
    return STRIDED_COLLECTIVE.before(
        *map(Operator.named, operators), when=not_contiguous() & ~on_device(), order=Order.LAST
    )


def _have_one_size(tensors: list[Tensor]) -> bool:
    """If not, torch raises."""
    return len({tensor.shape for tensor in tensors}) == 1


@_guard("c10d::broadcast_")
def repair_broadcast(call: Call, /, tensors: list[Tensor], root_tensor: int = 0) -> Followup | None:
    """Only one of the tensors travels, and the others are copied from it."""
    if (group := _gloo_group(call)) is None or group.size() == 1 or not 0 <= root_tensor < len(tensors):
        return None
    if _order(tensors[root_tensor]) is not None:
        return None
    stand_ins, operands = _StandIns(), list(tensors)
    operands[root_tensor] = stand_ins.replace(tensors[root_tensor], is_written=bool(call.writes))
    return stand_ins.in_place_of(call, tensors=operands)


@_guard("c10d::allreduce_", "c10d::reduce_")
def repair_reduction(call: Call, /, tensors: list[Tensor], root_rank: int | None = None) -> Followup | None:
    if (group := _gloo_group(call)) is None or group.size() * len(tensors) == 1 or not _have_one_size(tensors):
        return None
    orders = set(map(_order, tensors))
    if len(orders) == 1 and None not in orders:
        return None
    stand_ins, gets_result = _StandIns(), root_rank in (None, group.rank())
    return stand_ins.in_place_of(call, tensors=[stand_ins.replace(each, is_written=gets_result) for each in tensors])


@_guard("_c10d_functional::all_reduce_", "_c10d_functional::broadcast_")
def repair_functional(call: Call, /, input: Tensor) -> Followup | None:
    if (group := _gloo_group(call)) is None or group.size() == 1 or _order(input) is not None:
        return None
    stand_ins = _StandIns()
    return stand_ins.in_place_of(call, input=stand_ins.replace(input, is_written=bool(call.writes)))


@_guard("c10d::scatter_")
def repair_scatter(call: Call, /, output_tensors: list[Tensor], input_tensors: list[list[Tensor]]) -> Followup | None:
    """The root cannot see how its peers' outputs are laid out. It changes a dense part of theirs only to row-major."""
    if (group := _gloo_group(call)) is None or len(output_tensors) != 1 or not _have_one_size(call.tensors()):
        return None
    stand_ins, order, rank = _StandIns(), _order(output_tensors[0]), group.rank()
    own = [each for inputs in input_tensors for each in inputs[rank:][:1]]
    is_own_part_right = order is not None and all(_order(each) == order for each in own)
    converts_all = not is_own_part_right and order in (None, _row_major(output_tensors[0]))
    inputs = [
        [
            stand_ins.replace(each, order) if converts_all or peer == rank or not _order(each) else each
            for peer, each in enumerate(inputs)
        ]
        for inputs in input_tensors
    ]
    output = stand_ins.replace(output_tensors[0], order, is_written=True)
    is_unsure = not (is_own_part_right or converts_all) and any(_order(each) != order for row in inputs for each in row)
    doubt = ", but a peer's part is right only if that peer's output is laid out like it" * is_unsure
    return stand_ins.in_place_of(call, doubt, output_tensors=[output], input_tensors=inputs)


@_guard("c10d::reduce_scatter_")
def repair_reduce_scatter(
    call: Call, /, output_tensors: list[Tensor], input_tensors: list[list[Tensor]]
) -> Followup | None:
    """Gloo adds the output, filled with this rank's part, to the clones that the peers make of theirs."""
    if (group := _gloo_group(call)) is None or group.size() == 1 or not _have_one_size(call.tensors()):
        return None
    if len(output_tensors) != 1 or [len(inputs) for inputs in input_tensors] != [group.size()]:
        return None
    (output,), (inputs,) = output_tensors, input_tensors
    is_expanded = any(size > 1 and not stride for size, stride in zip(output.shape, output.stride(), strict=True))
    if is_expanded or _order(output) == _order_of_clone(inputs[group.rank()]):  # torch raises for the former
        return None
    stand_ins = _StandIns()
    output = stand_ins.replace(output, is_written=True)
    inputs = [each if _order_of_clone(each) == _row_major(each) else stand_ins.replace(each) for each in inputs]
    return stand_ins.in_place_of(call, output_tensors=[output], input_tensors=[inputs])


@_guard("c10d::alltoall_base_")
def repair_all_to_all(call: Call, /, output: Tensor, input: Tensor) -> Followup | None:
    """Both are cut into rows. Torch raises for an input that is neither contiguous nor channels-last."""
    if _gloo_group(call) is None or not (input.is_contiguous() or is_channels_last(input)):
        return None
    used = [tensor for tensor in (output, input) if tensor.numel()]
    rows = {_order_of_rows(tensor) for tensor in used}
    if len(rows) == 1 and None not in rows:
        return None
    stand_ins = _StandIns()
    output, input = stand_ins.replace(output, is_written=True), stand_ins.replace(input)
    return stand_ins.in_place_of(call, output=output, input=input)


def _order_of_rows(tensor: Tensor) -> tuple[torch.Size, DenseStrides] | None:
    """None unless the rows lie one after another."""
    order = _order(tensor)
    return (tensor.shape[1:], order[1:]) if order and order[0] == _row_major(tensor)[0] else None
