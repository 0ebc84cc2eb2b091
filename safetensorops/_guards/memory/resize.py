"""resize_, resize_as_ and set_: a tensor must never end up larger than its storage."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking.geometry import Geometry, bytes_needed, geometry_after_resize, geometry_after_set
from safetensorops._checking.integers import INT64_MAX
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import catalog, storage_flags, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import UnsafeOperationError
from safetensorops._guards.memory.resizing import (
    RESIZE,
    RESIZE_TO_MATCH,
    SET,
    STORAGE_RESIZE,
    forbid_growth,
    reallocation,
    reshaped,
)
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import OUTGROWS_STORAGE, foreign, given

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


@INVALID_SIZE.before(RESIZE, when=OUTGROWS_STORAGE, core=True)
def check_resize_sizes(tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
    if storage_of(tensor) is not None:
        _check_geometry(geometry_after_resize(tensor, *args, **kwargs), tensor.element_size())


@INVALID_SIZE.before(SET, core=True)
def check_set_sizes(
    tensor: Tensor, /, source: Any = None, storage_offset: Any = 0, size: Any = None, stride: Any = None
) -> None:
    if size is not None and storage_of(tensor) is not None:
        _check_geometry(geometry_after_set(source, storage_offset, size, stride), tensor.element_size())


def _check_geometry(asked: Geometry | None, itemsize: int) -> None:
    if asked is None or any(abs(value) > INT64_MAX for value in asked.sizes):
        return  # torch's argument parser rejects these before anything has changed
    if any(size < 0 for size in asked.sizes):
        INVALID_SIZE.report(f"size {asked.sizes} is negative")
    elif any(stride < 0 and size > 1 for size, stride in zip(asked.sizes, asked.strides, strict=True)):
        INVALID_SIZE.report(f"stride {asked.strides} is negative", remedy="to reverse a tensor, use flip()")
    elif max(asked.end * itemsize, math.prod(asked.sizes), *asked.strides) > INT64_MAX:
        INVALID_SIZE.report(f"size {asked.sizes} with stride {asked.strides} overflows 64 bits")


# shared-growth


@SHARED_GROWTH.before(RESIZE, when=OUTGROWS_STORAGE & foreign(0), core=True)
@SHARED_GROWTH.before(*RESIZE_TO_MATCH, SET, STORAGE_RESIZE, when=foreign(), core=True)
def check_shared_growth(*args: Any, **kwargs: Any) -> None:
    request = reallocation(args, kwargs)
    # Freeing needs no allocator, but every other size does, even a smaller one.
    if request is not None and request.nbytes > 0 and storages.crashes_if_grown(request.storage):
        SHARED_GROWTH.report(f"shared memory of {request.storage.nbytes()} bytes cannot become {request.nbytes} bytes")


@SHARED_GROWTH.before(*catalog.FUNCTIONS, when=foreign(keyword="out"))
def check_shared_out(*_: Any, out: Any = None, **__: Any) -> Followup | None:
    return forbid_growth(
        out,
        storages.crashes_if_grown,
        lambda storage: SHARED_GROWTH.report(f"out= would have to grow shared memory of {storage.nbytes()} bytes"),
    )


# failed-resize


@FAILED_RESIZE.before(RESIZE, when=OUTGROWS_STORAGE, core=True)
@FAILED_RESIZE.before(*RESIZE_TO_MATCH, core=True)
def protect_resize(input: Tensor, *args: Any, **kwargs: Any) -> Followup | None:
    saved = _Saved.of(input)
    return None if saved is None else Followup(after=saved.supply_memory, failed=saved.restore)


@FAILED_RESIZE.before(SET, core=True)
def protect_set(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Followup | None:
    saved = _Saved.of(tensor)
    return None if saved is None else Followup(after=saved.supply_memory_unless_freed, failed=saved.restore)


@FAILED_RESIZE.failed(*catalog.FUNCTIONS, when=given(keyword="out"), outcome=Outcome.RESHAPED)
def restore_out(error: BaseException, snapshot: list[Any], /, *_: Any, out: Any, **__: Any) -> None:
    for tensor, storage, former, _nbytes in reshaped(out, snapshot):
        is_unsafe = bytes_needed(tensor) > storage.nbytes()
        left = tuple(tensor.shape)
        former.impose(tensor, storage)
        # A program that catches some other error has done nothing wrong, and a refusal has been recorded already.
        if is_unsafe and not isinstance(error, UnsafeOperationError):
            FAILED_RESIZE.repaired(f"the call failed but left out= with size {left}; size {former.sizes} is restored")


class _Saved:
    """A tensor as it was before a call."""

    def __init__(self, tensor: Tensor, storage: UntypedStorage) -> None:
        self.tensor, self.storage, self.geometry = tensor, storage, Geometry.of(tensor)

    @classmethod
    def of(cls, tensor: Tensor) -> _Saved | None:
        storage = storage_of(tensor)
        return None if storage is None else cls(tensor, storage)

    def restore(self, _: BaseException) -> None:
        left = Geometry.of(self.tensor)
        if left != self.geometry or storages.address(self.tensor.untyped_storage()) != storages.address(self.storage):
            self.geometry.impose(self.tensor, self.storage)
            FAILED_RESIZE.repaired(
                f"the call failed but left size {left.sizes}; size {self.geometry.sizes} is restored"
            )

    def supply_memory(self, _: Tensor) -> None:
        storage, needed = self.tensor.untyped_storage(), bytes_needed(self.tensor)
        if needed <= storage.nbytes():
            return
        shortage = f"size {tuple(self.tensor.shape)} needs {needed} bytes, but the storage had {storage.nbytes()}"
        if _grow(storage, needed):
            FAILED_RESIZE.repaired(f"{shortage}; it has been grown", remedy="resize the storage itself first")
            return
        if FAILED_RESIZE.refuses():
            self.geometry.impose(self.tensor, self.storage)
        FAILED_RESIZE.report(f"{shortage} and cannot grow")

    def supply_memory_unless_freed(self, result: Tensor) -> None:
        # Sharded training points tensors at a freed storage that it will refill.
        if self.tensor.untyped_storage().nbytes() > 0:
            self.supply_memory(result)


def _grow(storage: UntypedStorage, nbytes: int) -> bool:
    if storages.crashes_if_grown(storage):
        return False
    storage_flags.unmark(storages.address(storage))
    try:
        storage.resize_(nbytes)
    except RuntimeError:
        return False
    return True
