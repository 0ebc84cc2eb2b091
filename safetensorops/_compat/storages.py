"""Identity and lifetime of storages."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef as WeakReference

from safetensorops._compat import storage_flags
from safetensorops._compat.tensors import unobserved

__all__ = ["OBJECTS_LAST", "WeakReference", "address", "is_shared_host_memory", "untyped"]

address: Callable[[UntypedStorage], int] = attrgetter("_cdata")


def _objects_last() -> bool:
    with unobserved():
        tensor = torch.empty(1, device="cpu")
        return tensor.untyped_storage() is tensor.untyped_storage()


OBJECTS_LAST = _objects_last()
"""Whether a storage keeps one Python object for its whole life, so that weak references to it work."""


def is_shared_host_memory(storage: UntypedStorage) -> bool:
    # is_shared() aborts the process on a marked storage, and is always true on CUDA.
    return storage.device.type == "cpu" and not storage_flags.is_marked(address(storage)) and bool(storage.is_shared())


def untyped(value: Any) -> UntypedStorage | None:
    """The storage behind a typed or untyped storage object; None for anything else."""
    if isinstance(value, torch.TypedStorage):
        return value._untyped_storage
    return value if isinstance(value, UntypedStorage) else None
