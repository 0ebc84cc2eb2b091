"""out= resizes a tensor whose memory is also someone else's."""

from __future__ import annotations

from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking.access import inputs, tensors_in
from safetensorops._checking.geometry import Geometry
from safetensorops._checking.rule import Rule
from safetensorops._compat import catalog, storages
from safetensorops._compat.tensors import storage_of, view_count
from safetensorops._guards.memory.resizing import predicted_shapes, reshaped
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import given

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


@OUT_SPILL.after(*catalog.FUNCTIONS, when=given(keyword="out"), outcome=Outcome.RESHAPED)
def check_what_was_written(_: Any, snapshot: list[Any], /, *args: Any, **kwargs: Any) -> None:
    for tensor, storage, former, nbytes in reshaped(kwargs["out"], snapshot):
        now = Geometry.of(tensor)
        harm = _harm(tensor, storage, former, now, nbytes, inputs(args, kwargs))
        if harm is not None:
            if OUT_SPILL.refuses():
                former.impose(tensor, storage)
            OUT_SPILL.report(f"out= was resized from {former.sizes} to {now.sizes} {harm}; the write has happened")


@OUT_SPILL_EARLY.before(*catalog.FUNCTIONS, when=given(keyword="out"))
def check_what_will_be_written(*args: Any, **kwargs: Any) -> None:
    operands, shapes = inputs(args, kwargs), None
    for position, tensor in enumerate(tensors_in([kwargs.get("out")])):
        storage = storage_of(tensor)
        if storage is None or tensor.numel() == 0:
            continue
        now = Geometry.of(tensor)
        if not (_is_read(tensor, storage, now, operands) or _has_neighbours(tensor, storage, now, storage.nbytes())):
            continue
        shapes = shapes or predicted_shapes(args, kwargs)
        if shapes is None:
            return
        coming = Geometry.contiguous(shapes[position], now.offset)
        if (harm := _harm(tensor, storage, now, coming, storage.nbytes(), operands)) is not None:
            OUT_SPILL_EARLY.report(f"out= would be resized from {now.sizes} to {coming.sizes} {harm}")


def _harm(
    tensor: Tensor, storage: UntypedStorage, old: Geometry, new: Geometry, nbytes: int, operands: list[Tensor]
) -> str | None:
    if old.sizes == new.sizes or old.end == 0:  # emptying a tensor is the documented way to offer it for resizing
        return None
    if _is_read(tensor, storage, old, operands):
        return "although the call also reads it"
    if new.end > old.gapless_end and _has_neighbours(tensor, storage, old, nbytes):
        return "over memory that belongs to other tensors"
    return None


def _is_read(tensor: Tensor, storage: UntypedStorage, geometry: Geometry, operands: list[Tensor]) -> bool:
    """Whether an input shares elements with the tensor. Interleaved ones, such as two columns, do not count."""
    for operand in operands:
        if operand is tensor:
            return True
        other = storage_of(operand)
        if other is not None and storages.address(other) == storages.address(storage):
            theirs = Geometry.of(operand)
            starts_inside = geometry.offset <= theirs.offset < geometry.gapless_end
            covers_start = theirs.offset <= geometry.offset < theirs.gapless_end
            if operand.dtype is tensor.dtype and theirs.end > 0 and (starts_inside or covers_start):
                return True
    return False


def _has_neighbours(tensor: Tensor, storage: UntypedStorage, geometry: Geometry, nbytes: int) -> bool:
    """Whether what follows the tensor in its storage is another's, rather than spare room of its own."""
    if geometry.gapless_end * tensor.element_size() >= nbytes:
        return False
    return tensor._base is not None or (storages.tensor_count(storage) or 0) > 1 + view_count(tensor)
