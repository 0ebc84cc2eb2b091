"""Notes on ranges of addresses, which triggers can see whichever storage lies there."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from typing_extensions import NamedTuple

from safetensorops._hooks import AddressSet
from safetensorops._hooks.triggers import Trigger, in_spans, nonempty
from safetensorops._operators.selectors import Argument

Note = TypeVar("Note")

_serials = itertools.count(1)


class Span(NamedTuple, Generic[Note]):
    start: int
    stop: int
    serial: int
    """It settles any comparison before that reaches the note."""
    note: Note


class Spans(Generic[Note]):
    """Spans may overlap. As many meet a range as start before its end, less those that stop before its start.

    Each change is a few atomic steps, between which that count errs upwards. So threads and signals need no lock.
    """

    def __init__(self) -> None:
        self._spans: list[Span[Note]] = []
        self._stops: list[int] = []
        self._serials = AddressSet()
        self._present: dict[int, bool] = {}

    def __iter__(self) -> Iterator[Span[Note]]:
        return iter(self._spans.copy())

    def touched(self, *arguments: Argument, whole_storage: bool = False) -> Trigger:
        """A trigger for arguments that reach into a span, between their first byte and their last."""
        return nonempty(self._serials) & in_spans(self._spans, self._stops, *arguments, whole_storage=whole_storage)

    def add(self, start: int, stop: int, note: Note) -> Span[Note]:
        span = Span(start, stop, next(_serials), note)
        self._serials.add(span.serial)
        self._present[span.serial] = True
        insort(self._spans, span)
        insort(self._stops, stop)
        return span

    def discard(self, spans: Iterable[Span[Note]]) -> None:
        for span in sorted(spans):  # so that each is found near the front
            if self._present.pop(span.serial, False):
                self._stops.remove(span.stop)
                self._spans.remove(span)
                self._serials.discard(span.serial)

    def meeting(self, start: int, stop: int) -> Iterator[Span[Note]]:
        begun = bisect_left(self._spans, (stop,))
        count = begun - bisect_right(self._stops, start) if start < stop else 0
        earlier = reversed(self._spans[:begun] if count > 0 else ())
        return itertools.islice((span for span in earlier if span.stop > start), max(count, 0))
