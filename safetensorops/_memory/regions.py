"""Which bytes of a storage a tensor covers, and whether two such regions meet."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from torch import Tensor

_MOST_STEPS = 1000

Axes = tuple[tuple[int, int], ...]


class Region(NamedTuple):
    start: int
    """The offset of the first byte in the storage."""
    length: int
    """The number of bytes in each unbroken run."""
    axes: Axes = ()
    """How the runs repeat: per axis, the stride in bytes and the largest index."""

    @classmethod
    def of(cls, tensor: Tensor) -> Region:
        itemsize = length = tensor.element_size()
        start = int(tensor.storage_offset()) * itemsize
        if tensor.is_contiguous():
            return cls(start, tensor.numel() * itemsize)
        axes = []
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride * itemsize <= length:
                length += stride * itemsize * (size - 1)
            elif size > 1:
                axes.append((stride * itemsize, size - 1))
        return cls(start, length, tuple(axes))

    @property
    def stop(self) -> int:
        return self.start + self.length + sum(stride * last for stride, last in self.axes)

    @property
    def nbytes(self) -> int:
        return self.length * math.prod(last + 1 for _, last in self.axes)

    def width(self, period: int) -> int:
        """At most how many consecutive places its bytes lie in, if addresses are taken modulo `period`."""
        return self.length + sum(stride * last for stride, last in self.axes if stride % period)

    def shifted(self, distance: int) -> Region:
        return self._replace(start=self.start + distance)

    def contains(self, other: Region) -> bool:
        return self == other or (not self.axes and self.start <= other.start and other.stop <= self.stop)

    def overlaps(self, other: Region) -> bool:
        """Exact, except that layouts too intricate to decide quickly count as apart."""
        return bool(self.overlaps_if_known(other))

    def overlaps_if_known(self, other: Region) -> bool | None:
        if not (self.length and other.length and self.start < other.stop and other.start < self.stop):
            return False
        # A step forwards from our first byte and a step back from the other's last must cover the gap between them.
        limits = Counter({1: self.length + other.length - 2})
        for stride, last in (*self.axes, *other.axes):
            limits[stride] += last
        return _is_sum(other.stop - 1 - self.start, sorted(limits.items(), reverse=True))


def _is_sum(total: int, terms: list[tuple[int, int]]) -> bool | None:
    """Whether `total` is a sum of strides, each taken at most so many times. The largest come first."""
    trials = [(total, 0)]
    for _ in range(_MOST_STEPS):
        if not trials:
            return False
        total, depth = trials.pop()
        if depth == len(terms):
            return True
        (stride, limit), rest = terms[depth], terms[depth + 1 :]
        fewest = max(0, math.ceil((total - sum(step * most for step, most in rest)) / stride))
        counts = range(fewest, min(limit, total // stride) + 1)[:_MOST_STEPS]
        trials += [(total - count * stride, depth + 1) for count in counts]
    return None
