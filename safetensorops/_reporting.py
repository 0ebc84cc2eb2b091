"""Recording a finding and telling the user of it, as the policy says."""

from __future__ import annotations

import logging
import os
import threading
import warnings
from typing import Any

from safetensorops import _context
from safetensorops._findings import Finding, FindingLog, UnsafeOperationError, UnsafeOperationWarning
from safetensorops._places import user_frame

logger = logging.getLogger("safetensorops")

_lock = threading.RLock()  # re-entrant for signal handlers
_log = FindingLog()
_logged = FindingLog()


def findings() -> list[Finding]:
    """This process's findings: one per rule and place, each with its count."""
    return list(_log.entries)


def forget() -> None:
    """Start afresh, as a forked child must: its parent's findings and lock are not its own."""
    global _lock, _log, _logged
    _lock, _log, _logged = threading.RLock(), FindingLog(), FindingLog()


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
) -> None:
    """Record a finding, then raise `error`, warn or log. Without an error type it is a repair."""
    policy = _context.policy_of(rule)
    if policy == "off":
        return
    file, line, namespace = _place(cause)
    finding = Finding(rule, operation, message, remedy, file, line, cause, repaired=error is None)
    with _lock:
        entry = _log.add(finding)
        for scope in _context.listening_scopes():
            scope.log.add(finding)
    if policy == "raise" and error is not None:
        raise _refusal(error, finding)
    if policy == "warn":
        _warn(entry or finding, namespace)
    else:
        _log_once(finding)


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
        is_first = _logged.add(finding) is finding
    if is_first:
        logger.warning("%s%s", "repaired " if finding.repaired else "", finding)
