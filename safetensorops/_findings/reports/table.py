"""A merged report, as a table for people and as JSON for programs."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from safetensorops._findings import Key, key_of
from safetensorops._findings.reports import VERSION, failures
from safetensorops._findings.reports.reader import Merged, Report
from safetensorops._findings.reports.records import fields_of
from safetensorops._findings.wording import aligned, counted, printable, ranges, some


def as_text(report: Report, *, new: Container[Key] | None = None, is_over: bool = True) -> str:
    """Deaths, other bad endings, and then the findings: only the `new` ones, if there is a baseline.

    Unless the job `is_over`, the want of an end record is not worth a word.
    """
    sections = [*failures.as_sections(report, is_over=is_over), _findings(report, new)]
    return "\n\n".join(filter(None, ("\n".join(map(printable, lines)) for lines in sections)))


def as_json(report: Report, *, new: Container[Key] | None = None, shortfalls: Sequence[str] | None = None) -> str:
    merged = {
        "version": VERSION,
        "processes": len(report.processes),
        "findings": [_finding_as_json(entry, new) for entry in report.merged()],
        "skipped": report.skipped,
        **failures.as_json(report),
        "complete": report.is_complete,
    }
    return json.dumps(merged if shortfalls is None else {**merged, "shortfalls": shortfalls}, indent=2)


def _finding_as_json(entry: Merged, new: Container[Key] | None) -> dict[str, Any]:
    seen = list(map(vars, entry.sightings))
    fields = {**fields_of(entry.finding), "fingerprint": entry.fingerprint, "ranks": _ranks(entry), "seen": seen}
    return fields if new is None else {**fields, "new": key_of(entry.finding) in new}


def _findings(report: Report, new: Container[Key] | None) -> Iterator[str]:
    merged = report.merged()
    entries = [entry for entry in merged if new is None or key_of(entry.finding) in new]
    noun = "finding" if new is None else "new finding"
    processes = counted(len(report.processes), "process", "processes")
    remarks = [
        *([] if new is None else [f"{len(merged) - len(entries):,} in the baseline"]),
        *([f"{len(crashed):,} died"] if (crashed := report.crashed()) else []),
        *([] if entries or report.is_complete else ["the report is incomplete"]),
    ]
    if not entries:
        yield "; ".join([f"No {noun}s in {processes}", *remarks]) + "."
        return
    heading, *rows = aligned([("RULE", "COUNT", "RANKS", "PLACE"), *map(_row, entries)])
    yield heading
    for row, entry in zip(rows, entries, strict=True):
        yield from (row, *(f"    {detail}" for detail in _details(entry)))
    times = counted(sum(entry.finding.count for entry in entries), "time", "times")
    yield ""
    yield (
        "; ".join([f"{counted(len(entries), noun, f'{noun}s')}, seen {times}", f"{processes} reported", *remarks]) + "."
    )


def _row(entry: Merged) -> tuple[str, ...]:
    finding = entry.finding
    place = finding.caller or f"{finding.file}:{finding.line}"
    return finding.rule, str(finding.count), ranges(_ranks(entry)) or "-", place


def _details(entry: Merged) -> Iterable[str]:
    finding = entry.finding
    yield f"{'repaired ' if finding.repaired else ''}{finding.operation}: {finding.message}"
    if finding.caller:
        yield f"through: {finding.file}:{finding.line}"
    if finding.cause:
        yield f"cause: {finding.cause}"
    yield f"remedy: {finding.remedy}"
    yield f"hosts: {some(sorted({sighting.host for sighting in entry.sightings}))}"


def _ranks(entry: Merged) -> list[int]:
    return sorted({sighting.rank for sighting in entry.sightings if sighting.rank is not None})
