"""Hearing of an object's death at the next hooked call, since a weak reference's callback can report nothing."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

from safetensorops._hooks import AddressSet
from safetensorops._hooks.kernel_log import note_death
from safetensorops._hooks.triggers import nonempty

Note = TypeVar("Note")


class Watch(weakref.ref[Any]):
    """A weak reference with a note. The death is noticed only while somebody keeps this."""

    __slots__ = ("note",)
    note: Any


class Deaths(Generic[Note]):
    def __init__(self) -> None:
        self._dead = AddressSet()
        self._callback = partial(note_death, self._dead)
        self.some = nonempty(self._dead)
        """A trigger: there are some to take."""

    def watch(self, mortal: object, note: Note) -> Watch:
        watch = Watch(mortal, self._callback)
        watch.note = note
        return watch

    def take(self) -> list[tuple[Note, int]]:
        """The note and the tick of each death since the last call."""
        dead = self._dead.copy()
        for key in dead:
            self._dead.discard(key)
        return [(watch.note, tick) for watch, tick in dead.values()]
