"""Signal handlers and finalizers that cut into a check. The core lifts the check's switches while they run."""

from __future__ import annotations

import gc
import types
import weakref
from functools import partial

from safetensorops._findings import interruptions
from safetensorops._hooks import core

_shielded: dict[int, weakref.ref[types.FunctionType]] = {}
"""By id. The callback of a WeakSet is Python, and would swallow a signal handler's exception."""


def shield(handler: object) -> None:
    if (function := interruptions.function_of(handler)) is not None:
        core.native.shield(function, shield, True)
        _shielded[id(function)] = weakref.ref(function, partial(_shielded.pop, id(function)))


def switch(is_on: bool) -> None:
    """Shield the collector and the present signal handlers, or undo all shielding."""
    if core.native is None:
        return
    is_registered = core.native.around_collection in gc.callbacks
    if is_on:
        gc.callbacks.extend(() if is_registered else [core.native.around_collection])
        for handler in interruptions.signal_handlers():
            shield(handler)
        return
    if is_registered:
        gc.callbacks.remove(core.native.around_collection)
    for key, reference in _shielded.copy().items():
        if (function := reference()) is not None:
            core.native.shield(function, shield, False)
            del _shielded[key]
