"""A sample of a storage's bytes, by which a change can be told without scanning it all or writing to it."""

from __future__ import annotations

import zlib

from torch import UntypedStorage

from safetensorops._compat import storage_flags, storages
from safetensorops._system import raw_memory

_SAMPLE = 1024  # bytes at each end


def fingerprint_of(storage: UntypedStorage) -> int | None:
    """None unless it is host memory from torch's allocator: a device would have to be waited for."""
    if storage.device.type != "cpu" or not storages.allocator_of(storage) or storage_flags.is_marked(storage):
        return None
    start, nbytes = storage.data_ptr(), storage.nbytes()
    length = min(nbytes, _SAMPLE)
    return zlib.crc32(raw_memory.read(start, length) + raw_memory.read(start + nbytes - length, length))
