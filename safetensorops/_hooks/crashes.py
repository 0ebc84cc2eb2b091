"""Telling the native core's signal handler where to leave its records, and keeping it in front of later ones."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import json
import os
import sys
from functools import cache, partial, wraps
from typing import Any

from safetensorops import _hooks
from safetensorops._compat import layout, loader
from safetensorops._findings.reports import current, identity
from safetensorops._findings.reports.writer import Writer
from safetensorops._hooks import audit, core

_FIRST_PROCESS = os.getpid()


def why_unavailable() -> str | None:
    if sys.platform == "win32":
        return "Windows has no such signals"
    return None if core.native else "they need the native core"


def record_to(writer: Writer | None) -> None:
    """The handler is installed for the first writer. Without one it only passes signals on."""
    if why_unavailable():
        return
    if writer is None:
        core.native.record_crashes_to()
        return
    _name_dtypes()
    fields, rank = json.dumps(writer.fixed_fields())[1:-1], writer.rank().number
    core.native.record_crashes_to(os.fsencode(writer.path), fields, -1 if rank is None else rank)
    _watch_the_interpreter()
    if identity.is_worker() or os.getpid() != _FIRST_PROCESS:
        _prepare_for_loader()


@cache
def _name_dtypes() -> None:
    if _hooks.backend().reads_layout:
        core.native.name_dtypes(layout.dtype_names())


@cache
def _watch_the_interpreter() -> None:
    """`signal.signal` replaces whatever handler it finds. Python keeps a table of its own, and never sees ours."""
    original = _signal.signal

    @wraps(original)
    def set_handler(*arguments: Any) -> Any:
        return core.native.stay_first_handler(partial(original, *arguments))

    _signal.signal = set_handler
    audit.keep(audit.Listener("sys.excepthook", current.note_uncaught))


@cache
def _prepare_for_loader() -> None:
    """A loader's worker begins by installing handlers of torch's, which pass nothing on."""
    loader.wrap_signal_setup(lambda original: partial(core.native.stay_first_handler, original))
