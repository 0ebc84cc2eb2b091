"""Collecting the findings of each phase of a test, and saying which of them fail it."""

from __future__ import annotations

import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from safetensorops._findings import Finding, Key, UnsafeOperationError, Verdict, key_of
from safetensorops._findings.reports import baseline, records
from safetensorops._findings.reports.collection import Follower
from safetensorops._findings.reports.reader import Merged

_SWALLOWED = "an unsafe call was refused, and the error did not reach the test"
_REPAIRED = "a fault was repaired, and without the guards it would not be"
_REPORTED = "a fault was found by a rule that only reports"


class Outcome(NamedTuple):
    findings: list[str]
    complaint: str
    """Why the test fails. It is empty if the test may pass."""


class Referee:
    def __init__(self, folder: Path, known: list[baseline.Known] | None) -> None:
        self._children = Follower(folder)
        self._known = None if known is None else baseline.Tally(known)
        self._findings: dict[Key, Finding] = {}
        self._faults: dict[Key, Finding] = {}  # those under `raise` that raised nothing
        self._refusals: dict[int, Finding] = {}  # those that the test has not expected
        self._expectations = 0

    def excuses(self, finding: Finding) -> bool:
        """A test that is waiting for an error gets its refusal, known or not."""
        return not self._expectations and self._is_known(finding)

    def note(self, finding: Finding, verdict: Verdict) -> None:
        self._findings.setdefault(key_of(finding), finding)
        if verdict.refused:
            self._refusals[id(finding)] = finding
        elif verdict.policy == "raise" and not self._is_known(finding):
            self._faults.setdefault(key_of(finding), finding)

    def take_outcome(self) -> Outcome:
        """What has been found since the last call, here and in child processes."""
        for entry in self._children.news():
            self._note_from_child(entry)
        findings, faults, refusals = self._findings, self._faults, self._refusals
        self._findings, self._faults, self._refusals = {}, {}, {}
        reasons = {
            _SWALLOWED: [finding for finding in refusals.values() if not self._is_known(finding)],
            _REPAIRED: [finding for finding in faults.values() if finding.repaired],
            _REPORTED: [finding for finding in faults.values() if not finding.repaired],
        }
        lines = [line for why, each in reasons.items() if each for line in (why, *dict.fromkeys(map(str, each)))]
        texts = [f"{'repaired ' * finding.repaired}{finding}" for finding in findings.values()]
        return Outcome(texts, "\n".join(lines))

    def honour_expectations(self, patches: pytest.MonkeyPatch) -> None:
        """A refusal that `pytest.raises` or `assertRaises` has caught is what the test was after."""
        for expectation in (pytest.raises(Exception), unittest.TestCase().assertRaises(Exception)):
            self._honour(type(expectation), patches)

    def _honour(self, expectation: Any, patches: pytest.MonkeyPatch) -> None:
        original_enter, original_exit = expectation.__enter__, expectation.__exit__

        def enter(context: Any) -> Any:
            entered = original_enter(context)
            self._expectations += 1
            return entered

        def exit_(context: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
            __tracebackhide__ = True
            self._expectations = max(self._expectations - 1, 0)
            is_expected = original_exit(context, kind, error, traceback)
            if is_expected:
                for link in _chain(error):
                    if isinstance(link, UnsafeOperationError):
                        self._refusals.pop(id(link.finding), None)
            return is_expected

        patches.setattr(expectation, "__enter__", enter)
        patches.setattr(expectation, "__exit__", exit_)

    def _note_from_child(self, entry: Merged) -> None:
        """A child's refusal fails nothing here: there is no telling whether the test expected it."""
        finding, key = entry.finding, key_of(entry.finding)
        self._findings.setdefault(key, finding)
        is_known = self._known is not None and self._known.covers(finding, entry.fingerprint)
        if entry.verdict == Verdict("raise", refused=False) and not is_known:
            self._faults.setdefault(key, finding)

    def _is_known(self, finding: Finding) -> bool:
        return self._known is not None and self._known.covers(finding, records.fingerprint(finding))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
