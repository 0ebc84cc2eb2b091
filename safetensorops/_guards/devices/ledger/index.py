"""Finding, among many spans, the few that may meet a region."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

from safetensorops._hooks.copies import Side
from safetensorops._memory.regions import Axes, Region

ON_DEVICES = 0
"""Stands for the storage in the case of device memory, whose spans all lie in one space of addresses."""

_Row = tuple[int, int, int, Axes, int, int]
"""A span's phase, start, length and axes, the id of its side, and the position of the last entry that has it."""


class Index:
    """Spans of like size and stride share a sorted list, so that a search is logarithmic in their number.

    The columns of a buffer all reach across it. What tells them apart is their phase: the start modulo the stride.
    """

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        """It covers the entries between these positions."""
        self._shelves: dict[int, dict[tuple[int, int, int], list[_Row]]] = {}

    def add(self, span: tuple[Side, int, Region], position: int) -> None:
        """Enter a span. Adding one again does no harm."""
        side, address, region = span
        start, length, axes = region
        period = min((stride for stride, _ in axes), key=lambda stride: region.width(stride) / stride, default=1)
        bounds = period, _rounded_up(region.width(period)), _rounded_up(region.stop - start)
        rows = self._shelves.setdefault(address if side.is_on_host else ON_DEVICES, {}).setdefault(bounds, [])
        key = start % period, start, length, axes, id(side)
        at = bisect_left(rows, key)
        rows[at : at + (at < len(rows) and rows[at][:-1] == key)] = [(*key, position)]

    def near(self, address: int, region: Region) -> Iterator[int]:
        """The positions of all the spans that overlap a region, and of a few of their neighbours."""
        stop = region.stop
        for (period, width, extent), rows in list(self._shelves.get(address, {}).items()):
            for low, high in _phases(region.start - width + 1, region.start + region.width(period), period):
                at = bisect_left(rows, (low,))
                while at < len(rows) and (phase := rows[at][0]) < high:
                    first, last = bisect_left(rows, (phase, region.start - extent)), bisect_left(rows, (phase, stop))
                    yield from (row[-1] for row in rows[first:last])
                    at = bisect_left(rows, (phase + 1,))


def _rounded_up(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _phases(start: int, stop: int, period: int) -> list[tuple[int, int]]:
    """A range of addresses as ranges of phases."""
    low = start % period
    high = low + min(stop - start, period)
    return [(low, high)] if high <= period else [(low, period), (0, high - period)]
