"""Identity and lifetime of storages."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import UntypedStorage

from safetensorops._compat import layout, private, storage_flags
from safetensorops._compat.switches import no_modes, no_modes_no_grad
from safetensorops._findings.interruptions import tolerating
from safetensorops._system import raw_memory

address: Callable[[UntypedStorage], int] = attrgetter("_cdata")
_new_with_weak_ptr = private.needed("torch.UntypedStorage._new_with_weak_ptr")
_weak_ref = private.needed("torch.UntypedStorage._weak_ref")
_free_weak_ref = private.needed("torch.UntypedStorage._free_weak_ref")
_expired = private.needed("torch.UntypedStorage._expired")
_use_count = private.optional("torch._C._storage_Use_Count")
_lazy_clone = private.optional("torch._lazy_clone")


def _objects_last() -> bool:
    with no_modes():
        tensor = torch.empty(1, device="cpu")
        return tensor.untyped_storage() is tensor.untyped_storage()


OBJECTS_LAST = _objects_last()
"""Whether a storage keeps one Python object for its whole life, so that weak references to it work."""


def _objects_are_held() -> bool:
    with no_modes():
        tensor = torch.empty(1, device="cpu")
        return sys.getrefcount(tensor.untyped_storage()) > sys.getrefcount(object())


OBJECTS_ARE_HELD = _objects_are_held()
"""Whether it also counts as a reference to that object. Older releases revive the object instead, and if only a garbage
cycle had it, as after `torch.save`, the collector has cleared its weak references by then."""


class WeakReference:
    """Like torch's StorageWeakRef, but its finalizer runs no Python, which would swallow a Ctrl-C."""

    __slots__ = ("__del__", "cdata")

    def __init__(self, storage: UntypedStorage) -> None:
        self.cdata: int = _weak_ref(storage)
        self.__del__ = partial(_free_weak_ref, self.cdata)

    def expired(self) -> bool:
        return bool(_expired(self.cdata))


def strong_reference(reference: WeakReference) -> UntypedStorage | None:
    return _new_with_weak_ptr(reference.cdata)  # type: ignore[no-any-return]


def start_of(storage: UntypedStorage) -> int:
    """The address of its memory. Unlike data_ptr(), it neither raises for a marked storage nor copies a lazy one."""
    if layout.why_no_offsets():
        return storage.data_ptr()
    return raw_memory.word_at(address(storage) + layout.offsets()["data"])


def is_shared_host_memory(storage: UntypedStorage) -> bool:
    # is_shared() aborts the process on a marked storage, and is always true on CUDA.
    return storage.device.type == "cpu" and not storage_flags.is_marked(storage) and bool(storage.is_shared())


def untyped(value: Any) -> UntypedStorage | None:
    """The storage behind a typed or untyped storage object; None for anything else."""
    if isinstance(value, torch.TypedStorage):
        return value._untyped_storage
    return value if isinstance(value, UntypedStorage) else None


def use_count(storage: UntypedStorage) -> int | None:
    """How many tensors and storage objects share this memory, if the release can tell."""
    return None if _use_count is None else int(_use_count(address(storage)))


def allocator_of(storage: UntypedStorage) -> int | None:
    """The address of the allocator that the memory came from: 0 if there is none, None if it cannot be told."""
    return None if layout.why_no_offsets() else raw_memory.word_at(address(storage) + layout.offsets()["allocator"])


def tensor_count(storage: UntypedStorage) -> int | None:
    """How many tensors use the storage, where torch tells."""
    count = use_count(storage)
    return None if count is None else count - 1  # the Python object is an owner too


def why_no_use_counts() -> str | None:
    return "this torch does not tell how many tensors share a storage" if _use_count is None else None


def why_no_held_objects() -> str | None:
    return None if OBJECTS_ARE_HELD else "weak references to a storage may end before it does on this torch"


def why_no_lasting_objects() -> str | None:
    return None if OBJECTS_LAST else "this torch gives no notice when a storage dies"


def move_to_copy(storage: UntypedStorage) -> object | None:
    """Give the storage a copy of its memory. Returns a new owner of the old block, or None if torch cannot."""
    with no_modes_no_grad():
        if hasattr(storage, "_swap_data_ptr_"):
            keeper: object = storage.clone()
            resizable = storage.resizable()
            storage._swap_data_ptr_(keeper)
            storage_flags.set_resizable(storage, resizable)
            return keeper
        if _lazy_clone is not None:
            with tolerating(RuntimeError):
                lazy_copy: object = _lazy_clone(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
                storage.data_ptr()  # the first writer of copy-on-write memory moves out
                return lazy_copy
        return None


def is_resizable(storage: UntypedStorage) -> bool:
    """False also where torch does not tell."""
    return hasattr(storage, "resizable") and bool(storage.resizable())


def crashes_if_grown(storage: UntypedStorage) -> bool:
    """Shared memory has no allocator, even once it has been freed and no longer calls itself shared."""
    if storage.device.type == "cpu" and is_resizable(storage) and allocator_of(storage) == 0:
        return True
    return is_shared_host_memory(storage)
