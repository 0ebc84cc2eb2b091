"""The command line. A command imports torch only if it needs it."""

from __future__ import annotations

import argparse
import io
import os
import sys

from safetensorops import __version__
from safetensorops._cli import doctor, report, rules, run
from safetensorops._cli.errors import UsageError
from safetensorops._findings.reports.baseline import BaselineError
from safetensorops._findings.settings import SettingsError
from safetensorops._findings.wording import printable

_COMMANDS = {"run": run, "doctor": doctor, "rules": rules, "report": report}


def main() -> int:
    parser = argparse.ArgumentParser(prog="safetensorops", description="Runtime guards for PyTorch.")
    parser.add_argument("--version", action="version", version=f"safetensorops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.declare(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not fit the terminal's encoding
    try:
        status: int = _COMMANDS[arguments.command].execute(arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
    except (UsageError, SettingsError, BaselineError) as error:
        parser.exit(2, f"safetensorops {arguments.command}: error: {printable(str(error))}\n")
    except BrokenPipeError:  # as under `| head`; Python would flush once more at exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
