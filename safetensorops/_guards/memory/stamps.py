"""Stamps in fresh host memory. It may hold anything, so nobody misses what a stamp replaces; one that is still there
has not been written over, whether by torch, NumPy, a collective or an extension.

A stamp is a row of values at each end of a storage. They are harmless to compute with, and survive casts.
"""

from __future__ import annotations

import random
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._findings.interruptions import tolerating
from safetensorops._system import raw_memory

_ROW = 256  # elements at each end
_FEWEST_BITS = 32  # with fewer, written values could match by chance


class Stamp(NamedTuple):
    head: bytes
    tail: bytes
    nbytes: int
    """Of the storage."""

    @property
    def is_whole(self) -> bool:
        return len(self.head) + len(self.tail) == self.nbytes

    def put_on(self, storage: UntypedStorage) -> None:
        for address, row in self._rows_in(storage):
            raw_memory.write(address, row)

    def is_on(self, storage: UntypedStorage) -> bool:
        return storage.nbytes() == self.nbytes and all(
            raw_memory.read(address, len(row)) == row for address, row in self._rows_in(storage)
        )

    def reaches(self, tensor: Tensor) -> bool:
        """Whether it covers the tensor's first or last element. What lies between the rows may have been written."""
        first = int(tensor.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        places = (element * tensor.element_size() for element in (first, last))
        return any(not len(self.head) <= place < self.nbytes - len(self.tail) for place in places)

    def _rows_in(self, storage: UntypedStorage) -> tuple[tuple[int, bytes], ...]:
        start = storage.data_ptr()
        return (start, self.head), (start + self.nbytes - len(self.tail), self.tail)


def stamp_for(tensor: Tensor, storage: UntypedStorage) -> Stamp | None:
    """None if the memory is too small to hold a telling one, or the dtype has no plain values."""
    nbytes, itemsize = storage.nbytes(), tensor.element_size()
    count = nbytes // itemsize
    if (count if tensor.dtype is torch.bool else nbytes * 8) < _FEWEST_BITS:
        return None
    if (rows := _values(tensor.dtype, is_long=count >= _FEWEST_BITS)) is None:
        return None
    head = min(nbytes, _ROW * itemsize)
    return Stamp(rows[:head], rows[head:nbytes], nbytes)


@cache
def _values(dtype: torch.dtype, is_long: bool) -> bytes | None:
    chance = random.Random(0)
    if dtype.is_floating_point or dtype.is_complex:  # small, positive and exact even in bfloat16
        values = [chance.randrange(129, 256, 2) / 16384 for _ in range(2 * _ROW)]
    else:  # 0 and 1 are valid as indices
        values = [chance.randrange(2) if is_long else chance.randrange(65, 128) for _ in range(2 * _ROW)]
    with tolerating(RuntimeError, TypeError), no_modes_no_grad():
        rows = torch.tensor(values, dtype=torch.float32, device="cpu").to(dtype)
        return raw_memory.read(rows.data_ptr(), rows.numel() * rows.element_size())
    return None
