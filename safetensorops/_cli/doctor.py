"""Test that the guards work here. Exits with 1 if they do not."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from safetensorops import __version__, _startup
from safetensorops._cli import processes
from safetensorops._findings import project, reports, settings
from safetensorops._findings.project import Project
from safetensorops._findings.settings import CAP_VARIABLE, VARIABLE, Options, SettingsError
from safetensorops._findings.wording import aligned, counted
from safetensorops._runtime import activation

_DEVICE_MODULES = ("cuda", "xpu", "mtia", "backends.mps")


class Row(NamedTuple):
    subject: str
    state: str
    is_failure: bool = False


def declare(parser: argparse.ArgumentParser) -> None:
    """The command takes no arguments."""


def execute(arguments: argparse.Namespace) -> int:
    environment = dict(os.environ)
    try:
        return _examine()
    finally:
        os.environ.pop(project.VARIABLE, None)
        os.environ.update(environment)


def _examine() -> int:
    # The trials must neither obey these nor end up in the job's report.
    variable, folder = os.environ.pop(VARIABLE, ""), os.environ.pop(reports.VARIABLE, "").strip()
    cap_row = _cap()
    os.environ.pop(CAP_VARIABLE, None)
    try:
        import torch  # noqa: F401

        from safetensorops._runtime import engine  # noqa: F401
    except Exception as error:
        print(f"The guards do not work: {error!r}")
        return 1
    project_row, found = _read_project()
    os.environ[project.VARIABLE] = os.devnull
    variable_row, options = _read_variable(variable)
    settings_rows = [variable_row, _report_folder(folder), cap_row, project_row, _repairs(found, options)]
    sections = {
        "System": [*_system(), _backend(), _crash_records(), _startup_hook(variable), *settings_rows],
        "Rules": [*_rules(found, options), *_unregistered([*found.rule_names, *dict(options.rules)])],
        "Faults": list(_faults()),
    }
    for title, rows in sections.items():
        lines = aligned([(row.subject, f"FAILED: {row.state}" if row.is_failure else row.state) for row in rows])
        print(title, *(f"  {line}" for line in lines), "", sep="\n")
    failures = [row.subject for rows in sections.values() for row in rows if row.is_failure]
    print(f"The guards do not work as they should: {'; '.join(failures)}." if failures else "The guards work.")
    return int(bool(failures))


def _system() -> Iterator[Row]:
    import torch

    yield Row("safetensorops", __version__)
    yield Row("torch", str(torch.__version__))
    yield Row("wrapt", metadata.version("wrapt"))
    yield Row("Python", f"{platform.python_version()} on {platform.platform()} ({sys.executable})")
    yield Row("devices", ", ".join(["cpu", *_accelerators()]))


def _accelerators() -> Iterator[str]:
    import torch

    from safetensorops._hooks.handlers import find_target

    for name in _DEVICE_MODULES:
        is_available = find_target(f"torch.{name}.is_available")
        if is_available is not None and is_available.owner.is_available():
            module = getattr(torch, name, None)
            yield f"{name} x {module.device_count()}" if module else name.rpartition(".")[2]


def _backend() -> Row:
    from safetensorops import _hooks

    backend = _hooks.backend()
    if backend.shortfall is None:
        return Row("hook backend", "native")
    if backend.is_native:
        return Row("hook backend", f"native, but {backend.shortfall}")
    return Row("hook backend", f"wrapt: the native core is not in use, as {backend.shortfall}")


def _crash_records() -> Row:
    from safetensorops._hooks import crashes

    reason = crashes.why_unavailable()
    return Row("crash records", f"not available: {reason}" if reason else "available")


def _startup_hook(variable: str) -> Row:
    if processes.has_startup_hook():
        return Row("start-up hook", "installed")
    return Row("start-up hook", f"{VARIABLE} alone starts nothing: {processes.NO_HOOK}", bool(variable.strip()))


def _read_variable(text: str) -> tuple[Row, Options]:
    try:
        return Row(VARIABLE, text.strip() or "not set"), _startup.read(text)
    except ValueError as error:
        return Row(VARIABLE, str(error), is_failure=True), Options()


def _read_project() -> tuple[Row, Project]:
    try:
        found = activation.load_project()
    except SettingsError as error:
        return Row("settings file", str(error), is_failure=True), Project()
    names = [name if name in sys.modules else f"{name} is passed over" for name in found.plugins]
    plugins = f" (plugins: {', '.join(names)})" if names else ""
    return Row("settings file", f"{found.file or 'none'}{plugins}"), found


def _repairs(found: Project, variable: Options) -> Row:
    if settings.overrule(found.options, variable).repair is not False:
        return Row("repairs", "on")
    return Row("repairs", f"off in {'the settings file' if variable.repair is None else VARIABLE}")


def _cap() -> Row:
    try:
        return Row(CAP_VARIABLE, counted(settings.max_held_bytes(), "byte", "bytes"))
    except SettingsError as error:
        return Row(CAP_VARIABLE, str(error).removeprefix(f"{CAP_VARIABLE}: "), is_failure=True)


def _report_folder(folder: str) -> Row:
    if not folder:
        return Row(reports.VARIABLE, "not set")
    nearest = os.path.abspath(os.path.expanduser(folder))
    while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):  # a job creates the rest
        nearest = os.path.dirname(nearest)
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        return Row(reports.VARIABLE, f"cannot write to {folder} ({error.strerror})", is_failure=True)
    return Row(reports.VARIABLE, f"{folder} (writable)")


def _rules(found: Project, variable: Options) -> Iterator[Row]:
    from safetensorops import _hooks
    from safetensorops._cli import selftest
    from safetensorops._runtime import engine

    policies = settings.resolve(found.options, Options(), variable, engine.TIERS)
    for name, rule in engine.RULES.items():
        reason = engine.why_inactive(name)
        if reason is not None:
            needs_core = not _hooks.backend().is_native and not any(guard.runs_on_fallback for guard in rule.guards)
            yield Row(name, f"inactive: {'it needs the native core' if needs_core else reason}")
            continue
        trial = selftest.try_hooks(name)
        if trial.silent:
            yield Row(name, f"no hook fires on {', '.join(trial.silent)}", is_failure=True)
            continue
        if name in policies:
            state = f"active ({policies[name]})"
        else:
            is_off_in_file = name not in settings.resolve(found.options, Options(), Options(), engine.TIERS)
            where = "the settings file" if is_off_in_file else VARIABLE
            state = "ready (strict tier)" if rule.strict else f"ready (off in {where})"
        if not _hooks.backend().is_native and not all(guard.runs_on_fallback for guard in rule.guards):
            state += " in part"
        untried = f", {trial.untried} cannot be tried here" if trial.untried else ""
        if not rule.guards or ("/" in name and not trial.fired):
            yield Row(name, f"{state}: {'its operators are not loaded' if rule.guards else 'it widens other rules'}")
            continue
        yield Row(name, f"{state}: {counted(trial.fired, 'hook', 'hooks')} fired{untried}")


def _unregistered(names: list[str]) -> Iterator[Row]:
    """No failure, since the program may register them itself; but this is where a slip in such a name shows."""
    from safetensorops._runtime.engine import TIERS

    for name in sorted(set(names) - TIERS.keys()):
        yield Row(name, "named in the settings, but no plugin registers it")


def _faults() -> Iterator[Row]:
    from safetensorops._cli import selftest

    try:
        yield from (Row(claim, "yes" if held else "no", not held) for claim, held in selftest.try_faults())
    except Exception as error:
        yield Row("the trials run", repr(error), is_failure=True)
