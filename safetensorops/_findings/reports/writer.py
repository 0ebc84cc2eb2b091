"""Writing this process's report file, so that it is complete however the process ends."""

from __future__ import annotations

import json
import logging
import os
import platform
import re
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from safetensorops._findings import Finding, Key, key_of, settings
from safetensorops._findings.reports import SUFFIX, VARIABLE, VERSION

logger = logging.getLogger("safetensorops")

_COUNT_WIDTH = 15
_ENDING = b"}\n"
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_SCHEDULER_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class Writer:
    """One line per finding, whose count is rewritten in place.

    So repeats do not grow the file, and nothing is left to flush at an exit that may never come.
    Callers serialise their calls.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._process = os.urandom(6).hex()  # host names and process ids repeat, in containers above all
        self._file: int | None = None
        self._has_failed = False
        self._size = 0
        self._counts: dict[Key, tuple[int, int]] = {}  # each with its offset in the file

    def open(self) -> None:
        if self._file is None and not self._has_failed:
            try:
                self._create()
            except OSError as error:
                self._give_up(error)

    def add(self, finding: Finding) -> None:
        self.open()
        if self._file is not None:
            try:
                self._count(self._file, finding)
            except OSError as error:
                self._give_up(error)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                os.close(file)

    def _create(self) -> None:
        host, rank = re.sub(r"[^\w.-]", "_", platform.node(), flags=re.ASCII), _rank()
        name = f"{host}{'' if rank is None else f'-rank{rank}'}-pid{os.getpid()}-{self._process}{SUFFIX}"
        os.makedirs(self.folder, exist_ok=True)
        self._file = os.open(os.path.join(self.folder, name), _CREATE, 0o666)
        start = self._record(
            "start",
            safetensorops=sys.modules["safetensorops"].__version__,
            torch=str(getattr(sys.modules.get("torch"), "__version__", "")),
            settings=os.environ.get(settings.VARIABLE, ""),
        )
        self._append(self._file, start + b"\n")

    def _count(self, file: int, finding: Finding) -> None:
        key = key_of(finding)
        if key in self._counts:
            count, offset = self._counts[key]
            _write_at(file, offset, _padded(count + 1))
            self._counts[key] = count + 1, offset
            return
        fields = asdict(finding)
        del fields["count"]
        opening = self._record("finding", **fields).removesuffix(b"}") + b', "count": '
        offset = self._size + len(opening)
        self._append(file, opening + _padded(1) + _ENDING)
        self._counts[key] = 1, offset
        os.fsync(file)  # the call that comes next may take the whole machine down

    def _record(self, kind: str, **fields: Any) -> bytes:
        origin = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "host": platform.node(),
            "rank": _rank(),
            "pid": os.getpid(),
            "process": self._process,
        }
        return json.dumps({"version": VERSION, "kind": kind, **origin, **fields}).encode("ascii")

    def _append(self, file: int, line: bytes) -> None:
        _write_at(file, self._size, line)
        self._size += len(line)

    def _give_up(self, error: OSError) -> None:
        self._has_failed = True
        self.close()
        # Not through `warnings`, which a filter can turn into an exception.
        logger.warning("%s: cannot write to %s (%s); the job goes on without its report", VARIABLE, self.folder, error)


def _padded(count: int) -> bytes:
    return b"%-*d" % (_COUNT_WIDTH, count)


def _write_at(file: int, offset: int, data: bytes) -> None:
    os.lseek(file, offset, os.SEEK_SET)
    while data:
        data = data[os.write(file, data) :]


def _rank() -> int | None:
    """A scheduler's number comes last: it counts launchers where each of its tasks starts several ranks."""
    for claim in (os.environ.get("RANK"), _rank_in_process_group(), *map(os.environ.get, _SCHEDULER_RANKS)):
        if claim is not None and claim.strip().isdecimal():
            return int(claim)
    return None


def _rank_in_process_group() -> str | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return str(distributed.get_rank())
