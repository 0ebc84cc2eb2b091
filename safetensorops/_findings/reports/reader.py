"""Reading report files, whatever a crash, an editor or a copy between machines has done to them."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensorops._findings import Finding, Key, Verdict, key_of, limits
from safetensorops._findings.reports import INCOMPLETE_SUFFIX, SUFFIX, VERSION, records
from safetensorops._findings.reports.process_status import Process
from safetensorops._findings.reports.records import NULL, Fields

_VERSION: Fields = {"version": (int,)}
_ORIGIN: Fields = {"host": (str,), "rank": (int, NULL), "pid": (int,), "process": (str,)}
_FATES = {
    "start": Process.note_start,
    "end": Process.note_end,
    "crash": Process.note_crash,
    "survival": Process.note_survival,
    "exception": Process.note_exception,
    "termination": Process.note_termination,
}


@dataclass(frozen=True)
class Occurrence:
    """How often one process made a finding."""

    host: str
    rank: int | None
    pid: int
    count: int


class Merged(NamedTuple):
    finding: Finding
    """The first that was read, with the count of all."""
    fingerprint: str | None
    sightings: list[Occurrence]
    verdict: Verdict | None = None
    """That of the first occurrence, if the release that wrote it has recorded one."""


class _OtherVersionError(Exception):
    pass


@dataclass
class Report:
    """What any number of files say."""

    processes: dict[str, Process] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    is_over_limit: bool = False
    _has_gaps: bool = False
    _first: dict[Key, tuple[Finding, str | None, Verdict | None]] = field(default_factory=dict)
    _sightings: dict[Key, dict[str, Occurrence]] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        """False if something that may well hold findings could not be written, or cannot be read."""
        return not self._has_gaps and all(process.is_complete for process in self.processes.values())

    def merged(self) -> list[Merged]:
        """One entry per rule, place and caller, the most frequent first."""
        entries = []
        for key, (finding, fingerprint, verdict) in self._first.items():
            sightings = sorted(self._sightings[key].values(), key=lambda s: (s.rank is None, s.rank, s.host, s.pid))
            total = sum(s.count for s in sightings)
            entries.append(Merged(replace(finding, count=total), fingerprint, sightings, verdict))
        return sorted(entries, key=lambda entry: (-entry.finding.count, key_of(entry.finding)))

    def crashed(self) -> list[Process]:
        return [process for process in self.processes.values() if process.crash is not None]

    def read(self, path: Path, *, ignore: Container[Path] = ()) -> None:
        """Add a file, or the report files in a folder and beneath it."""
        if not path.is_dir():
            self._read_file(path)
            return
        for file in files_under(path, lambda error: self._cannot_read(error.filename, error.strerror)):
            if file in ignore:
                continue
            if file.suffix.lower() != SUFFIX:
                self.skipped.append(f"{file}: not a {SUFFIX} file")
            elif not os.path.isfile(file):
                self.skipped.append(f"{file}: not a regular file")
            else:
                self._read_file(file)

    def _cannot_read(self, path: object, reason: object) -> None:
        self.skipped.append(f"{path}: {reason}")
        self._has_gaps = True

    def _read_file(self, path: Path) -> None:
        first_problem, lines, bad_lines = "", 0, 0
        is_incomplete = path.name.endswith(INCOMPLETE_SUFFIX)
        if is_incomplete:
            self._cannot_read(path, "its process could not write all that it found")
        try:
            for number, line in _numbered_lines(path):
                lines += 1
                try:
                    self._add(_parsed(line)).is_complete &= not is_incomplete
                except ValueError as error:
                    first_problem, bad_lines = first_problem or f"line {number} {error}", bad_lines + 1
                    self._has_gaps |= '"finding"' in line or '"crash"' in line
        except OSError as error:
            self._cannot_read(path, error.strerror)
        except limits.TooLargeError as error:
            self._cannot_read(path, error)
            self.is_over_limit = True
        except _OtherVersionError as error:
            self._cannot_read(path, f"its format is version {error}, not {VERSION}; upgrade safetensorops")
        else:
            if not lines and not is_incomplete:
                self.skipped.append(f"{path}: it is empty")
        if bad_lines:
            self.skipped.append(f"{path}: {first_problem}" + (f" (and {bad_lines - 1} more)" if bad_lines > 1 else ""))

    def _add(self, record: Any) -> Process:
        if not isinstance(record, dict) or "version" not in record or "kind" not in record:
            raise ValueError("is not a report record")
        records.check(record, _VERSION)
        if record["version"] != VERSION:
            raise _OtherVersionError(record["version"])
        records.check(record, _ORIGIN)
        process = self.processes.get(record["process"])
        if process is None:
            process = self.processes[record["process"]] = Process(record["host"], record["pid"])
        if record.get("rank") is not None:  # it is not always known from the start
            process.rank = record["rank"]
        kind = record["kind"]
        if kind == "finding":
            self._add_finding(record)
        elif isinstance(kind, str) and kind in _FATES:
            _FATES[kind](process, record)
        else:
            raise ValueError(f"is of an unknown kind, {kind!r}")
        return process

    def _add_finding(self, record: dict[str, Any]) -> None:
        records.check(record, records.FINDING)
        key = record["rule"], record["file"], record["line"], record["repaired"], record.get("caller") or ""
        if key not in self._first:
            policy = record.get("policy")
            verdict = Verdict(policy, bool(record.get("refused"))) if isinstance(policy, str) else None
            self._first[key] = records.finding_in(record), record.get("fingerprint"), verdict
        sightings, process = self._sightings.setdefault(key, {}), record["process"]
        # A second copy of a file, taken earlier or later, must not count twice.
        if process not in sightings or record["count"] > sightings[process].count:
            sightings[process] = Occurrence(record["host"], record.get("rank"), record["pid"], record["count"])


def files_under(folder: Path, on_error: Callable[[OSError], None] | None = None) -> list[Path]:
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder, onerror=on_error) for name in names)


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        with io.TextIOWrapper(raw, encoding, errors="replace") as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.REPORT_LINE + 1), ""), 1):
                if len(line) > limits.REPORT_LINE:
                    raise limits.TooLargeError(f"line {number}", limits.REPORT_LINE)
                # Files that were joined have marks in their midst, and a crash of the machine can leave zeros.
                if stripped := line.strip("\ufeff\0\x1a \t\n"):
                    yield number, stripped


def _parsed(line: str) -> Any:
    try:
        return records.decode(line)
    except (ValueError, RecursionError):
        raise ValueError("is cut short, or is not one whole JSON object") from None
