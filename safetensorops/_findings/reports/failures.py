"""Which processes of a job failed, in what order, and where the others stood when the job was ended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from safetensorops._findings import Frame
from safetensorops._findings.reports import ranks
from safetensorops._findings.reports.identity import Rank
from safetensorops._findings.reports.process_status import (
    Crash,
    End,
    Process,
    Termination,
    Thread,
    is_programs_own,
    place_in,
)
from safetensorops._findings.reports.reader import Report
from safetensorops._findings.reports.records import frames_of
from safetensorops._findings.wording import ITEMS_SHOWN, counted, named_ranks, some

_FRAMES_SHOWN = 8
_CHARACTERS_SHOWN = 600


class Death(NamedTuple):
    process: Process
    event: Crash | End


class Terminated(NamedTuple):
    process: Process
    event: Termination


def deaths(report: Report) -> list[Death]:
    """Crashes, uncaught exceptions and bad exits: the earliest first, as far as the clocks of the hosts agree."""
    found = [Death(process, process.crash) for process in report.processes.values() if process.crash]
    for process in _answerable(report):
        # A bare status after a signal says only that a handler has exited.
        if (end := process.failure) and (end.exception or not (process.crash or process.termination)):
            found.append(Death(process, end))
    return sorted(found, key=lambda death: death.event.timestamp)


def terminations(report: Report) -> list[Terminated]:
    """The earliest first. Workers and helpers are ended by SIGTERM every day, so they do not count."""
    found = [Terminated(each, each.termination) for each in _answerable(report) if each.termination]
    # One that had failed already was only slow to exit.
    found = [each for each in found if not (end := each.process.failure) or end.timestamp > each.event.timestamp]
    return sorted(found, key=lambda terminated: terminated.event.timestamp)


def _answerable(report: Report) -> list[Process]:
    """The processes whose endings count. In a job without ranks that has gone wrong, the top may be only a launcher."""
    leaders = ranks.leaders(report.processes.values())
    if any(each.rank is not None for each in leaders) or not any(each.failure or each.termination for each in leaders):
        return leaders
    return [process for process in report.processes.values() if not process.is_worker]


def as_json(report: Report) -> dict[str, Any]:
    return {
        "deaths": list(map(_death_as_json, deaths(report))),
        "terminations": list(map(_termination_as_json, terminations(report))),
    }


def _death_as_json(death: Death) -> dict[str, Any]:
    process, event = death
    absent: dict[str, Any] = {**dict.fromkeys((*Crash._fields, *End._fields)), "operands": []}
    return {**_who_as_json(process, event.stack), **absent, **event._asdict(), "stack": frames_of(event.stack)}


def _termination_as_json(terminated: Terminated) -> dict[str, Any]:
    process, event = terminated
    threads = [{**thread._asdict(), "stack": frames_of(thread.stack)} for thread in event.threads]
    return {**_who_as_json(process, event.threads[0].stack), **event._asdict(), "threads": threads}


def _who_as_json(process: Process, stack: tuple[Frame, ...]) -> dict[str, Any]:
    return {"host": process.host, "rank": process.rank, "pid": process.pid, "place": place_in(stack)}


def as_sections(report: Report, *, is_over: bool) -> list[Iterable[str]]:
    """Paragraphs of lines, with whatever happened first at the top."""
    died, terminated = deaths(report), terminations(report)
    was_ended_first = bool(died and terminated) and terminated[0].event.timestamp < died[0].event.timestamp
    sections = [_deaths(died, was_ended_first), _terminations(terminated)]
    return [*(reversed(sections) if was_ended_first else sections), _silences(report, is_over)]


def _deaths(died: list[Death], was_ended_first: bool) -> Iterator[str]:
    """Ranks that die alike, as they do by the thousand, are shown once."""
    alike: defaultdict[object, list[Death]] = defaultdict(list)
    for death in died:
        event = death.event
        alike[_how(event), place_in(event.stack), event.operation if isinstance(event, Crash) else None].append(death)
    for order, ((process, event), *others) in enumerate(alike.values()):
        is_alone = len(died) == 1 and isinstance(event, End)
        when = "died later" if order or was_ended_first else None if is_alone else "died first"
        yield ", ".join(filter(None, [_who(process), _how(event), place_in(event.stack), when]))
        yield from (f"    {detail}" for detail in details(process, event))
        if others:
            yield f"    died alike: {_group([other.process for other in others])}"


def _how(event: Crash | End) -> str:
    return event.signal if isinstance(event, Crash) else event.how


def details(process: Process, event: Crash | End) -> Iterator[str]:
    if isinstance(event, End):
        if message := (event.message or "").strip():
            yield f"{event.exception}: {message[:_CHARACTERS_SHOWN]}{'...' * (len(message) > _CHARACTERS_SHOWN)}"
        yield f"pid {process.pid} at {event.time}"
    else:
        yield f"pid {process.pid} at {event.time}{', in a thread that runs no Python' if event.native_thread else ''}"
        yield from _call(event)
        if event.library:
            yield f"library: {event.library}"
        if event.hint:
            yield f"hint: {event.hint}"
    yield from _stack(event.stack)


def _call(thread: Crash | Thread) -> Iterator[str]:
    if thread.operation:
        yield f"operator: {thread.operation}"
    for operand in thread.operands:
        strides = "" if operand.get("strides") is None else f", strides {tuple(operand['strides'])}"
        yield f"  {operand['argument']}: {operand.get('dtype') or 'tensor'}, size {tuple(operand['sizes'])}{strides}"


def _stack(stack: Sequence[Frame]) -> Iterator[str]:
    if stack:
        yield "stack, most recent call last:"
        yield from (f"  {frame}" for frame in stack[-_FRAMES_SHOWN:])


def _terminations(terminated: list[Terminated]) -> Iterator[str]:
    """The ranks, grouped by the line at which they stood. The smallest group comes first, as the likely culprit."""
    if not terminated:
        return
    standing = max(_standing(each.process) for each in terminated)
    by_place: defaultdict[str | None, list[Terminated]] = defaultdict(list)
    for each in sorted(terminated, key=lambda each: each.process.rank or 0):
        if _standing(each.process) == standing:
            by_place[place_in(each.event.threads[0].stack)].append(each)
    yield f"Told to end by {terminated[0].event.signal} at {terminated[0].event.time}:"
    for order, (place, group) in enumerate(sorted(by_place.items(), key=lambda item: len(item[1]))):
        where = f"at {place}" if place else "outside Python code"
        yield f"  {_ranks_or_processes([each.process for each in group])} stood {where}"
        if order < ITEMS_SHOWN:
            yield from (f"    {detail}" for detail in _threads(group[0].event.threads))
    if launchers := [each.process for each in terminated if _standing(each.process) != standing]:
        yield f"  Launchers and helpers: {_group(launchers)}"


def _standing(process: Process) -> int:
    """2 for a rank. Under a scheduler, a launcher has a number too, which counts only if nothing has a better one."""
    return 0 if process.rank is None else 1 if Rank(process.rank, process.rank_source).is_of_scheduler else 2


def _threads(threads: list[Thread]) -> Iterator[str]:
    """The main thread, and a line for each other one that is in the program's code or in an operator."""
    main, *others = threads
    yield from _call(main)
    yield from _stack(main.stack)
    busy = [thread for thread in others if thread.operation or any(map(is_programs_own, thread.stack))]
    lines = (", ".join(filter(None, [place_in(thread.stack), thread.operation])) for thread in busy)
    yield from (f"another thread: {line}" for line in list(dict.fromkeys(lines))[:ITEMS_SHOWN])


def _silences(report: Report, is_over: bool) -> Iterator[str]:
    unended = [
        process
        for process in ranks.leaders(report.processes.values())
        if process.records_its_end and process.is_complete
        if not (process.end or process.crash or process.failure or process.termination)
    ]
    if unended and is_over:
        yield f"Killed, or still running: {_group(unended)}"
    if incomplete := [process for process in report.processes.values() if not process.is_complete]:
        yield f"Could not write the whole report: {_group(incomplete)}"


def _who(process: Process) -> str:
    return process.host if process.rank is None else f"rank {process.rank}, {process.host}"


def _ranks_or_processes(processes: list[Process]) -> str:
    numbers = _numbers(processes)
    return f"{named_ranks(numbers)} on {_hosts(processes)}" if numbers else _group(processes)


def _group(processes: list[Process]) -> str:
    of_ranks = f" of {named_ranks(numbers)}" if (numbers := _numbers(processes)) else ""
    return f"{counted(len(processes), 'process', 'processes')}{of_ranks} on {_hosts(processes)}"


def _numbers(processes: list[Process]) -> list[int]:
    return sorted({process.rank for process in processes if process.rank is not None})


def _hosts(processes: list[Process]) -> str:
    return some(sorted({process.host for process in processes}))
