"""Importing the modules in which a project states preconditions of its own."""

from __future__ import annotations

import importlib
import sys

from safetensorops._findings.interruptions import is_interruption
from safetensorops._findings.project import Project
from safetensorops._findings.settings import SettingsError


def load(project: Project) -> None:
    """The project's folder is searched last, since launchers and console scripts leave it off the path."""
    missing = [name for name in project.plugins if name not in sys.modules]
    if project.file is None or not missing:
        return
    folder = str(project.file.parent)
    is_added = folder not in sys.path
    if is_added:
        sys.path.append(folder)
    try:
        for name in missing:
            _import(name, project)
    finally:
        if is_added and folder in sys.path:
            sys.path.remove(folder)


def _import(name: str, project: Project) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        if is_interruption(error):
            raise
        raise SettingsError(f"{project.file}: cannot import the plugin {name!r}: {error!r}") from error
