"""The limit on the memory that only the ledger keeps alive."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Container, Iterable

from safetensorops._compat import storages
from safetensorops._findings import settings
from safetensorops._guards.devices.ledger.records import Batch, Copy


def read_cap() -> int:
    return settings.max_held_bytes()


def find_orphans(batches: Iterable[Batch], among: Container[int] | None) -> list[tuple[int, list[Batch]]]:
    """Per storage that only the ledger keeps alive, the oldest first: its size, and the batches that hold it."""
    by_storage: defaultdict[int, list[Copy]] = defaultdict(list)
    for batch in batches:
        for entry in batch.entries:
            if (among is None or entry[1] in among) and (copy := Copy(*entry, batch=batch)).is_held:
                by_storage[copy.address].append(copy)
    return [
        (copies[0].storage.nbytes(), list(dict.fromkeys(copy.batch for copy in copies)))
        for copies in by_storage.values()
        if _is_orphan(copies)
    ]


def _is_orphan(copies: list[Copy]) -> bool:
    """Whether nothing but these copies keeps their storage alive. True where the release cannot tell."""
    users = storages.use_count(copies[0].storage)
    if users is None or not storages.OBJECTS_LAST:
        return True
    owners = [copy for copy in copies if copy.owner is not None]
    # Each copy refers to the object twice, from its entry too, and so does the argument of getrefcount once.
    if owners:
        return users == 2 and sys.getrefcount(owners[0].owner) <= 2 * len(owners) + 1
    return users == 1 and sys.getrefcount(copies[0].storage) <= 2 * len(copies) + 1
