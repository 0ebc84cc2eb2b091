"""Noting the user's present line, to be named later as the cause of a finding. Safe calls do this, so it is quick."""

from __future__ import annotations

from torch import UntypedStorage

from safetensorops._findings import places
from safetensorops._hooks.core import CodeLocation, note_origin, now, origin

__all__ = ["CodeLocation", "here", "note_origin", "now", "where_made"]


def here() -> str | None:
    """The same as `now()`, as "file:line"."""
    return places.format_location(*now())


def where_made(storage: UntypedStorage) -> str | None:
    """The line that `note_origin` has seen make a storage, unless that was a thousand storages ago."""
    return places.format_location(*origin(storage))
