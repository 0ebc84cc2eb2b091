"""Triggers: tests, run in C, that keep Python out of safe calls. A trigger may fire needlessly.

An argument is given by position (self is 0), by keyword, or by both. Triggers on tensors look into
lists and tuples, and without an argument they look at all of them.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Trigger:
    kind: str
    position: int = -1
    keyword: str | None = None
    low: int = 0
    high: int = 0
    subject: Any = None
    reads_tensors: bool = False

    def __or__(self, other: Trigger) -> Trigger:
        return self._join("any_of", other)

    def __and__(self, other: Trigger) -> Trigger:
        return self._join("all_of", other)

    def _join(self, kind: str, other: Trigger) -> Trigger:
        sides = (side.parts if side.kind == kind else (side,) for side in (self, other))  # flat is faster
        return Trigger(kind, subject=sum(sides, ()))

    @property
    def parts(self) -> tuple[Trigger, ...]:
        return self.subject if isinstance(self.subject, tuple) else ()

    @property
    def needs_layout(self) -> bool:
        return self.reads_tensors or any(part.needs_layout for part in self.parts)

    def may_fire(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A coarser test in Python, for calls that are wrapped with wrapt."""
        if self.kind == "any_of":
            return any(part.may_fire(args, kwargs) for part in self.parts)
        if self.kind == "all_of":
            return all(part.may_fire(args, kwargs) for part in self.parts)
        if self.kind == "true_flag":
            return any(value is True for value in (*args, *kwargs.values()))
        if self.kind in ("nonempty", "watched"):
            return len(self.subject) > 0
        return True


ALWAYS = Trigger("all_of", subject=())

TRUE_FLAG = Trigger("true_flag")
"""Some argument is True. Torch accepts no other value for a flag such as non_blocking."""

OUTGROWS_STORAGE = Trigger("outgrows_storage", reads_tensors=True)
"""For resize_: anything but plain sizes, for a tensor that fits its storage before and after."""

OVERRUNS = Trigger("overruns", reads_tensors=True)
"""Some tensor reaches beyond the end of its storage."""

SHRINKS_STORAGE = Trigger("shrinks_storage", reads_tensors=True)
"""For a storage's own resize_: anything but a plain size that is at least the present one."""


def _on(kind: str, position: int, keyword: str | None, **fields: Any) -> Trigger:
    return Trigger(kind, position, keyword and sys.intern(keyword), **fields)


def given(position: int = -1, keyword: str | None = None) -> Trigger:
    """The argument is there and is not None."""
    return _on("given", position, keyword)


def is_buffer(position: int, keyword: str | None = None) -> Trigger:
    """The argument offers the buffer protocol, as a NumPy array does."""
    return _on("is_buffer", position, keyword)


def read_only(position: int, keyword: str | None = None) -> Trigger:
    """The argument is a buffer that may not be written."""
    return _on("read_only", position, keyword)


def outside(position: int, keyword: str | None, low: int, high: int) -> Trigger:
    """The argument, or an item of it, is anything but a plain integer from `low` to `high`."""
    return _on("outside", position, keyword, low=low, high=high)


def nonempty(addresses: Any) -> Trigger:
    """An AddressSet has members."""
    return Trigger("nonempty", subject=addresses)


def watched(addresses: Any, position: int = -1, keyword: str | None = None) -> Trigger:
    """A storage, or a tensor's storage, is in an AddressSet."""
    return _on("watched", position, keyword, subject=addresses, reads_tensors=True)


def unwatched(addresses: Any, position: int) -> Trigger:
    """The opposite."""
    return _on("unwatched", position, None, subject=addresses, reads_tensors=True)


def foreign(position: int = -1, keyword: str | None = None) -> Trigger:
    """A tensor's memory is borrowed, mapped or shared: torch has no allocator to resize it with."""
    return _on("foreign", position, keyword, reads_tensors=True)


def on_device(position: int = -1, keyword: str | None = None) -> Trigger:
    """A storage, or a tensor's storage, is not host memory."""
    return _on("on_device", position, keyword, reads_tensors=True)


def on_host(position: int = -1, keyword: str | None = None) -> Trigger:
    """The opposite: no such storage is among them."""
    return _on("on_host", position, keyword, reads_tensors=True)


def unstrided(position: int = -1, keyword: str | None = None) -> Trigger:
    """A tensor has no storage: it is sparse or opaque."""
    return _on("unstrided", position, keyword, reads_tensors=True)


def held(position: int, *, owners: int = 1) -> Trigger:
    """A tensor has more than so many owners. Its Python object is one; graphs and views are others."""
    return _on("held", position, None, low=owners, reads_tensors=True)


def other_shape(position: int, keyword: str | None = None) -> Trigger:
    """A tensor, or an item of a list, differs in shape from its counterpart in the first argument."""
    return _on("other_shape", position, keyword, reads_tensors=True)


def other_layout(position: int, keyword: str | None = None) -> Trigger:
    """The same for shape and strides; it also fires for tensors with gaps between their elements."""
    return _on("other_layout", position, keyword, reads_tensors=True)
