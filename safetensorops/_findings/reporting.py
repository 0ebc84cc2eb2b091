"""Recording a finding and telling the user of it, as the policy says."""

from __future__ import annotations

import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from safetensorops._findings import Finding, FindingLog, UnsafeOperationError, UnsafeOperationWarning, context, reports
from safetensorops._findings.places import user_frame
from safetensorops._findings.reports.writer import Writer

logger = logging.getLogger("safetensorops")

_lock = threading.RLock()  # re-entrant for signal handlers
_log = FindingLog()
_logged = FindingLog()
_writer: Writer | None = None
_writer_setting = ""

refusal_listeners: list[Callable[[Finding], None]] = []
"""Told of each refusal, in whichever thread, before the program can swallow it."""


def findings() -> list[Finding]:
    """This process's findings: one per rule and place, each with its count."""
    return list(_log.entries)


def begin() -> None:
    """Open the report file: a clean run then leaves proof that it was guarded, and a bad folder shows at once."""
    with _lock:
        writer = _current_writer()
        if writer is not None and not _is_worker():
            writer.open()


def forget() -> None:
    """Start afresh, as a forked child must: its parent's findings, file and lock are not its own."""
    global _lock, _log, _logged, _writer
    _lock, _log, _logged = threading.RLock(), FindingLog(), FindingLog()
    if _writer is not None:
        _writer.close()
        _writer = Writer(_writer.folder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)


def report(
    rule: str,
    operation: str,
    message: str,
    remedy: str,
    *,
    cause: str | None,
    error: type[UnsafeOperationError] | None,
    afterwards: Callable[[Callable[[], object]], object],
) -> None:
    """Record a finding, then raise `error`, warn or log. Without an error type it is a repair.

    Whatever runs other people's code is handed to `afterwards`, which calls it once the check has ended.
    """
    policy = context.policy_of(rule)
    if policy == "off":
        return
    file, line, namespace = _place(cause)
    finding = Finding(rule, operation, message, remedy, file, line, cause, repaired=error is None)
    with _lock:
        entry = _log.add(finding)
        if (writer := _current_writer()) is not None:
            writer.add(entry)
        for scope in context.listening_scopes():
            scope.log.add(finding)
    if policy == "raise" and error is not None:
        for listener in refusal_listeners:
            listener(finding)
        raise _refusal(error, finding)
    if policy == "warn":
        afterwards(partial(_warn, entry, namespace))
    else:
        afterwards(partial(_log_once, finding))


def _current_writer() -> Writer | None:
    global _writer, _writer_setting
    setting = os.environ.get(reports.VARIABLE, "").strip()
    if setting != _writer_setting:
        if _writer is not None:
            _writer.close()
        if setting and not os.path.isabs(setting):
            # For children too, which may start in another directory.
            setting = os.environ[reports.VARIABLE] = _absolute(setting)
        _writer, _writer_setting = Writer(setting) if setting else None, setting
    return _writer


def _absolute(folder: str) -> str:
    try:
        return os.path.abspath(os.path.expanduser(folder))
    except OSError:  # the working directory has been deleted
        return folder


def _is_worker() -> bool:
    """Workers come and go by the thousand, so they write a file only if they find something."""
    multiprocessing = sys.modules.get("multiprocessing")
    return "--multiprocessing-fork" in sys.orig_argv or bool(multiprocessing and multiprocessing.parent_process())


def _place(cause: str | None) -> tuple[str, int, dict[str, Any]]:
    frame = user_frame()
    if frame is not None:
        return frame.f_code.co_filename, frame.f_lineno, frame.f_globals
    file, _, line = (cause or "<unknown>:0").rpartition(":")  # a device's autograd thread has no user frame
    return file, int(line), {}


def _refusal(error: type[UnsafeOperationError], finding: Finding) -> UnsafeOperationError:
    refusal = error(str(finding))
    refusal.finding = finding
    return refusal


def _warn(first: Finding, namespace: dict[str, Any]) -> None:
    # Repeats reuse the text of the first, so that the default filter shows each place once.
    warnings.warn_explicit(
        str(first),
        UnsafeOperationWarning,
        first.file,
        first.line,
        module=namespace.get("__name__", "safetensorops"),
        registry=(namespace or globals()).setdefault("__warningregistry__", {}),
    )


def _log_once(finding: Finding) -> None:
    with _lock:
        entry = _logged.add(finding)
    if entry.count == 1:
        logger.warning("%s%s", "repaired " if entry.repaired else "", entry)
