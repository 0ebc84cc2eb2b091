"""Reading report files, whatever a crash, an editor or a copy between machines has done to them."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensorops._findings import Finding, Key, key_of
from safetensorops._findings.reports import SUFFIX, VERSION

_NONE = type(None)
_PROCESS_FIELDS: dict[str, tuple[type, ...]] = {"host": (str,), "rank": (int, _NONE), "pid": (int,), "process": (str,)}
_FINDING_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("rule", "operation", "message", "remedy", "file"), (str,)),
    "line": (int,),
    "cause": (str, _NONE),
    "repaired": (bool,),
    "count": (int,),
}


@dataclass(frozen=True)
class Sighting:
    """How often one process made a finding."""

    host: str
    rank: int | None
    pid: int
    count: int


class Merged(NamedTuple):
    finding: Finding
    """The first that was read, with the count of all."""
    sightings: list[Sighting]


class _OtherVersionError(Exception):
    pass


@dataclass
class Report:
    """What any number of files say."""

    processes: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)
    is_incomplete: bool = False
    """Whether something that may well hold findings could not be read."""
    _first: dict[Key, Finding] = field(default_factory=dict)
    _sightings: dict[Key, dict[str, Sighting]] = field(default_factory=dict)

    def merged(self) -> list[Merged]:
        """One entry per rule and place, the most frequent first."""
        entries = []
        for key, finding in self._first.items():
            sightings = sorted(self._sightings[key].values(), key=lambda s: (s.rank is None, s.rank, s.host, s.pid))
            entries.append(Merged(replace(finding, count=sum(s.count for s in sightings)), sightings))
        return sorted(entries, key=lambda entry: (-entry.finding.count, key_of(entry.finding)))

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
        self.is_incomplete = True

    def _read_file(self, path: Path) -> None:
        first_problem, lines, bad_lines = "", 0, 0
        try:
            for number, line in _numbered_lines(path):
                lines += 1
                try:
                    self._add(_parsed(line))
                except ValueError as error:
                    first_problem, bad_lines = first_problem or f"line {number} {error}", bad_lines + 1
                    self.is_incomplete |= '"finding"' in line
        except OSError as error:
            self._cannot_read(path, error.strerror)
        except _OtherVersionError as error:
            self._cannot_read(path, f"its format is version {error}, not {VERSION}; upgrade safetensorops")
        else:
            if not lines:
                self.skipped.append(f"{path}: it is empty")
        if bad_lines:
            self.skipped.append(f"{path}: {first_problem}" + (f" (and {bad_lines - 1} more)" if bad_lines > 1 else ""))

    def _add(self, record: Any) -> None:
        if not isinstance(record, dict) or not {"version", "kind"} <= record.keys():
            raise ValueError("is not a report record")
        if _checked(record, {"version": (int,)})["version"] != VERSION:
            raise _OtherVersionError(record["version"])
        host, rank, pid, process = _checked(record, _PROCESS_FIELDS).values()
        self.processes.add(process)
        if record["kind"] == "start":
            return
        if record["kind"] != "finding":
            raise ValueError(f"is of an unknown kind, {record['kind']!r}")
        finding = Finding(**_checked(record, _FINDING_FIELDS))
        self._first.setdefault(key_of(finding), finding)
        sightings = self._sightings.setdefault(key_of(finding), {})
        # A second copy of a file, taken earlier or later, must not count twice.
        if process not in sightings or finding.count > sightings[process].count:
            sightings[process] = Sighting(host, rank, pid, finding.count)


def files_under(folder: Path, on_error: Callable[[OSError], None] | None = None) -> list[Path]:
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder, onerror=on_error) for name in names)


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        with io.TextIOWrapper(raw, encoding, errors="replace") as text:
            # Files that were joined have marks in their midst, and a crash of the machine can leave zeros.
            stripped = (line.strip("\ufeff\0\x1a \t\n") for line in text)
            yield from ((number, line) for number, line in enumerate(stripped, 1) if line)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line, parse_float=_number)
    except (ValueError, RecursionError):
        raise ValueError("is cut short, or is not one whole JSON object") from None


def _number(text: str) -> float:
    """A round trip through a data frame turns rank 3 into 3.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _checked(record: dict[str, Any], fields: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    for name, types in fields.items():
        if type(record.get(name)) not in types:
            raise ValueError(f"has no valid {name!r} ({record.get(name)!r:.40})")
    return {name: record.get(name) for name in fields}
