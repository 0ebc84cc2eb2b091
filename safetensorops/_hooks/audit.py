"""Listening to Python's audit events, which see every route to a file. It needs the native core."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from safetensorops._hooks import core


class Listener(NamedTuple):
    event: str
    callback: Callable[..., None]
    """Called with the event's arguments before the action, which fails if this raises."""
    flags_at: int = -1
    """The position of an integer argument. The callback then runs only if that has one of `flags`."""
    flags: int = 0


_switched: tuple[Listener, ...] = ()
_kept: list[Listener] = []


def listen(listeners: Iterable[Listener]) -> None:
    """Make exactly these listeners active, beside those that are kept."""
    global _switched
    _switched = tuple(listeners)
    core.native.listen((*_switched, *_kept))


def keep(listener: Listener) -> None:
    """Make a listener active for the rest of the process."""
    _kept.append(listener)
    listen(_switched)
