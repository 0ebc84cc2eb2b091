"""Which memory only the ledger keeps alive, and so counts towards its cap."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable

from safetensorops._compat import storages
from safetensorops._guards.devices.ledger.records import StreamQueue, Use


def find_orphans(uses: Iterable[Use]) -> list[tuple[int, dict[StreamQueue, int]]]:
    """Per storage that only the ledger keeps alive, the oldest first: its size, and its last position in each queue."""
    by_storage: defaultdict[int, list[Use]] = defaultdict(list)
    for use in uses:
        if use.is_held:
            by_storage[use.span.storage].append(use)
    return [
        (copies[0].entry.kept.nbytes(), {copy.queue: copy.position for copy in copies})
        for copies in by_storage.values()
        if _is_orphan(copies)
    ]


def _is_orphan(copies: list[Use]) -> bool:
    """Whether nothing but these copies keeps their storage alive. True where the release cannot tell."""
    users = storages.use_count(copies[0].entry.kept)
    if users is None or not storages.OBJECTS_LAST:
        return True
    owners = [copy.entry for copy in copies if copy.entry.owner is not None]
    # Each entry refers to the object once, and so does the argument of getrefcount.
    if owners:
        return users == 2 and sys.getrefcount(owners[0].owner) <= len(owners) + 1
    return users == 1 and sys.getrefcount(copies[0].entry.kept) <= len(copies) + 1
