"""Finding the object whose death frees a host storage's memory, for when that memory may not be held."""

from __future__ import annotations

from torch import UntypedStorage

from safetensorops._compat import storages
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.memory.lenders import loan_of


def mortal_owner(storage: UntypedStorage) -> object | None:
    """The storage, or what it has borrowed from. None if that is not known, or cannot be weakly referenced."""
    if not storages.OBJECTS_LAST:
        return None
    if storages.allocator_of(storage):
        return storage
    owner = loan.owner if (loan := loan_of(storage)) is not None else None
    if (beneath := storage_of(owner)) is not None:
        return mortal_owner(beneath)
    return owner if type(owner).__weakrefoffset__ else None
