"""Run a program, and all that it starts, under the strict guards."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from contextlib import closing, suppress
from pathlib import Path

from safetensorops import _startup
from safetensorops._cli import processes
from safetensorops._cli.errors import UsageError
from safetensorops._findings import reports, settings
from safetensorops._findings.reports import table
from safetensorops._findings.reports.collection import Collection
from safetensorops._findings.reports.reader import Report
from safetensorops._findings.settings import VARIABLE, Options

# Stands in for the start-up hook, and then runs the program much as Python would.
_WITHOUT_HOOK = """\
import os, runpy, sys
from safetensorops._startup.finder import wait_for_torch
wait_for_torch()
del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--settings SPEC] [--report DIR] (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--settings", default="", metavar="SPEC", help=f"as in {VARIABLE}: log,repair=off,RULE=off")
    parser.add_argument("--report", metavar="DIR", help="keep the report files in this folder")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a Python file, or a command such as torchrun; all that follows is passed on to it",
    )


def execute(arguments: argparse.Namespace) -> int:
    variable, command = _settings_for(arguments.settings), _command_for(arguments.program, arguments.is_module)
    with closing(Collection(arguments.report)) as collection:
        switches = {VARIABLE: variable, reports.VARIABLE: str(collection.folder), "PYTHONFAULTHANDLER": "1"}
        status = processes.supervise(command, {**os.environ, **switches})
        if status < 0:
            _say(f"the program was killed by {processes.signal_name(-status)}")
        _summarise(collection.read())
    return processes.end_like(status)


def _settings_for(given: str) -> str:
    settings.max_held_bytes()
    options = Options(strict=True)
    # The variable is taken out so that it does not start the guards in this process, which only waits.
    for source, text in ((VARIABLE, os.environ.pop(VARIABLE, "")), ("--settings", given)):
        try:
            layer = _startup.read(text)
        except ValueError as error:
            raise UsageError(f"{source}: {error}") from None
        options = settings.overrule(options, layer)
    return _startup.spell(options)


def _command_for(program: list[str], is_module: bool) -> list[str]:
    if program[:1] == ["--"]:
        program = program[1:]
    if not program:
        raise UsageError("name a script, a command or -m MODULE to run")
    if is_module:
        return _python(["-m", *program])
    if os.path.exists(program[0]) and _is_python(Path(program[0])):
        return _python(program)
    found = shutil.which(program[0]) or shutil.which(program[0], path=os.path.dirname(sys.executable))
    if found is None:
        raise UsageError(f"{program[0]} is neither a Python file nor a command that can be run")
    if not processes.has_startup_hook():
        raise UsageError(f"cannot guard a command: {processes.NO_HOOK}")
    return [found, *program[1:]]


def _is_python(path: Path) -> bool:
    """An executable file is left to its own interpreter, unless its name says that it is Python."""
    return path.is_dir() or path.suffix in (".py", ".pyw", ".pyz") or not os.access(path, os.X_OK)


def _python(program: list[str]) -> list[str]:
    interpreter = [sys.executable, *_interpreter_options()]
    if processes.has_startup_hook():
        return [*interpreter, *program]
    _say(f"only this process and its forks are guarded: {processes.NO_HOOK}")
    return [*interpreter, "-c", _WITHOUT_HOOK, *program]


def _interpreter_options() -> list[str]:
    """The `-u` of `python -u -m safetensorops run`."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    return options[:-1] if options[-1:] == ["-m"] else []


def _summarise(report: Report) -> None:
    text = table.as_text(report)
    if not report.processes and report.is_complete:
        _say("nothing was reported: torch was never imported, the guards were off, or the folder is not writable")
    else:
        heading = "findings\n" if report.merged() else "summary\n" if "\n" in text else ""
        _say(heading + text)


def _say(text: str) -> None:
    """Through a stream of its own: text that is stuck in sys.stderr would turn the exit status into 120."""
    if sys.stderr is not None:
        descriptor, encoding = sys.stderr.fileno(), sys.stderr.encoding
        with suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
            stream.write(f"safetensorops: {text}\n".encode(encoding, "backslashreplace"))
