"""Writing this process's report file, so that it is complete however the process ends, or says that it is not."""

from __future__ import annotations

import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from safetensorops._findings import Finding, Key, Verdict, key_of, settings
from safetensorops._findings.interruptions import is_interruption, tolerating
from safetensorops._findings.reports import INCOMPLETE_SUFFIX, SUFFIX, VERSION, identity
from safetensorops._findings.reports.ending import Ending, Uncaught
from safetensorops._findings.reports.file import OwnFile
from safetensorops._findings.reports.records import fields_of, fingerprint, frames_of

_SLOT_WIDTH = 15


class Writer:
    """One line per finding, whose count is rewritten in place.

    So repeats do not grow the file, and nothing is left to flush at an exit that may never come.
    Callers serialise their calls.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._process = os.urandom(6).hex()  # host names and process ids repeat, in containers above all
        self._parent = os.getppid()
        self._rank = self._first_rank = identity.rank()
        self._file: OwnFile | None = None
        self._complete_at: int | None = None  # the offset of the start record's `complete`
        self._counts: dict[Key, tuple[int, int]] = {}  # each with its offset in the file
        self._has_failed = self._has_raised = self._has_ended = False
        self._failure: str | None = None
        host = re.sub(r"[^\w.-]", "_", platform.node(), flags=re.ASCII)
        rank = "" if self._first_rank.number is None else f"-rank{self._first_rank.number}"
        self.path = os.path.join(folder, f"{host}{rank}-pid{os.getpid()}-{self._process}{SUFFIX}")

    def open(self) -> None:
        self._attempt(lambda _: None)

    def make_folder(self) -> None:
        """The crash handler can create a file, but no more."""
        with tolerating(OSError):
            os.makedirs(self.folder, exist_ok=True)

    def add(self, finding: Finding, verdict: Verdict) -> None:
        self._attempt(partial(self._count, finding, verdict))

    def add_exception(self, uncaught: Uncaught) -> None:
        if not self._has_raised:
            self._has_raised = True
            self._append("exception", **{**uncaught._asdict(), "stack": frames_of(uncaught.stack)})

    def end(self, ending: Ending) -> None:
        """A worker that has had nothing to say leaves no file, unless it has become a rank."""
        if not self._has_ended and (self._file is not None or self.has_own_rank()):
            self._has_ended = True
            fields: dict[str, Any] = {"status": ending.status, "exception": None, "stack": []}
            if ending.uncaught is not None:
                self.add_exception(ending.uncaught)
                fields.update(exception=ending.uncaught.exception, stack=frames_of(ending.uncaught.stack))
            self._append("end", **self._standing(), timestamp=time.time(), **fields)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def take_failure(self) -> str | None:
        """Why writing has stopped. It is given out once."""
        failure, self._failure = self._failure, None
        return failure

    def rank(self) -> identity.Rank:
        """One that a process group has given is kept when the group is destroyed."""
        now = identity.rank()
        if now.number not in (None, self._rank.number) and (self._rank.number is None or not now.is_of_scheduler):
            self._rank = now
        return self._rank

    def has_own_rank(self) -> bool:
        """Whether it has been given another than it inherited."""
        return self.rank() != self._first_rank

    def fixed_fields(self) -> dict[str, Any]:
        """Those that are the same in every record of this process."""
        return {"version": VERSION, "host": platform.node(), "pid": os.getpid(), "process": self._process}

    def _append(self, kind: str, **fields: Any) -> None:
        self._attempt(lambda file: file.append(self._record(kind, **fields) + b"\n"))

    def _attempt(self, write: Callable[[OwnFile], object]) -> None:
        if self._has_failed:
            return
        try:
            write(self._file or self._create())
        except OSError as error:
            if is_interruption(error):
                raise
            self._has_failed, self._failure = True, str(error)
            self._mark_incomplete()
            self.close()

    def _create(self) -> OwnFile:
        os.makedirs(self.folder, exist_ok=True)
        file = OwnFile(self.path)
        start = self._record(
            "start",
            safetensorops=sys.modules["safetensorops"].__version__,
            torch=str(getattr(sys.modules.get("torch"), "__version__", "")),
            settings=os.environ.get(settings.VARIABLE, ""),
            **self._standing(),
        )
        self._complete_at = _append_with_slot(file, start, "complete", True)
        self._file = file
        return file

    def _count(self, finding: Finding, verdict: Verdict, file: OwnFile) -> None:
        key = key_of(finding)
        if key in self._counts:
            count, offset = self._counts[key]
            self._counts[key] = count + 1, offset
            file.overwrite(offset, _padded(count + 1))
            return
        fields = {**fields_of(finding), "fingerprint": fingerprint(finding), **verdict._asdict()}
        del fields["count"]
        self._counts[key] = 1, _append_with_slot(file, self._record("finding", **fields), "count", 1)
        file.sync()  # the call that comes next may take the whole machine down

    def _mark_incomplete(self) -> None:
        """Neither way needs room on the disk, and the second needs no descriptor."""
        if self._file is not None and self._complete_at is not None:
            with tolerating(OSError):
                self._file.overwrite(self._complete_at, _padded(False))
                return
        with tolerating(OSError):
            if not os.path.exists(self.path) and sys.platform == "linux":
                os.mknod(self.path, 0o666)
            os.rename(self.path, self.path.removesuffix(SUFFIX) + INCOMPLETE_SUFFIX)

    def _standing(self) -> dict[str, Any]:
        is_worker = identity.is_worker() and not self.has_own_rank()
        return {"ppid": self._parent, "rank_source": self.rank().source, "worker": is_worker}

    def _record(self, kind: str, **fields: Any) -> bytes:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        opening = {"version": VERSION, "kind": kind, "time": now, "rank": self.rank().number}
        return json.dumps({**opening, **self.fixed_fields(), **fields}).encode("ascii")


def _append_with_slot(file: OwnFile, record: bytes, name: str, value: int) -> int:
    """Write a record with one more field, which can be overwritten later at the offset that is returned."""
    opening = record.removesuffix(b"}") + f', "{name}": '.encode()
    return file.append(opening + _padded(value) + b"}\n") + len(opening)


def _padded(value: int) -> bytes:
    return json.dumps(value).ljust(_SLOT_WIDTH).encode()
