"""Gathering the findings of one run, from all its processes, as it goes on and for a summary."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensorops._findings import Key, key_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._findings.reports import SUFFIX, VARIABLE
from safetensorops._findings.reports.reader import Merged, Report, files_under


class Collection:
    """The folder that the user chose, less what it held before; or else a temporary one."""

    def __init__(self, chosen: str | None = None) -> None:
        chosen = chosen or os.environ.get(VARIABLE, "").strip()
        self._is_temporary = not chosen
        self.folder = Path(os.path.expanduser(chosen) or tempfile.mkdtemp(prefix="safetensorops-")).absolute()
        self._earlier = set(files_under(self.folder))

    def read(self) -> Report:
        report = Report()
        report.read(self.folder, ignore=self._earlier)
        return report

    def close(self) -> None:
        if self._is_temporary:
            shutil.rmtree(self.folder, ignore_errors=True)


class Follower:
    """The findings that other processes write into a folder from now on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._finished = set(self._names())
        self._changes: dict[str, tuple[int, int]] = {}
        self._counts: dict[tuple[str, Key], int] = {}

    def news(self) -> Iterator[Merged]:
        """The findings that have been made, or made again, since the last call."""
        for name in sorted(self._names() - self._finished):
            with tolerating(OSError):
                status = os.stat(self._folder / name)
                if self._changes.get(name) != (change := (status.st_mtime_ns, status.st_size)):
                    self._changes[name] = change
                    yield from self._news_in(name)

    def _news_in(self, name: str) -> list[Merged]:
        report = Report()
        report.read(self._folder / name)
        if any(process.end for process in report.processes.values()):
            self._finished.add(name)
        news = [
            each for each in report.merged() if each.finding.count > self._counts.get((name, key_of(each.finding)), 0)
        ]
        self._counts.update(((name, key_of(each.finding)), each.finding.count) for each in news)
        return news

    def _names(self) -> set[str]:
        own = f"-pid{os.getpid()}-"
        with tolerating(OSError):
            return {name for name in os.listdir(self._folder) if name.endswith(SUFFIX) and own not in name}
        return set()
