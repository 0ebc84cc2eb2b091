"""Triggers that take a position and a keyword, for the guards that are not yet declared on operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safetensorops._hooks import triggers
from safetensorops._hooks.triggers import ALWAYS, EVERYTHING, Selector
from safetensorops._hooks.triggers import Trigger as Trigger


def _at(position: int = -1, keyword: str | None = None) -> Selector:
    if position < 0 and keyword is None:
        return EVERYTHING
    return Selector.of({position} - {-1}, {keyword} if keyword else set())


def _on(kind: str) -> Callable[..., Trigger]:
    return lambda position=-1, keyword=None: Trigger(kind, _at(position, keyword), reads_tensors=True)


def _always(*_: Any, **__: Any) -> Trigger:
    return ALWAYS


foreign, on_device, unstrided = _on("without_allocator"), _on("on_device"), _on("unstrided")
nonempty = triggers.nonempty
TRUE_FLAG = Trigger("is_true", EVERYTHING)
OUTGROWS_STORAGE = ALWAYS
absent = is_false = is_text = one_tuple = is_empty = more_dims = size_at_most = sizes_differ = _always
count_differs = odd_recurrence = holds_outside = holds_beyond = out_of_order = _always


def on_host(position: int = -1, keyword: str | None = None) -> Trigger:
    return ~Trigger("on_device", _at(position, keyword), reads_tensors=True)


def watched(addresses: Any, position: int = -1, keyword: str | None = None) -> Trigger:
    return Trigger("watched", _at(position, keyword), subject=addresses, reads_tensors=True)


def outside(position: int, keyword: str | None, low: int, high: int) -> Trigger:
    return Trigger("outside", _at(position, keyword), low=low, high=high)
