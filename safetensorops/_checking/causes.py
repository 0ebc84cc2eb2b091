"""Noting the user's present line, to be named later as the cause of a finding. Safe calls do this, so it is quick."""

from __future__ import annotations

from torch import UntypedStorage

from safetensorops._findings import places
from safetensorops._hooks.core import CodeLocation, note_origin, now, origin

__all__ = ["CodeLocation", "here", "in_program", "note_origin", "now", "where_made"]


def here() -> str | None:
    """The same as `now()`, as "file:line"."""
    return places.format_location(*now())


def in_program() -> str | None:
    """The same, but outside installed packages if the stack reaches that far. It walks the stack."""
    found = places.origin()
    return found and places.describe(found.caller or found.place).place


def where_made(storage: UntypedStorage) -> str | None:
    """The line that `note_origin` has seen make a storage, unless that was a thousand storages ago."""
    return places.format_location(*origin(storage))
