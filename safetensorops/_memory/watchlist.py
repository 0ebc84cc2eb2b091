"""Notes on storages that last as long as the storage does, and that triggers can see."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

from torch import UntypedStorage

from safetensorops._compat import storages
from safetensorops._hooks import AddressSet

Note = TypeVar("Note")


class Watchlist(Generic[Note]):
    """Maps storages to notes without keeping them alive. A note must not refer to its storage."""

    def __init__(self, *, objects_last: bool = True) -> None:
        self._polls = not (objects_last and storages.OBJECTS_LAST)
        self._puts_until_poll = 0
        self.addresses = AddressSet()
        # The callback of a weak reference must run no Python, which would swallow a signal handler's exception.
        self._forget = getattr(self.addresses, "pop", self.addresses.discard)

    def get(self, storage: UntypedStorage) -> Note | None:
        entry: tuple[Note, Any] | None = self.addresses.get(storages.address(storage))
        return None if entry is None else entry[0]

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storages.address(storage) in self.addresses

    def put(self, storage: UntypedStorage, note: Note) -> None:
        self.addresses[storages.address(storage)] = note, self._weak_reference(storage)

    def discard(self, storage: UntypedStorage) -> None:
        self.addresses.discard(storages.address(storage))

    def items(self) -> list[tuple[int, Note]]:
        """The address of each storage, with its note."""
        self._bury_unnoticed()
        return [(address, entry[0]) for address, entry in self.addresses.copy().items()]

    def _bury_unnoticed(self) -> None:
        """A storage that outlives its Python object gives no notice of its death."""
        if self._polls:
            self._puts_until_poll = len(self.addresses) // 16  # so that a long list does not make each put slow
            for address, (_, reference) in self.addresses.copy().items():
                if reference.expired():
                    self.addresses.discard(address)

    def _weak_reference(self, storage: UntypedStorage) -> Any:
        if not self._polls:
            return weakref.ref(storage, partial(self._forget, storages.address(storage)))
        self._puts_until_poll -= 1
        if self._puts_until_poll < 0:
            self._bury_unnoticed()
        return storages.WeakReference(storage)
