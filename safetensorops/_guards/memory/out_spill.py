"""out= resizes a tensor whose memory is also someone else's."""

from __future__ import annotations

from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import PASS_UNCACHED, Rule
from safetensorops._compat import storages
from safetensorops._compat.tensors import base_of, storage_of, view_count
from safetensorops._guards.memory.reallocation import on_the_same_storage, predicted_shapes
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import OUT, READ, has_elements, leaves_room, may_overlap, not_contiguous
from safetensorops._memory.geometry import Geometry
from safetensorops._operators.call import Call

_REMEDY = "give out= the shape of the result and memory of its own, or assign the result instead"

OUT_SPILL = Rule(
    "out-spill",
    summary="out= has resized a view over its neighbours, or a tensor that is also an input.",
    explanation="When out= has the wrong shape, torch resizes it where it lies. A row of a table then grows "
    "over the rows after it, and an input is resized before it is read. Only the kernel knows the shape of "
    "its result, so this rule objects just after the write.",
    remedy=_REMEDY,
)

OUT_SPILL_EARLY = Rule(
    "out-spill-early",
    summary="out= is about to resize a view over its neighbours, or a tensor that is also an input.",
    explanation="The same fault as out-spill, refused before anything is written. The shape of the result "
    "comes from a dry run on the meta device, which is too slow for the default tier.",
    remedy=_REMEDY,
    strict=True,
)


@OUT_SPILL.after(EVERY_OPERATOR, when=has_elements(OUT), outcome=Outcome.RESHAPED)
def check_what_was_written(call: Call, snapshot: list[Any], /) -> None:
    operands, outs = _Operands(call), set(map(id, call.outs))
    for tensor, storage, former, nbytes in on_the_same_storage(snapshot):
        now = Geometry.of(tensor)
        if id(tensor) in outs and (harm := _harm(tensor, storage, former, now, nbytes, operands)) is not None:
            if OUT_SPILL.refuses():
                former.impose(tensor, storage)
            OUT_SPILL.report(f"out= was resized from {former.sizes} to {now.sizes} {harm}; the write has happened")


_MAY_SPILL = has_elements(OUT) & (leaves_room(OUT) | not_contiguous(OUT) | may_overlap(OUT, READ))


@OUT_SPILL_EARLY.before(EVERY_OPERATOR, when=_MAY_SPILL, cache_by_signature=True)
def check_what_will_be_written(call: Call, /) -> object:
    outs, shapes = call.outs, predicted_shapes(call)
    if shapes is None or [out.shape for out in outs] == shapes:
        return None
    operands = _Operands(call)
    for tensor, shape in zip(outs, shapes, strict=True):
        if (storage := storage_of(tensor)) is not None:
            now = Geometry.of(tensor)
            coming = Geometry.contiguous(shape, now.offset)
            if (harm := _harm(tensor, storage, now, coming, storage.nbytes(), operands)) is not None:
                OUT_SPILL_EARLY.report(f"out= would be resized from {now.sizes} to {coming.sizes} {harm}")
    return PASS_UNCACHED


class _Operands(dict[int, list[Tensor]]):
    """A call's inputs, by the address of their storage."""

    def __init__(self, call: Call) -> None:
        for tensor in call.inputs:
            if (storage := storage_of(tensor)) is not None:
                self.setdefault(storages.address(storage), []).append(tensor)


def _harm(
    tensor: Tensor, storage: UntypedStorage, old: Geometry, new: Geometry, nbytes: int, operands: _Operands
) -> str | None:
    if old.sizes == new.sizes or old.end == 0:  # emptying a tensor is the documented way to offer it for resizing
        return None
    if _is_read(tensor, storage, old, operands):
        return "although the call also reads it"
    if new.end > old.gapless_end and _has_neighbours(tensor, storage, old, nbytes):
        return "over memory that belongs to other tensors"
    return None


def _is_read(tensor: Tensor, storage: UntypedStorage, geometry: Geometry, operands: _Operands) -> bool:
    """Whether an input shares elements with the tensor. Interleaved ones, such as two columns, do not count."""
    for operand in operands.get(storages.address(storage), ()):
        theirs = Geometry.of(operand)
        starts_inside = geometry.offset <= theirs.offset < geometry.gapless_end
        covers_start = theirs.offset <= geometry.offset < theirs.gapless_end
        if operand is tensor or (operand.dtype is tensor.dtype and theirs.end > 0 and (starts_inside or covers_start)):
            return True
    return False


def _has_neighbours(tensor: Tensor, storage: UntypedStorage, geometry: Geometry, nbytes: int) -> bool:
    """Whether what follows the tensor in its storage is another's, rather than spare room of its own."""
    if geometry.gapless_end * tensor.element_size() >= nbytes:
        return False
    return base_of(tensor) is not None or (storages.tensor_count(storage) or 0) > 1 + view_count(tensor)
