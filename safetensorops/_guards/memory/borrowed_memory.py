"""A tensor borrows memory whose owner can still free or move it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import UNREADABLE
from safetensorops._checking.scripts import follow_into_scripts
from safetensorops._compat import dlpack, layout, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import UnsafeValueError
from safetensorops._guards.memory import lenders, unpinned
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.triggers import has_no_allocator, is_instance, lost_its_buffer
from safetensorops._memory import entry_points
from safetensorops._memory.access import TOUCH, Access, Kind
from safetensorops._memory.geometry import bytes_needed
from safetensorops._memory.watchlist import Watchlist

_REMEDY = "clone() the tensor while its source is intact, or drop it before the source is closed or resized"

BORROWED_MEMORY = Rule(
    "borrowed-memory",
    summary="A tensor outlives the memory that it borrowed from a buffer or an array.",
    explanation="frombuffer, asarray, from_numpy and from_dlpack keep their source alive, but do not stop it "
    "from being cleared, resized or closed. Memory that is assigned to `.data` is pinned, so that its owner "
    "raises instead. A tensor made from a buffer is checked against that buffer at each use.",
    remedy=_REMEDY,
    needs=(lenders.LOANS, unpinned.CHANGED_OWNERS),
    unsupported=layout.why_no_lenders,
)

BORROWED_MEMORY_PINNED = Rule(
    "borrowed-memory-pinned",
    summary="The owner of borrowed memory frees or moves it while a tensor exists.",
    explanation="This rule pins all borrowed memory from the start. Clearing, resizing or closing the source "
    "then raises, even if the tensor would never have been used again.",
    remedy=_REMEDY,
    strict=True,
    needs=(lenders.LOANS, unpinned.CHANGED_OWNERS),
    unsupported=lambda: storages.why_no_lasting_objects() or layout.why_no_lenders(),
)

REVERSED_IMPORT = Rule(
    "negative-stride-import",
    summary="A DLPack capsule with a negative stride is imported.",
    explanation="from_numpy rejects a reversed array with a ValueError. from_dlpack aborts the process.",
    remedy="import a copy, such as array.copy(), or import the array unreversed and use flip()",
)


_pins: Watchlist[object] = Watchlist()
_USES_BUFFERS = Flag()
"""Set once the program has made a tensor from a buffer. Until then no operand needs to be looked at."""

follow_into_scripts(BORROWED_MEMORY, lost_its_buffer())
BORROWED_MEMORY.notes(*lenders.BUFFER_BORROWERS, by=causes.note_origin)


@BORROWED_MEMORY.before(*lenders.BUFFER_BORROWERS, when=~_USES_BUFFERS.when_set)
def start_looking(*_: Any, **__: Any) -> None:
    _USES_BUFFERS.set(True)


@on_access(BORROWED_MEMORY, TOUCH, lambda *arguments: _USES_BUFFERS.when_set & lost_its_buffer(*arguments))
def check_intact(accesses: list[Access]) -> None:
    for access in accesses:
        if (loan := _lost_loan(access.storage, access.tensor)) is not None:
            BORROWED_MEMORY.report(
                f"{access} borrows from a {type(loan.owner).__name__} that has since been closed, emptied or moved",
                cause=loan.place,
            )
            return


def _lost_loan(storage: UntypedStorage | None, tensor: Tensor | None) -> lenders.Loan | None:
    """The loan whose owner no longer holds what the tensor needs of the storage, or without a tensor all of it."""
    if storage is None or storages.is_resizable(storage) or layout.why_no_lenders():
        return None
    if (loan := lenders.loan_of(storage)) is None or lenders.is_array(loan.owner):
        return None
    extent, needed = lenders.present_extent(loan.owner), storage.nbytes() if tensor is None else bytes_needed(tensor)
    if extent is None or not 0 < needed <= storage.nbytes():  # a storage that is too short is not its owner's fault
        return None
    first = (storage if tensor is None else tensor).data_ptr()
    return None if first in extent and storage.data_ptr() + needed <= extent.stop else loan


UNREADABLE.append(lambda tensor: _lost_loan(storage_of(tensor), tensor))


@BORROWED_MEMORY.before(entry_points.SET_DATA, when=has_no_allocator("value"), runs_on_fallback=True)
def pin_assigned_memory(_: Tensor, value: Any, /) -> None:
    if (storage := storage_of(value)) is not None and storage not in _pins:
        check_intact([Access(Kind.READ, storage, value)])
        _pin(BORROWED_MEMORY, value)


@BORROWED_MEMORY_PINNED.after(*lenders.BORROWERS)
def pin_from_the_start(result: Tensor, /, *_: Any, **__: Any) -> None:
    _pin(BORROWED_MEMORY_PINNED, result)


for _rule in (BORROWED_MEMORY, BORROWED_MEMORY_PINNED):
    lenders.forget_when_shared(_rule, _pins)


def _pin(rule: Rule, tensor: Tensor) -> None:
    loan = lenders.loan_of(storage_of(tensor))
    if loan is None or isinstance(loan.owner, Tensor):  # a tensor that lends through NumPy keeps its own memory
        return
    storage = tensor.untyped_storage()
    if rule.refuses():
        _pins.put(storage, lenders.pin(loan.owner))
    elif storage not in _pins:
        _pins.put(storage, None)
        unpinned.watch(rule, storage, loan.owner)


@REVERSED_IMPORT.before(dlpack.IMPORT, "torch.asarray", when=is_instance("obj", dlpack.CAPSULE))
def check_strides(obj: Any, *_: Any, **__: Any) -> None:
    described = dlpack.describe(obj)
    if described is None or 0 in described.sizes:
        return
    if any(stride < 0 and size > 1 for size, stride in zip(*described, strict=True)):
        REVERSED_IMPORT.report(
            f"size {tuple(described.sizes)} with stride {tuple(described.strides)} cannot be a tensor",
            error=UnsafeValueError,
        )
