"""A merged report, as a table for people and as JSON for programs."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from safetensorops._findings import Key, key_of
from safetensorops._findings.reports import VERSION, ranks
from safetensorops._findings.reports.process_status import Crash, Process, place_in
from safetensorops._findings.reports.reader import Merged, Report
from safetensorops._findings.reports.records import fields_of
from safetensorops._findings.wording import ITEMS_SHOWN, aligned, counted, named_ranks, printable, ranges, some

_FRAMES_SHOWN = 8


def as_text(report: Report, *, new: Container[Key] | None = None, is_over: bool = True) -> str:
    """Deaths, other bad endings, and then the findings: only the `new` ones, if there is a baseline.

    Unless the job `is_over`, the want of an end record is not worth a word.
    """
    sections = [_deaths(report), _other_endings(report, is_over), _findings(report, new)]
    return "\n\n".join(filter(None, ("\n".join(map(printable, lines)) for lines in sections)))


def as_json(report: Report, *, new: Container[Key] | None = None, shortfalls: Sequence[str] | None = None) -> str:
    merged = {
        "version": VERSION,
        "processes": len(report.processes),
        "findings": [_finding_as_json(entry, new) for entry in report.merged()],
        "skipped": report.skipped,
        "deaths": [_death_as_json(process, crash) for process, crash in report.deaths()],
        "complete": report.is_complete,
    }
    return json.dumps(merged if shortfalls is None else {**merged, "shortfalls": shortfalls}, indent=2)


def _finding_as_json(entry: Merged, new: Container[Key] | None) -> dict[str, Any]:
    seen = list(map(vars, entry.sightings))
    fields = {**fields_of(entry.finding), "fingerprint": entry.fingerprint, "ranks": _ranks(entry), "seen": seen}
    return fields if new is None else {**fields, "new": key_of(entry.finding) in new}


def _death_as_json(process: Process, crash: Crash) -> dict[str, Any]:
    who = {"host": process.host, "rank": process.rank, "pid": process.pid, "place": place_in(crash.stack)}
    return {**who, **crash._asdict(), "stack": [frame._asdict() for frame in crash.stack]}


def _deaths(report: Report) -> Iterator[str]:
    """Ranks that die alike, as they do by the thousand, are shown once."""
    alike: dict[object, list[tuple[Process, Crash]]] = {}
    for process, crash in report.deaths():
        alike.setdefault((crash.signal, place_in(crash.stack), crash.operation), []).append((process, crash))
    for order, ((process, crash), *others) in enumerate(alike.values()):
        parts = [_who(process), crash.signal, place_in(crash.stack), "died first" if order == 0 else "died later"]
        yield ", ".join(filter(None, parts))
        yield from (f"    {detail}" for detail in _crash_details(process, crash))
        if others:
            yield f"    died alike: {_group([other for other, _ in others])}"


def _crash_details(process: Process, crash: Crash) -> Iterator[str]:
    yield f"pid {process.pid} at {crash.time}{', in a thread that runs no Python' if crash.native_thread else ''}"
    if crash.operation:
        yield f"operator: {crash.operation}"
    for operand in crash.operands:
        strides = "" if operand.get("strides") is None else f", strides {tuple(operand['strides'])}"
        yield f"  {operand['argument']}: {operand.get('dtype') or 'tensor'}, size {tuple(operand['sizes'])}{strides}"
    if crash.library:
        yield f"library: {crash.library}"
    if crash.hint:
        yield f"hint: {crash.hint}"
    if crash.stack:
        yield "stack, most recent call last:"
        yield from (f"  {frame}" for frame in crash.stack[-_FRAMES_SHOWN:])


def _other_endings(report: Report, is_over: bool) -> Iterator[str]:
    leaders = [process for process in ranks.leaders(report.processes.values()) if process.death is None]
    failed = sorted((each for each in leaders if each.end and each.end.status), key=lambda each: each.ended_at)
    for process in failed[:ITEMS_SHOWN]:
        assert process.end is not None
        how = process.end.exception or f"status {process.end.status}"
        yield ", ".join(filter(None, [_who(process), f"ended with {how}", place_in(process.end.stack)]))
    if failed[ITEMS_SHOWN:]:
        yield f"Also ended with an error: {_group(failed[ITEMS_SHOWN:])}"
    unended = [each for each in leaders if each.records_its_end and each.is_complete and each.end is None]
    if unended and is_over:
        yield f"Killed, or still running: {_group(unended)}"
    if incomplete := [process for process in report.processes.values() if not process.is_complete]:
        yield f"Could not write the whole report: {_group(incomplete)}"


def _who(process: Process) -> str:
    return process.host if process.rank is None else f"rank {process.rank}, {process.host}"


def _group(processes: list[Process]) -> str:
    numbers = sorted({process.rank for process in processes if process.rank is not None})
    hosts = some(sorted({process.host for process in processes}))
    of_ranks = f" of {named_ranks(numbers)}" if numbers else ""
    return f"{counted(len(processes), 'process', 'processes')}{of_ranks} on {hosts}"


def _findings(report: Report, new: Container[Key] | None) -> Iterator[str]:
    merged = report.merged()
    entries = [entry for entry in merged if new is None or key_of(entry.finding) in new]
    noun = "finding" if new is None else "new finding"
    processes = counted(len(report.processes), "process", "processes")
    remarks = [
        *([] if new is None else [f"{len(merged) - len(entries):,} in the baseline"]),
        *([f"{len(deaths):,} died"] if (deaths := report.deaths()) else []),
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
