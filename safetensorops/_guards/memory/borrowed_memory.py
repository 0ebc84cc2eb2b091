"""A tensor borrows memory whose owner can still free or move it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from safetensorops._checking import access, causes
from safetensorops._checking.geometry import bytes_needed
from safetensorops._checking.rule import Rule
from safetensorops._checking.watchlist import Watchlist
from safetensorops._compat import catalog, dlpack, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import UnsafeValueError
from safetensorops._guards.memory import lenders
from safetensorops._hooks.triggers import foreign, given, is_buffer, watched

_REMEDY = "clone() the tensor while its source is intact, or drop it before the source is closed or resized"

BORROWED_MEMORY = Rule(
    "borrowed-memory",
    summary="A tensor outlives the memory that it borrowed from a buffer or an array.",
    explanation="frombuffer, asarray, from_numpy and from_dlpack keep their source alive, but do not stop it "
    "from being cleared, resized or closed. Memory that is assigned to `.data` is pinned, so that its owner "
    "raises instead. A tensor made from a buffer is checked against that buffer at each use.",
    remedy=_REMEDY,
)

BORROWED_MEMORY_PINNED = Rule(
    "borrowed-memory-pinned",
    summary="The owner of borrowed memory frees or moves it while a tensor exists.",
    explanation="This rule pins all borrowed memory from the start. Clearing, resizing or closing the source "
    "then raises, even if the tensor would never have been used again.",
    remedy=_REMEDY,
    strict=True,
    unsupported=storages.without_lasting_objects,
)

REVERSED_IMPORT = Rule(
    "negative-stride-import",
    summary="A DLPack capsule with a negative stride is imported.",
    explanation="from_numpy rejects a reversed array with a ValueError. from_dlpack aborts the process.",
    remedy="import a copy, such as array.copy(), or import the array unreversed and use flip()",
)


@dataclass(slots=True)
class _Loan:
    owner: Any
    place: str | None = None
    pin: object = None


_loans: Watchlist[_Loan] = Watchlist()
_unpinned_buffers: Watchlist[_Loan] = Watchlist()
_pins: Watchlist[object] = Watchlist()


def _is_borrowed(result: Tensor, owner: Any) -> bool:
    """as_tensor and asarray copy when they must, and a tensor that lends through NumPy keeps its own memory."""
    return (
        not isinstance(owner, (Tensor, bytes, type(None)))
        and storage_of(result) is not None
        and not storages.is_resizable(result.untyped_storage())
    )


@BORROWED_MEMORY.after("torch.from_numpy", dlpack.IMPORT, core=True)
@BORROWED_MEMORY.after("torch.as_tensor", when=is_buffer(0, "data"), core=True)
def note_array(result: Tensor, /, *args: Any, **kwargs: Any) -> None:
    owner = lenders.owner_of(lenders.lender(args, kwargs))
    if _is_borrowed(result, owner):
        _loans.put(result.untyped_storage(), _Loan(owner))


@BORROWED_MEMORY.after(*lenders.BUFFER_BORROWERS, when=is_buffer(0, "obj") | given(keyword="buffer"), core=True)
def note_buffer(result: Tensor, /, *args: Any, **kwargs: Any) -> None:
    owner = lenders.owner_of(lenders.lender(args, kwargs))
    if _is_borrowed(result, owner):
        loan = _Loan(owner, causes.here())
        _loans.put(result.untyped_storage(), loan)
        if not lenders.is_array(owner):
            _unpinned_buffers.put(result.untyped_storage(), loan)


@BORROWED_MEMORY.before("torch.Tensor.data", when=foreign(1), core=True)
def pin_assigned_memory(_: Tensor, value: Any, /) -> None:
    storage = storage_of(value)
    loan = None if storage is None else _loans.get(storage)
    if storage is None or loan is None or loan.pin is not None:
        return
    _check_intact(value)
    if BORROWED_MEMORY.refuses():
        loan.pin = lenders.pin(loan.owner)
        _unpinned_buffers.discard(storage)


@BORROWED_MEMORY.before(*catalog.OPERATIONS, when=watched(_unpinned_buffers.addresses))
def check_operands(*args: Any, **kwargs: Any) -> None:
    if any(map(_lost_loan, access.tensors_in([*args, *kwargs.values()]))):
        for tensor in access.reads(args, kwargs) + access.writes(args, kwargs):
            if not _check_intact(tensor):
                return


@BORROWED_MEMORY.before(*catalog.EXPORTS, when=watched(_unpinned_buffers.addresses, 0))
def check_export(tensor: Tensor, /, *_: Any, **__: Any) -> None:
    _check_intact(tensor)


def _lost_loan(tensor: Tensor) -> _Loan | None:
    storage = storage_of(tensor)
    loan = None if storage is None else _unpinned_buffers.get(storage)
    extent = None if loan is None else lenders.present_extent(loan.owner)
    if storage is None or extent is None or tensor.numel() == 0 or storages.is_shared_host_memory(storage):
        return None
    if bytes_needed(tensor) > storage.nbytes():
        return None  # the fault is not its owner's
    return None if tensor.data_ptr() in extent and storage.data_ptr() + bytes_needed(tensor) <= extent.stop else loan


def _check_intact(tensor: Tensor) -> bool:
    loan = _lost_loan(tensor)
    if loan is not None:
        BORROWED_MEMORY.report(
            f"a tensor of size {tuple(tensor.shape)} borrows from a {type(loan.owner).__name__} "
            "that has since been closed, emptied or moved",
            cause=loan.place,
        )
    return loan is None


@BORROWED_MEMORY_PINNED.after(*lenders.BORROWERS)
def pin_from_the_start(result: Tensor, /, *args: Any, **kwargs: Any) -> None:
    owner = lenders.owner_of(lenders.lender(args, kwargs))
    if BORROWED_MEMORY_PINNED.refuses() and _is_borrowed(result, owner):
        _pins.put(result.untyped_storage(), lenders.pin(owner))


@REVERSED_IMPORT.before(dlpack.IMPORT, "torch.asarray")
def check_strides(obj: Any, *_: Any, **__: Any) -> None:
    described = dlpack.describe(obj)
    if described is None or 0 in described.sizes:
        return
    if any(stride < 0 and size > 1 for size, stride in zip(*described, strict=True)):
        REVERSED_IMPORT.report(
            f"size {tuple(described.sizes)} with stride {tuple(described.strides)} cannot be a tensor",
            error=UnsafeValueError,
        )
