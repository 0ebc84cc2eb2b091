"""Recording a finding and telling the user of it, as the policy says."""

from __future__ import annotations

import logging
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from safetensorops._findings import (
    Finding,
    FindingLog,
    Frame,
    Key,
    UnsafeOperationError,
    UnsafeOperationWarning,
    Verdict,
    comments,
    context,
    key_of,
    places,
    subscribers,
)
from safetensorops._findings.reports import current
from safetensorops._findings.wording import printable

logger = logging.getLogger("safetensorops")

_lock = threading.RLock()  # re-entrant for signal handlers
_log = FindingLog()
_logged: set[Key] = set()


class Referee(Protocol):
    """A test run, which is told of each finding in whichever thread, before the program can swallow it."""

    def excuses(self, finding: Finding) -> bool:
        """Whether a finding that falls under `raise` is to be logged instead."""

    def note(self, finding: Finding, verdict: Verdict) -> None: ...


referee: Referee | None = None


def findings() -> list[Finding]:
    """This process's findings: one per rule, place and caller, each with its count."""
    return list(_log.entries)


def forget() -> None:
    """Start afresh, as a forked child must: its parent's findings, file and lock are not its own."""
    global _lock, _log, _logged
    _lock, _log, _logged = threading.RLock(), FindingLog(), set()
    current.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)


def refuses(rule: str) -> bool:
    """Whether an objection from here would be raised."""
    return context.policy_of(rule) == "raise" and not _is_ignored(rule, places.origin(), None)


def report(
    rule: str,
    operation: str,
    message: str,
    remedy: str,
    *,
    cause: str | None,
    error: type[UnsafeOperationError] | None,
    after_check: Callable[[Callable[[], object]], object],
    repaired: bool = False,
) -> None:
    """Record a finding, then raise `error`, warn or log. Without an error type it never raises.

    Whatever runs other people's code is handed to `after_check`, which calls it once the check has ended.
    """
    policy = context.policy_of(rule)
    if policy == "off":
        return
    origin = places.origin()
    if _is_ignored(rule, origin, cause):
        return
    file, line, _ = places.describe(origin.place) if origin else _stand_in(cause)
    caller = places.describe(origin.caller).place if origin and origin.caller else None
    finding = Finding(rule, operation, message, remedy, file, line, cause, repaired, caller=caller)
    may_refuse = error is not None and policy == "raise"
    scopes = context.listening_scopes()
    is_repeat = finding in _log and all(finding in scope.log for scope in scopes)
    if origin and (may_refuse or referee or subscribers.subscriptions or not is_repeat):  # a mere count needs no stack
        finding = replace(finding, stack=places.stack_of(origin))
    if policy == "raise" and referee is not None and referee.excuses(finding):
        policy = "log"
    refusal = error if policy == "raise" else None
    verdict = Verdict(policy, refusal is not None)
    with _lock:
        entry = _log.add(finding)
        for scope in scopes:
            scope.log.add(finding)
    if complaint := current.add(entry, verdict):
        after_check(complaint)
    if subscribers.subscriptions:
        after_check(partial(subscribers.tell, replace(finding, count=entry.count)))
    if referee is not None:
        referee.note(finding, verdict)
    if refusal is not None:
        raise _refusal(refusal, finding)
    if policy == "warn":
        after_check(partial(_warn, entry, origin.place.f_globals if origin else {}))
    else:
        after_check(partial(_log_once, entry))


def _stand_in(cause: str | None) -> Frame:
    """The place of a finding in a thread that has no frame of the user's."""
    file, _, line = (cause or "<unknown>:0").rpartition(":")
    return Frame(file, int(line), "")


def _is_ignored(rule: str, origin: places.Origin | None, cause: str | None) -> bool:
    """Whether a comment or `per-file-ignores` silences the rule at this place or caller."""
    if origin is None:
        file, line, _ = _stand_in(cause)
        return comments.silence_at(rule, file, line) or context.ignores.cover(rule, (file, None))
    place, caller = origin
    if comments.silence(rule, place) or (caller is not None and comments.silence(rule, caller)):
        return True
    sources = ((frame.f_code.co_filename, frame.f_globals.get("__package__")) for frame in origin if frame)
    return context.ignores.mention(rule) and context.ignores.cover(rule, *sources)


def _refusal(error: type[UnsafeOperationError], finding: Finding) -> UnsafeOperationError:
    refusal = error(str(finding))
    refusal.finding = finding
    return refusal


def _warn(first: Finding, namespace: dict[str, Any]) -> None:
    # Repeats reuse the text of the first, so that the default filter shows each place once.
    warnings.warn_explicit(
        str(first),
        UnsafeOperationWarning,
        printable(first.file),
        first.line,
        module=namespace.get("__name__", "safetensorops"),
        registry=(namespace or globals()).setdefault("__warningregistry__", {}),
    )


def _log_once(entry: Finding) -> None:
    with _lock:
        is_first = key_of(entry) not in _logged
        _logged.add(key_of(entry))
    if is_first:
        # Error trackers group records by their template, so each rule has its own.
        label = f"[{entry.rule}]"
        details = "repaired " if entry.repaired else "", str(entry).removeprefix(label)
        logger.warning(f"%s{label}%s", *details, extra={"finding": entry, "rule": entry.rule})
