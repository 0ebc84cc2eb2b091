"""Telling new findings from those in an earlier `report --json`, whatever lines and checkouts have moved."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensorops._findings import Finding, Key, key_of, limits
from safetensorops._findings.reports import VERSION, records
from safetensorops._findings.reports.reader import Merged


class Known(NamedTuple):
    finding: Finding
    fingerprint: str | None
    knows_callers: bool
    """The first release did not, so one of its findings stands for every caller of its line."""


class BaselineError(ValueError):
    """A file cannot serve as a baseline. The message says why."""


def read(path: Path) -> list[Known]:
    """The findings in a file that `report --json` has printed."""
    try:
        return _read(Path(os.path.expanduser(path)))
    except OSError as error:
        raise BaselineError(f"cannot read the baseline {path}: {error.strerror}") from None
    except limits.TooLargeError as error:
        raise BaselineError(f"{error} for a baseline") from None
    except ValueError as error:
        raise BaselineError(f"{path} is no baseline: {error}; make one with `report --json DIR > FILE`") from None


def _read(path: Path) -> list[Known]:
    data = limits.read_bytes(path, limits.BASELINE)
    if not data or data.isspace():
        raise ValueError("it is empty")
    try:
        document = records.decode(data.decode(json.detect_encoding(bytes(data[:4]))).rstrip("\0\x1a\r\n"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not one whole JSON object ({error})") from None
    if not isinstance(document, dict) or not isinstance(document.get("findings"), list):
        raise ValueError("it has no list of findings")
    if document.get("version") != VERSION:
        raise ValueError(f"its format is version {document.get('version')!r:.40}, not {VERSION}")
    return [_known(number, record) for number, record in enumerate(document["findings"], 1)]


def _known(number: int, record: Any) -> Known:
    try:
        records.check(record, records.FINDING)
        return Known(records.finding_in(record), record.get("fingerprint"), "caller" in record)
    except ValueError as error:
        raise ValueError(f"finding {number} {error}") from None


def new_among(entries: Sequence[Merged], baseline: Sequence[Known]) -> set[Key]:
    """Each known finding accounts for one present finding, so a second copy of a known line is new."""
    return _new_among([Known(entry.finding, entry.fingerprint, True) for entry in entries], baseline)


class Tally:
    """A baseline that is asked about findings one at a time, as they are made."""

    def __init__(self, baseline: Sequence[Known]) -> None:
        self._baseline = baseline
        self._covered: list[Known] = []
        self._answers: dict[Key, bool] = {}

    def covers(self, finding: Finding, fingerprint: str | None) -> bool:
        key = key_of(finding)
        if key not in self._answers:
            covered = [*self._covered, Known(finding, fingerprint, True)]
            self._answers[key] = not _new_among(covered, self._baseline)
            if self._answers[key]:
                self._covered = covered
        return self._answers[key]


def _new_among(present: Sequence[Known], baseline: Sequence[Known]) -> set[Key]:
    kin: defaultdict[Hashable, tuple[list[Known], list[Known]]] = defaultdict(lambda: ([], []))
    for side, findings in enumerate((baseline, present)):
        for each in findings:
            kin[each.finding.rule, each.finding.repaired, _file_name(each.finding.file)][side].append(each)
    return {key_of(each.finding) for earlier, now in kin.values() for each in _unmatched(earlier, now)}


def _unmatched(earlier: list[Known], now: list[Known]) -> list[Known]:
    for is_same in _LIKENESSES:
        for old in earlier.copy():
            match = next((new for new in now if _may_be_same(old, new) and is_same(old, new)), None)
            if match is not None:
                earlier.remove(old)
                now = [new for new in now if new is not match and not _is_covered(new, old, match)]
    return now


def _may_be_same(old: Known, new: Known) -> bool:
    if old.fingerprint and new.fingerprint and old.fingerprint != new.fingerprint:
        return False
    return not old.knows_callers or _callers_file(old.finding) == _callers_file(new.finding)


def _is_covered(new: Known, old: Known, match: Known) -> bool:
    return not old.knows_callers and (new.finding.file, new.finding.line) == (match.finding.file, match.finding.line)


def _equal_in(*aspects: Callable[[Known], object]) -> Callable[[Known, Known], bool]:
    return lambda old, new: all(aspect(old) == aspect(new) is not None for aspect in aspects)


def _source(known: Known) -> str | None:
    return known.fingerprint


def _functions(known: Known) -> list[str]:
    return [frame.function for frame in known.finding.stack[-2:]]


def _line(known: Known) -> int:
    return known.finding.line


def _operation(known: Known) -> str:
    return known.finding.operation


def _message(known: Known) -> str:
    return known.finding.message


_LIKENESSES = (
    _equal_in(_source, _functions, _line),
    _equal_in(_source, _functions),
    _equal_in(_source),
    # For findings without a fingerprint: those of the first release, and of code that is in no file.
    _equal_in(_operation, _message, _line),
    _equal_in(_operation, _message),
    _equal_in(_operation),
    _equal_in(_line),
)
"""The closest first, so that of two look-alikes it is the added one that is left over."""


def _callers_file(finding: Finding) -> str | None:
    return finding.caller and _file_name(finding.caller.rpartition(":")[0])


def _file_name(path: str) -> str:
    """Without its folder, which differs between checkouts, or a cell's number, which differs between runs."""
    return re.sub(r".*[/\\]|(?<=^Cell) In\[\d+\]", "", unicodedata.normalize("NFC", path))
