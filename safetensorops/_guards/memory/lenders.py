"""The Python objects whose memory a tensor can borrow.

Torch keeps an array or buffer with the storage that borrows from it, so most loans need no note.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.rule import GuardSet, Tracker
from safetensorops._compat import dlpack, layout
from safetensorops._compat.tensors import storage_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._hooks.triggers import is_instance, watched
from safetensorops._memory import entry_points
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.selectors import ANY_ARGUMENT
from safetensorops._system import raw_memory

BUFFER_BORROWERS = ("torch.frombuffer", "torch.asarray")
ARRAY_BORROWERS = ("torch.from_numpy", "torch.as_tensor")
BORROWERS = (*BUFFER_BORROWERS, *ARRAY_BORROWERS, dlpack.IMPORT)

_LONGEST_CHAIN = 1000
_NO_BUFFER = (TypeError, ValueError, BufferError)


class Loan(NamedTuple):
    owner: Any
    """The object at the end of the chain of views; None for a DLPack producer that is no array."""
    lender_type: str
    is_read_only: bool
    place: str | None


noted: Watchlist[Loan] = Watchlist()
"""The loans that the storage cannot tell of: those through DLPack, and from a memoryview, which may be released."""


LOANS = Tracker("loans")
"""Has `loan_of` answer for all loans."""


def forget_when_shared(owner: GuardSet, notes: Watchlist[Any]) -> None:
    """Sharing copies the memory, and so ends the loan."""

    @owner.after(*entry_points.SHARING, when=watched(notes.addresses, "storage"), runs_on_fallback=True)
    def forget(_: Any, storage: UntypedStorage, /, *__: Any) -> None:
        notes.discard(storage)


forget_when_shared(LOANS, noted)


@LOANS.after(dlpack.IMPORT, runs_on_fallback=True)
def _note_import(result: Tensor, /, *_: Any, **__: Any) -> None:
    producer = dlpack.producer()
    if (storage := storage_of(result)) is not None and not isinstance(producer, (Tensor, type(None))):
        # The capsule keeps an array alive anyway. Any other producer may hold the tensor, and must not be held.
        owner = _owner_of(producer) if is_array(producer) else None
        if owner is not None or is_read_only(producer):
            noted.put(storage, Loan(owner, type(producer).__name__, is_read_only(producer), causes.here()))


@LOANS.after(*BUFFER_BORROWERS, when=is_instance(ANY_ARGUMENT, memoryview), runs_on_fallback=True)
def _note_view(result: Tensor, /, *_: Any, **__: Any) -> None:
    if (storage := storage_of(result)) is not None and isinstance(view := layout.lender_of(storage), memoryview):
        noted.put(storage, Loan(_owner_of(view), "memoryview", view.readonly, causes.here()))


def loan_of(storage: UntypedStorage | None) -> Loan | None:
    if storage is None:
        return None
    if (loan := noted.get(storage)) is not None or (lender := layout.lender_of(storage)) is None:
        return loan
    return Loan(_owner_of(lender), type(lender).__name__, is_read_only(lender), causes.where_made(storage))


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _owner_of(lender: Any) -> Any:
    with tolerating(ValueError):  # a released memoryview
        for _ in range(_LONGEST_CHAIN):
            if (beneath := _beneath(lender)) is None:
                break
            lender = beneath
    return lender


def _beneath(lender: Any) -> Any:
    """What a view keeps alive. Only stored attributes are read, so that no code of the program's runs."""
    if isinstance(lender, memoryview):
        return lender.obj
    if is_array(lender) or type(lender).__module__ == "numpy":  # the latter for a record
        return getattr(lender, "base", None)
    stored = vars(lender) if type(lender).__dictoffset__ else {}
    if (kept := raw_memory.kept_by_ctypes(lender)) or "__array_interface__" in stored:  # as as_strided makes
        views = [each for each in kept or stored.values() if is_array(each) or isinstance(each, memoryview)]
        return views[0] if len(views) == 1 else None
    return None


def pin(owner: Any) -> object:
    """Something that keeps the owner from freeing or moving its memory for as long as it is held, or None."""
    if is_array(owner):
        return weakref.ref(owner)  # NumPy will not resize an array that is weakly referenced
    with tolerating(*_NO_BUFFER):
        return None if isinstance(owner, bytes) else memoryview(owner)
    return None


def is_read_only(lender: Any) -> bool:
    if is_array(lender):
        return not lender.flags.writeable
    with tolerating(*_NO_BUFFER), memoryview(lender) as view:
        return view.readonly
    return False


def present_extent(owner: Any) -> range | None:
    """The addresses that a buffer occupies now. None if they cannot be told, and then they cannot change."""
    if isinstance(owner, mmap.mmap) and owner.closed:
        return range(0)
    with tolerating(*_NO_BUFFER), memoryview(owner) as view:
        start = raw_memory.address_of(view) if view.nbytes else 0
        return range(start, start + view.nbytes)
    return None
