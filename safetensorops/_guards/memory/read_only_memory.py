"""A tensor borrows memory that was never ours to write."""

from __future__ import annotations

import mmap
from typing import Any

from torch import Tensor

from safetensorops._checking import access, causes
from safetensorops._checking.rule import Rule
from safetensorops._checking.watchlist import Watchlist
from safetensorops._compat import catalog, dlpack, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.memory import lenders
from safetensorops._hooks.triggers import given, read_only, watched

_REMEDY = "write to a clone(), or use the out-of-place form of the operation"

READ_ONLY_MAPPING = Rule(
    "read-only-mapping",
    summary="A tensor that lies in a read-only memory map is written.",
    explanation="Torch has no read-only tensors. An in-place op on a data set that was opened with "
    "mmap_mode='r' hits a protected page and crashes the process.",
    remedy=_REMEDY,
)

READ_ONLY_BUFFER = Rule(
    "read-only-buffer",
    summary="A tensor that borrows from bytes, or from a read-only array, is written.",
    explanation="The write succeeds and changes an object that the rest of the program takes to be immutable. "
    "Many programs get away with it, so this is a strict rule.",
    remedy=_REMEDY,
    strict=True,
)


def _declare(rule: Rule, *, protected: bool) -> None:
    """Both rules work alike. They differ in whether the pages themselves are protected."""
    lent: Watchlist[tuple[str, str | None]] = Watchlist()

    @rule.after(dlpack.IMPORT)
    @rule.after(*lenders.BUFFER_BORROWERS, *lenders.ARRAY_BORROWERS, when=read_only(0) | given(keyword="buffer"))
    def note(result: Tensor, /, *args: Any, **kwargs: Any) -> None:
        lender, storage = lenders.lender(args, kwargs), storage_of(result)
        if storage is None or storages.is_resizable(storage) or not lenders.is_read_only(lender):
            return
        owner = lenders.owner_of(lender)
        if protected == (isinstance(owner, mmap.mmap) and lenders.is_read_only(owner)):
            lent.put(storage, (type(lender).__name__, causes.here()))

    @rule.before(*catalog.IN_PLACE, when=watched(lent.addresses, 0, "input"))
    @rule.before(*catalog.FUNCTIONS, when=watched(lent.addresses, keyword="out"))
    def check_write(*args: Any, **kwargs: Any) -> None:
        for tensor in access.writes(args, kwargs):
            storage = storage_of(tensor)
            loan = None if storage is None or storages.is_shared_host_memory(storage) else lent.get(storage)
            if loan is not None and tensor.numel() > 0:
                rule.report(f"a tensor of size {tuple(tensor.shape)} lies in a read-only {loan[0]}", cause=loan[1])
                return


_declare(READ_ONLY_MAPPING, protected=True)
_declare(READ_ONLY_BUFFER, protected=False)
