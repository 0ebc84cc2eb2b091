"""Notes on storages that last as long as the storage does, and that triggers can see."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import UntypedStorage

from safetensorops._compat import storages
from safetensorops._hooks import AddressSet

Note = TypeVar("Note")


class Watchlist(Generic[Note]):
    """Maps storages to notes without keeping them alive. A note must not refer to its storage."""

    def __init__(self, on_death: Callable[[int], None] | None = None, *, objects_last: bool = True) -> None:
        self._on_death = on_death
        self._polls = not (objects_last and storages.OBJECTS_LAST)
        self._puts_until_poll = 0
        self.addresses = AddressSet()
        self._entries: dict[int, tuple[Note, Any]] = {}

    def get(self, storage: UntypedStorage) -> Note | None:
        entry = self._entries.get(storages.address(storage))
        return None if entry is None else entry[0]

    def put(self, storage: UntypedStorage, note: Note) -> None:
        address = storages.address(storage)
        self._entries[address] = note, self._weak_reference(storage, lambda _: self._bury(address))
        self.addresses.add(address)

    def discard(self, storage: UntypedStorage) -> None:
        self._forget(storages.address(storage))

    def items(self) -> list[tuple[int, Note]]:
        """The address of each storage, with its note."""
        self._bury_unnoticed()
        return [(address, entry[0]) for address, entry in self._entries.copy().items()]

    def _forget(self, address: int) -> None:
        self.addresses.discard(address)
        self._entries.pop(address, None)

    def _bury(self, address: int) -> None:
        self._forget(address)
        if self._on_death is not None:
            self._on_death(address)

    def _bury_unnoticed(self) -> None:
        """A storage that outlives its Python object gives no notice of its death."""
        if self._polls:
            self._puts_until_poll = len(self._entries) // 16  # so that a long list does not make each put slow
            for address, (_, reference) in self._entries.copy().items():
                if reference.expired():
                    self._bury(address)

    def _weak_reference(self, storage: UntypedStorage, on_death: Callable[[Any], None]) -> Any:
        if not self._polls:
            return weakref.ref(storage, on_death)
        self._puts_until_poll -= 1
        if self._puts_until_poll < 0:
            self._bury_unnoticed()
        return storages.WeakReference(storage)
