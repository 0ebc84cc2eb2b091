"""What became of each process of a job, as its records tell it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from safetensorops._findings import Frame, places
from safetensorops._findings.reports.records import NULL, Fields, check, stack_in

_STANDING: Fields = {"ppid": (int, NULL), "rank_source": (str, NULL), "worker": (bool, NULL)}
_START: Fields = {**_STANDING, "complete": (bool, NULL)}
_ENDING: Fields = {"time": (str,), "timestamp": (float, int), "stack": (list, NULL)}
_END: Fields = {**_STANDING, **_ENDING, "status": (int,), "exception": (str, NULL)}
_EXCEPTION: Fields = {**_ENDING, "exception": (str,), "message": (str,)}
_TERMINATION: Fields = {**_ENDING, "signal": (str,), "threads": (list, NULL)}
_THREAD: Fields = {"stack": (list, NULL), "operation": (str, NULL), "operands": (list, NULL)}
_CRASH: Fields = {
    **_ENDING,
    "signal": (str,),
    **_THREAD,
    **dict.fromkeys(("library", "hint"), (str, NULL)),
    "native_thread": (bool, NULL),
}
_OPERAND: Fields = {"argument": (str,), "dtype": (str, NULL), "sizes": (list,), "strides": (list, NULL)}

_NOT_THE_PROGRAMS = r"^<frozen |[/\\]lib(64)?[/\\]python\d\.\d+t?[/\\]|[/\\]safetensorops[/\\]_"


class End(NamedTuple):
    """An exit, or the uncaught exception that leads to one."""

    status: int
    exception: str | None
    message: str | None
    time: str
    timestamp: float
    stack: tuple[Frame, ...]

    @property
    def how(self) -> str:
        return f"ended with {self.exception or f'status {self.status}'}"


class Thread(NamedTuple):
    stack: tuple[Frame, ...]
    operation: str | None
    operands: list[dict[str, Any]]


class Termination(NamedTuple):
    """Where a process stood when it was told to end."""

    signal: str
    time: str
    timestamp: float
    threads: list[Thread]
    """The main one first. There is always one."""


class Crash(NamedTuple):
    signal: str
    time: str
    timestamp: float
    stack: tuple[Frame, ...]
    native_thread: bool
    """Whether the thread that crashed runs no Python, so that the stack and the operator are another's."""
    operation: str | None
    operands: list[dict[str, Any]]
    library: str | None
    hint: str | None


@dataclass
class Process:
    host: str
    pid: int
    rank: int | None = None
    rank_source: str | None = None
    ppid: int | None = None
    is_worker: bool = False
    records_its_end: bool = False
    """The first release did not, so its silence means nothing."""
    is_complete: bool = True
    end: End | None = None
    termination: Termination | None = None
    _alive_at: float = 0
    _crash: Crash | None = None
    _exception: End | None = None

    @property
    def crash(self) -> Crash | None:
        """A process may outlive a fatal signal, if it has a handler of its own, or crash after its end record."""
        return self._crash if self._crash and self._crash.timestamp >= self._alive_at else None

    @property
    def failure(self) -> End | None:
        """Its uncaught exception, or else an exit with a status other than 0."""
        return self._exception or (self.end if self.end is not None and self.end.status else None)

    @property
    def has_ended_cleanly(self) -> bool:
        return self.end is not None and self.failure is None and self.crash is None and self.is_complete

    def note_start(self, record: dict[str, Any]) -> None:
        check(record, _START)
        if self.end is None:
            self._note_standing(record)
        self.records_its_end |= record.get("complete") is not None
        self.is_complete &= record.get("complete") is not False

    def note_end(self, record: dict[str, Any]) -> None:
        """There can be two, the second with an exit status that Python could not see. The first bad one counts."""
        check(record, _END)
        end = _end_in(record, record["status"], None)
        if self.end is None or self.end.status == 0:
            self.end = end
        self.note_survival(record)
        self._note_standing(record)

    def note_survival(self, record: dict[str, Any]) -> None:
        check(record, _ENDING)
        self._alive_at = max(self._alive_at, record["timestamp"])

    def note_exception(self, record: dict[str, Any]) -> None:
        check(record, _EXCEPTION)
        self._exception = _end_in(record, 1, record["message"])

    def note_termination(self, record: dict[str, Any]) -> None:
        """The first counts: by the second, the process may be in its own handler."""
        check(record, _TERMINATION)
        threads = [_thread_in(thread) for thread in record.get("threads") or [{}]]
        if self.termination is None or record["timestamp"] < self.termination.timestamp:
            self.termination = Termination(record["signal"], record["time"], record["timestamp"], threads)

    def note_crash(self, record: dict[str, Any]) -> None:
        check(record, _CRASH)
        thread = _thread_in(record)
        if self._crash is None or record["timestamp"] > self._crash.timestamp:
            fields: dict[str, Any] = {name: record.get(name) for name in Crash._fields}
            self._crash = Crash(**{**fields, **thread._asdict()})

    def _note_standing(self, record: dict[str, Any]) -> None:
        if record.get("ppid") is not None:
            self.ppid, self.is_worker = record["ppid"], bool(record.get("worker"))
            self.rank_source = record.get("rank_source") or self.rank_source


def _end_in(record: dict[str, Any], status: int, message: str | None) -> End:
    return End(status, record.get("exception"), message, record["time"], record["timestamp"], stack_in(record))


def _thread_in(record: Any) -> Thread:
    check(record, _THREAD)
    for operand in record.get("operands") or ():
        check(operand, _OPERAND)
    return Thread(stack_in(record), record.get("operation"), record.get("operands") or [])


def place_in(stack: tuple[Frame, ...]) -> str | None:
    """The innermost line that is the program's own, or else the innermost of all."""
    frame = frame_in(stack)
    return frame and frame.place


def frame_in(stack: tuple[Frame, ...]) -> Frame | None:
    """The frame of `place_in`."""
    return next(filter(is_programs_own, reversed(stack)), stack[-1] if stack else None)


def is_programs_own(frame: Frame) -> bool:
    return not places.is_installed(frame.file) and re.search(_NOT_THE_PROGRAMS, frame.file) is None
