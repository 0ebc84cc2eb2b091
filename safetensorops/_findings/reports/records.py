"""The fields of a record, as they are written and as they are checked when read."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

from safetensorops._findings import Finding, Frame
from safetensorops._findings.interruptions import tolerating

Fields = Mapping[str, tuple[type, ...]]
"""The types that each field may have. One that may be null may also be absent, as in the files of earlier releases."""

NULL = type(None)
FINDING: Fields = {
    **dict.fromkeys(("rule", "operation", "message", "remedy", "file"), (str,)),
    "line": (int,),
    "cause": (str, NULL),
    "repaired": (bool,),
    "count": (int,),
    "caller": (str, NULL),
    "stack": (list, NULL),
    "fingerprint": (str, NULL),
}
_FRAME: Fields = {"file": (str,), "line": (int,), "function": (str,)}


def _number(text: str) -> float:
    """A round trip through a data frame turns rank 3 into 3.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


decode = json.JSONDecoder(parse_float=_number).decode


def check(record: Any, fields: Fields) -> None:
    if not isinstance(record, dict):
        raise ValueError(f"has {record!r:.40} in place of an object")
    for name, types in fields.items():
        if type(record.get(name)) not in types:
            raise ValueError(f"has no valid {name!r} ({record.get(name)!r:.40})")


def fields_of(finding: Finding) -> dict[str, Any]:
    return {**vars(finding), "stack": frames_of(finding.stack)}


def frames_of(stack: tuple[Frame, ...]) -> list[dict[str, Any]]:
    return [frame._asdict() for frame in stack]


def finding_in(record: dict[str, Any]) -> Finding:
    """The record has been checked against FINDING."""
    plain = {name: record.get(name) for name in FINDING if name not in ("stack", "fingerprint")}
    return Finding(**plain, stack=stack_in(record))  # type: ignore[arg-type]


def stack_in(record: dict[str, Any]) -> tuple[Frame, ...]:
    frames = record.get("stack") or ()
    for frame in frames:
        check(frame, _FRAME)
    return tuple(Frame(frame["file"], frame["line"], frame["function"]) for frame in frames)


def fingerprint(finding: Finding) -> str | None:
    """A checksum of the source at the place and at the caller, by which a baseline knows lines that have moved."""
    frames = [*finding.stack[-1:], *[frame for frame in finding.stack if frame.place == finding.caller][:1]]
    source = b"\n".join(filter(None, map(_source_at, frames)))
    return f"{zlib.crc32(source):08x}" if source else None


def _source_at(frame: Frame) -> bytes:
    """The line, less what a formatter or a comment would change. linecache would swallow a signal's TimeoutError."""
    with tolerating(OSError, ValueError), open(frame.file, "rb") as file:
        line = next(islice(file, frame.line - 1, None), b"")
        return re.sub(rb"#.*|[\s'\"]", b"", line)
    return b""
