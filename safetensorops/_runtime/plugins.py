"""Importing the modules in which a project states preconditions of its own."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from functools import cache
from itertools import accumulate

from safetensorops._findings.interruptions import is_interruption, tolerating
from safetensorops._findings.project import VARIABLE, Project, main_script, owners_of
from safetensorops._findings.reporting import logger
from safetensorops._findings.reports import identity
from safetensorops._findings.settings import SettingsError
from safetensorops._findings.wording import printable


def load(project: Project) -> None:
    """Import the plugins that can be trusted.

    The project's folder is searched last, since launchers and console scripts leave it off the path.
    """
    missing = [name for name in project.plugins if name not in sys.modules]
    if project.file is None or not missing:
        return
    folder = str(project.file.parent)
    is_added = folder not in sys.path and not sys.flags.isolated
    if is_added:
        sys.path.append(folder)
    try:
        for name in missing:
            if (reason := _try_to_import(name, project)) and not identity.is_worker():
                _log_once(f"{project.file}: the plugin {name!r} is passed over, as {reason}")
    finally:
        if is_added and folder in sys.path:
            sys.path.remove(folder)


def _try_to_import(name: str, project: Project) -> str | None:
    """Returns the reason if the plugin is passed over."""
    is_vouched_for = bool(project.reading.named)
    if not is_vouched_for and (reason := _why_distrusted("that file", project.reading.owners)):
        return reason
    try:
        # Looking for a submodule runs its package, so each package is judged first.
        for module in accumulate(name.split("."), "{}.{}".format):
            if module not in sys.modules and (reason := _why_not_imported(module, is_vouched_for)):
                return reason
            importlib.import_module(module)
    except Exception as error:
        if is_interruption(error):
            raise
        raise SettingsError(f"{project.file}: cannot import the plugin {name!r}: {error!r}") from error
    return None


def _why_not_imported(module: str, is_vouched_for: bool) -> str | None:
    spec = importlib.util.find_spec(module)
    if spec is None:
        return "it is not installed, and `python -I` imports nothing from that folder" if sys.flags.isolated else None
    paths = [spec.origin] if spec.origin and spec.has_location else []
    for path in () if is_vouched_for else [*paths, *(spec.submodule_search_locations or ())]:
        while not os.path.lexists(path) and path != os.path.dirname(path):  # it lies in an archive
            path = os.path.dirname(path)
        if reason := _why_distrusted(path, owners_of(path)):
            return reason
    return None


def _why_distrusted(subject: str, owners: Iterable[int]) -> str | None:
    if not hasattr(os, "geteuid"):
        return None
    trusted = {0, os.geteuid()}
    if script := main_script():
        with tolerating(OSError):
            trusted.add(os.stat(script).st_uid)
    stranger = next((owner for owner in owners if owner not in trusted), None)
    if stranger is None:
        return None
    return f"{subject} belongs to user {stranger}; to trust it, name the settings file in {VARIABLE}"


@cache
def _log_once(message: str) -> None:
    logger.warning("%s", printable(message))
