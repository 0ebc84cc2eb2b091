"""Merge the report files of a job. Exits with 1 if there are findings."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from safetensorops._cli.errors import UsageError
from safetensorops._findings.reports import VARIABLE, table
from safetensorops._findings.reports.reader import Report


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="DIR", help=f"the folder that {VARIABLE} named, or files"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(arguments: argparse.Namespace) -> int:
    report = Report()
    for path in arguments.paths:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist; a guarded job creates the folder that {VARIABLE} names")
        report.read(path)
    for skipped in report.skipped:
        print(f"skipped {table.printable(skipped)}", file=sys.stderr)
    if not report.processes and not report.skipped:
        print(f"no report was found: did the job run with the guards on and {VARIABLE} set?", file=sys.stderr)
    print(table.as_json(report) if arguments.json else table.as_text(report))
    if report.merged():
        return 1
    nothing_was_readable = bool(report.skipped) and not report.processes
    return 2 if report.is_incomplete or nothing_was_readable else 0
