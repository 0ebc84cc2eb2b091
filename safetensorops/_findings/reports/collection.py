"""Gathering the findings of one run, from all its processes, for a summary."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from safetensorops._findings.reports import VARIABLE
from safetensorops._findings.reports.reader import Report, files_under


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
