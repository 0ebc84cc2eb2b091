"""A merged report, as a table for people and as JSON for programs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby

from safetensorops._findings.reports import VERSION
from safetensorops._findings.reports.reader import Merged, Report

_ITEMS_SHOWN = 8


def as_text(report: Report) -> str:
    entries, processes = report.merged(), counted(len(report.processes), "process", "processes")
    if not entries:
        return f"No findings in {processes}."
    heading, *rows = aligned([("RULE", "COUNT", "RANKS", "PLACE"), *map(_row, entries)])
    lines = [heading]
    for row, entry in zip(rows, entries, strict=True):
        lines += [row, *(f"    {printable(detail)}" for detail in _details(entry))]
    times = counted(sum(entry.finding.count for entry in entries), "time", "times")
    return "\n".join(
        [*lines, "", f"{counted(len(entries), 'finding', 'findings')}, seen {times}; {processes} reported."]
    )


def as_json(report: Report) -> str:
    findings = [
        {**asdict(entry.finding), "ranks": _ranks(entry), "seen": list(map(asdict, entry.sightings))}
        for entry in report.merged()
    ]
    merged = {"version": VERSION, "processes": len(report.processes), "findings": findings, "skipped": report.skipped}
    return json.dumps(merged, indent=2)


def printable(text: str) -> str:
    """Text from a file must not move the cursor, recolour the terminal or forge a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _row(entry: Merged) -> tuple[str, ...]:
    finding = entry.finding
    return finding.rule, str(finding.count), _some(_runs(_ranks(entry))) or "-", f"{finding.file}:{finding.line}"


def _details(entry: Merged) -> Iterable[str]:
    finding = entry.finding
    yield f"{'repaired ' if finding.repaired else ''}{finding.operation}: {finding.message}"
    if finding.cause:
        yield f"cause: {finding.cause}"
    yield f"remedy: {finding.remedy}"
    yield f"hosts: {_some(sorted({sighting.host for sighting in entry.sightings}))}"


def _ranks(entry: Merged) -> list[int]:
    return sorted({sighting.rank for sighting in entry.sightings if sighting.rank is not None})


def _runs(numbers: list[int]) -> list[str]:
    """[0, 1, 2, 5] as ["0-2", "5"]."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


def _some(items: list[str]) -> str:
    return ",".join(items[:_ITEMS_SHOWN]) + (",..." if len(items) > _ITEMS_SHOWN else "")
