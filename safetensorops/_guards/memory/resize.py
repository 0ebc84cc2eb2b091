"""resize_, resize_as_ and set_: a tensor must never end up larger than its storage."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking.access import on_access
from safetensorops._checking.guards import EVERY_OPERATOR, aten
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import storage_flags, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import UnsafeOperationError
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.memory.reallocation import (
    RESIZES,
    SET,
    Former,
    forbid_growth,
    on_the_same_storage,
)
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import (
    OUT,
    given,
    has_no_allocator,
    not_resizable,
    outside,
    overruns,
    product_outside,
)
from safetensorops._memory import entry_points
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.geometry import Geometry, bytes_needed
from safetensorops._memory.resizing import geometry_asked
from safetensorops._operators.call import Call
from safetensorops._operators.integers import INT64_MAX

FAILED_RESIZE = Rule(
    "failed-resize",
    summary="A resize that fails, or brings no memory, leaves the tensor larger than its storage.",
    explanation="Torch writes the new shape first and finds the memory second. When that fails it raises and "
    "keeps the shape, and when the shape is unchanged it does not look at the memory at all. The next use of "
    "the tensor then runs off the end of its storage. The guard restores the old geometry after a failure, "
    "and supplies the missing memory after a success.",
    remedy="make a new tensor, or clone() this one first if its memory belongs to NumPy or to a buffer",
)

INVALID_SIZE = Rule(
    "invalid-size",
    summary="resize_ or set_ is given a negative size, or one that overflows.",
    explanation="Unlike view, resize_ does not infer a size of -1. Torch stores such sizes before it checks "
    "them, and accepts some of them for good.",
    remedy="give every size explicitly; to infer one, use view() or reshape()",
)

SHARED_GROWTH = Rule(
    "shared-growth",
    summary="A tensor in shared memory is grown.",
    explanation="After share_memory_(), or after being put on a multiprocessing queue, a storage still calls "
    "itself resizable but has no allocator. Growing it crashes the process.",
    remedy="give the tensor its final size before sharing it, or grow a clone()",
)


# invalid-size

# Within these bounds nothing can overflow.
_ODD_VIEW = product_outside("size", 0, 1 << 31) | outside("stride", 0, 1 << 27) | outside("storage_offset", 0, 1 << 56)


@INVALID_SIZE.before(*aten("resize_"), when=product_outside("size", 0, 1 << 56), runs_on_fallback=True)
@INVALID_SIZE.before(*SET, when=_ODD_VIEW, runs_on_fallback=True)
def check_geometry(call: Call, /) -> None:
    asked, itemsize = geometry_asked(call), call["self"].element_size()
    if asked is None or any(abs(value) > INT64_MAX for value in asked.sizes):
        return  # torch's argument parser rejects these before anything has changed
    if any(size < 0 for size in asked.sizes):
        INVALID_SIZE.report(f"size {asked.sizes} is negative")
    elif any(stride < 0 and size > 1 for size, stride in zip(asked.sizes, asked.strides, strict=True)):
        INVALID_SIZE.report(f"stride {asked.strides} is negative", remedy="to reverse a tensor, use flip()")
    elif max(asked.end * itemsize, math.prod(asked.sizes), *asked.strides) > INT64_MAX:
        INVALID_SIZE.report(f"size {asked.sizes} with stride {asked.strides} overflows 64 bits")


# shared-growth


@on_access(SHARED_GROWTH, Kind.MOVE, has_no_allocator, runs_on_fallback=True)
def check_shared_growth(moves: list[Access]) -> None:
    for move in moves:
        # Freeing needs no allocator, but every other size does, even a smaller one.
        if move.new_nbytes and storages.crashes_if_grown(move.storage):
            SHARED_GROWTH.report(
                f"shared memory of {move.storage.nbytes()} bytes cannot become {move.new_nbytes} bytes"
            )


@SHARED_GROWTH.before(entry_points.STORAGE_NEW, when=has_no_allocator("storage"))
def check_new_storage(storage: UntypedStorage, /) -> None:
    if storages.allocator_of(storage) == 0:
        SHARED_GROWTH.report(
            "new() needs the storage's allocator, and loaded, borrowed or shared memory has none",
            remedy="use torch.UntypedStorage(0, device=storage.device)",
        )


@SHARED_GROWTH.before(EVERY_OPERATOR, when=has_no_allocator(OUT))
def check_shared_out(call: Call, /) -> Followup | None:
    return forbid_growth(
        call.outs,
        storages.crashes_if_grown,
        lambda storage: SHARED_GROWTH.report(f"out= would have to grow shared memory of {storage.nbytes()} bytes"),
    )


# failed-resize


@FAILED_RESIZE.failed(EVERY_OPERATOR, when=given(OUT), outcome=Outcome.RESHAPED)
def restore_outs(call: Call, error: BaseException, snapshot: list[Any], /) -> None:
    outs = set(map(id, call.outs))
    for tensor, storage, geometry, _ in on_the_same_storage(snapshot):
        if id(tensor) in outs and (left := Geometry.after_failure(tensor)) != geometry:
            is_unsafe = min(left.sizes + left.strides, default=0) < 0 or bytes_needed(tensor) > storage.nbytes()
            # A program that catches some other error has done nothing wrong, and a refusal has been recorded already.
            is_fault = is_unsafe and not isinstance(error, UnsafeOperationError)
            if FAILED_RESIZE.may_repair() or FAILED_RESIZE.refuses():
                geometry.impose(tensor, storage)
            if is_fault:
                _tell_of_failure(f"out= with size {left.sizes}", geometry)


def _tell_of_failure(left: str, former: Geometry) -> None:
    if not FAILED_RESIZE.goes_unrepaired(fault := f"the call failed but left {left}"):
        FAILED_RESIZE.repaired(f"{fault}; size {former.sizes} is restored")


@FAILED_RESIZE.failed(*RESIZES, *SET, outcome=Outcome.RESHAPED, runs_on_fallback=True)
def restore_resized(snapshot: list[Any], /) -> None:
    for former in on_the_same_storage(snapshot):
        _restore(former)


@FAILED_RESIZE.after(*RESIZES, outcome=Outcome.OVERRUNS, runs_on_fallback=True)
def supply_after_resize(snapshot: list[Any], /) -> None:
    for former in on_the_same_storage(snapshot):
        _supply_memory(former.tensor, former)


@FAILED_RESIZE.after(*SET, outcome=Outcome.OVERRUNS, runs_on_fallback=True)
def supply_after_set(self: Tensor, former: Former | None = None) -> None:
    # Sharded training points tensors at a freed storage that it will refill.
    if (storage := storage_of(self)) is not None and storage.nbytes() > 0:
        _supply_memory(self, former)


@FAILED_RESIZE.before(
    *SET, when=_ODD_VIEW | overruns("source") | (given("size") & not_resizable("source")), runs_on_fallback=True
)
def keep_former_storage(self: Tensor) -> Followup | None:
    """These calls may fail after they have let go of it."""
    if (storage := storage_of(self)) is None:
        return None
    former = Former(self, storage, Geometry.of(self), storage.nbytes())
    return Followup(after=lambda _: supply_after_set(self, former), failed=lambda _: _restore(former))


def _restore(former: Former) -> None:
    tensor, storage, geometry, _ = former
    left = Geometry.after_failure(tensor)
    if left != geometry or storages.address(tensor.untyped_storage()) != storages.address(storage):
        if FAILED_RESIZE.may_repair() or FAILED_RESIZE.refuses():
            geometry.impose(tensor, storage)
        _tell_of_failure(f"size {left.sizes}", geometry)


def _supply_memory(tensor: Tensor, former: Former | None) -> None:
    storage, needed = tensor.untyped_storage(), bytes_needed(tensor)
    if needed <= storage.nbytes():
        return
    shortage = f"size {tuple(tensor.shape)} needs {needed} bytes, but the storage had {storage.nbytes()}"
    if FAILED_RESIZE.may_repair() and _grow(storage, needed):
        FAILED_RESIZE.repaired(f"{shortage}; it has been grown", remedy="resize the storage itself first")
        return
    if former is not None and FAILED_RESIZE.refuses():
        with tolerating(RuntimeError):  # if the storage had been freed, the former size does not fit it either
            former.geometry.impose(tensor, former.storage)
    FAILED_RESIZE.report(f"{shortage} and cannot grow" if FAILED_RESIZE.may_repair() else shortage)


def _grow(storage: UntypedStorage, nbytes: int) -> bool:
    if not storages.crashes_if_grown(storage):
        storage_flags.unmark(storage)
        with tolerating(RuntimeError):
            return storage.resize_(nbytes) is not None
    return False
