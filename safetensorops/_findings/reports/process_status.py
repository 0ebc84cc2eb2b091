"""What became of each process of a job, as its start, end and crash records tell it."""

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
_CRASH: Fields = {
    **_ENDING,
    "signal": (str,),
    **dict.fromkeys(("operation", "library", "hint"), (str, NULL)),
    "operands": (list, NULL),
    "native_thread": (bool, NULL),
}
_OPERAND: Fields = {"argument": (str,), "dtype": (str, NULL), "sizes": (list,), "strides": (list, NULL)}

_STANDARD_LIBRARY = r"^<frozen |[/\\]lib(64)?[/\\]python\d\.\d+t?[/\\]"


class End(NamedTuple):
    status: int
    exception: str | None
    stack: tuple[Frame, ...]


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
    ended_at: float = 0
    _crash: Crash | None = None

    @property
    def death(self) -> Crash | None:
        """A process may outlive a fatal signal, if it has a handler of its own, or crash after its end record."""
        return self._crash if self._crash and self._crash.timestamp >= self.ended_at else None

    @property
    def has_ended_cleanly(self) -> bool:
        return self.end is not None and self.end.status == 0 and self.death is None and self.is_complete

    def note_start(self, record: dict[str, Any]) -> None:
        check(record, _START)
        if self.end is None:
            self._note_standing(record)
        self.records_its_end |= record.get("complete") is not None
        self.is_complete &= record.get("complete") is not False

    def note_end(self, record: dict[str, Any]) -> None:
        """There can be two, the second with an exit status that Python could not see. The first bad one counts."""
        check(record, _END)
        end = End(record["status"], record.get("exception"), stack_in(record))
        if self.end is None or self.end.status == 0:
            self.end = end
        self.ended_at = max(self.ended_at, record["timestamp"])
        self._note_standing(record)

    def note_crash(self, record: dict[str, Any]) -> None:
        check(record, _CRASH)
        for operand in record.get("operands") or ():
            check(operand, _OPERAND)
        if self._crash is None or record["timestamp"] > self._crash.timestamp:
            fields: dict[str, Any] = {name: record.get(name) for name in Crash._fields}
            fields.update(stack=stack_in(record), operands=fields["operands"] or [])
            self._crash = Crash(**fields)

    def _note_standing(self, record: dict[str, Any]) -> None:
        if record.get("ppid") is not None:
            self.ppid, self.is_worker = record["ppid"], bool(record.get("worker"))
            self.rank_source = record.get("rank_source") or self.rank_source


def place_in(stack: tuple[Frame, ...]) -> str | None:
    """The innermost line that is the program's own, or else the innermost of all."""
    own = [frame for frame in stack if not places.is_installed(frame.file) and not _is_standard(frame.file)]
    return (own or stack)[-1].place if stack else None


def _is_standard(file: str) -> bool:
    return re.search(_STANDARD_LIBRARY, file) is not None
