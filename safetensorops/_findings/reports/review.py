"""A merged report as annotations on a pull request: workflow commands of GitHub Actions, and SARIF 2.1.0."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from safetensorops._findings import Key, key_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._findings.reports import failures
from safetensorops._findings.reports.process_status import Crash, place_in
from safetensorops._findings.reports.reader import Merged, Report
from safetensorops._findings.wording import printable

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_IN_A_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_A_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


class _Place(NamedTuple):
    file: str
    """Relative to the working directory, if it lies beneath it."""
    line: int

    @classmethod
    def parse(cls, text: str | None) -> _Place:
        match = re.fullmatch(r"(.+):(\d{1,9})", text or "", re.DOTALL)
        return cls(_relative(match[1]), int(match[2])) if match else cls(text or "<unknown>", 0)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class _Annotation(NamedTuple):
    rule: str
    place: _Place
    lines: list[str]
    level: str = "error"
    occurrences: int = 1

    @property
    def message(self) -> str:
        return "\n".join(map(printable, self.lines))


def as_github_commands(report: Report, *, new: Container[Key] | None, shortfalls: Sequence[str]) -> Iterator[str]:
    for each in _annotations(report, new):
        properties = {"title": f"safetensorops ({each.rule})"}
        if each.place.line and not re.match(r"<|Cell In\[", each.place.file):
            properties = {"file": each.place.file, "line": str(each.place.line), **properties}
        # The log shows the message alone, so it names the place too.
        yield _command(each.level, properties, f"{printable(f'{each.place}: [{each.rule}]')} {each.message}")
    for problem in _problems(report, shortfalls):
        yield _command("error", {"title": "safetensorops"}, problem)


def _command(level: str, properties: dict[str, str], message: str) -> str:
    listed = ",".join(f"{name}={printable(value).translate(_IN_A_PROPERTY)}" for name, value in properties.items())
    return f"::{level} {listed}::{message.translate(_IN_A_MESSAGE)}\n"


def as_sarif(report: Report, version: str, *, new: Container[Key] | None, shortfalls: Sequence[str]) -> str:
    found = list(_annotations(report, new))
    rules = [{"id": rule} for rule in sorted({printable(each.rule) for each in found})]
    notifications = [{"level": "error", "message": _as_text(problem)} for problem in _problems(report, shortfalls)]
    run = {
        "tool": {"driver": {"name": "safetensorops", "version": version, "rules": rules}},
        "invocations": [{"executionSuccessful": not notifications, "toolExecutionNotifications": notifications}],
        "results": list(map(_result, found)),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _result(annotation: _Annotation) -> dict[str, Any]:
    file, line = annotation.place
    name = file.encode(errors="backslashreplace")
    uri = Path(name.decode()).as_uri() if Path(file).is_absolute() else quote(name)
    location = {"artifactLocation": {"uri": uri}, **({"region": {"startLine": line}} if line else {})}
    return {
        "ruleId": printable(annotation.rule),
        "level": annotation.level,
        "message": _as_text(annotation.message),
        "locations": [{"physicalLocation": location}],
        "occurrenceCount": max(annotation.occurrences, 1),
    }


def _as_text(message: str) -> dict[str, str]:
    """Even SARIF's plain text has placeholders, `{0}`, and links, `[text](target)`. A message must make neither."""
    if re.search(r"\{\d+\}", message):
        message = re.sub(r"[{}]", r"\g<0>\g<0>", message)
    if "](" in message:
        message = re.sub(r"[\[\]\\]", r"\\\g<0>", message)
    return {"text": message}


def _annotations(report: Report, new: Container[Key] | None) -> Iterator[_Annotation]:
    """Whatever makes `report` fail at a line: crashes, and the findings that are not in the baseline."""
    for process, event in failures.deaths(report):
        if isinstance(event, Crash):
            who = "a process" if process.rank is None else f"rank {process.rank}"
            lines = [f"{who} died of {event.signal}", *failures.details(process, event)]
            yield _Annotation("crash", _Place.parse(place_in(event.stack)), lines)
    yield from (_of_finding(entry) for entry in report.merged() if new is None or key_of(entry.finding) in new)


def _of_finding(entry: Merged) -> _Annotation:
    finding = entry.finding
    place = _Place.parse(f"{finding.file}:{finding.line}")
    lines = [
        f"{'repaired ' if finding.repaired else ''}{finding.operation}: {finding.message}",
        *([f"through: {place}"] if finding.caller else []),
        *([f"cause: {_Place.parse(finding.cause)}"] if finding.cause else []),
        f"remedy: {finding.remedy}",
    ]
    own_line = _Place.parse(finding.caller) if finding.caller else place
    return _Annotation(finding.rule, own_line, lines, "warning" if finding.repaired else "error", finding.count)


def _problems(report: Report, shortfalls: Sequence[str]) -> list[str]:
    incomplete = [] if report.is_complete else ["the report is incomplete, so findings may be missing"]
    return [*map(printable, shortfalls), *incomplete]


def _relative(file: str) -> str:
    for resolve in (os.path.abspath, os.path.realpath):
        with tolerating(ValueError, OSError):
            return Path(resolve(file)).relative_to(resolve(os.curdir)).as_posix()
    return file
