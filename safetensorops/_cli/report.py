"""Merge the report files of a job. Exits with 1 if there are findings, or if a process crashed."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from safetensorops import __version__
from safetensorops._cli.errors import UsageError
from safetensorops._findings.reports import VARIABLE, baseline, ranks, review, table
from safetensorops._findings.reports.reader import Report
from safetensorops._findings.wording import counted, printable

_MOST_RANKS = 1 << 24
_FORMATS = ("text", "json", "github", "sarif")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="DIR", help=f"the folder that {VARIABLE} named, or files"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--output-format",
        type=str.lower,
        choices=_FORMATS,
        help="a table (the default), JSON, annotations for GitHub Actions, or SARIF 2.1.0",
    )
    formats.add_argument(
        "--json", dest="output_format", action="store_const", const="json", help="short for --output-format json"
    )
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="pass the findings of this earlier --json output")
    parser.add_argument(
        "--expect-ranks", type=_rank_count, metavar="N", help="fail unless N ranks each started and ended cleanly"
    )


def execute(arguments: argparse.Namespace) -> int:
    known = None if arguments.baseline is None else baseline.read(arguments.baseline)
    report = _read(arguments.paths)
    new = None if known is None else baseline.new_among(report.merged(), known)
    expected = arguments.expect_ranks
    shortfalls = None if expected is None else ranks.shortfalls(report.processes.values(), expected)
    if arguments.output_format == "json":
        print(table.as_json(report, new=new, shortfalls=shortfalls))
    elif arguments.output_format == "sarif":
        print(review.as_sarif(report, __version__, new=new, shortfalls=shortfalls or ()))
    elif arguments.output_format == "github":
        sys.stdout.writelines(review.as_github_commands(report, new=new, shortfalls=shortfalls or ()))
    else:
        print(table.as_text(report, new=new))
        if shortfalls is not None:
            print(_verdict(expected, shortfalls))
    if report.is_over_limit:
        return 2
    if report.crashed() or shortfalls or (report.merged() if new is None else new):
        return 1
    nothing_was_readable = bool(report.skipped) and not report.processes
    return 2 if nothing_was_readable or not report.is_complete else 0


def _rank_count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) <= _MOST_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks")
    return int(text)


def _read(paths: list[Path]) -> Report:
    report = Report()
    for path in paths:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist; a guarded job creates the folder that {VARIABLE} names")
        report.read(path)
    for skipped in report.skipped:
        print(f"skipped {printable(skipped)}", file=sys.stderr)
    if not report.processes and not report.skipped:
        print(f"no report was found: did the job run with the guards on and {VARIABLE} set?", file=sys.stderr)
    return report


def _verdict(expected: int, shortfalls: list[str]) -> str:
    ranks = counted(expected, "rank", "ranks")
    if not shortfalls:
        return f"{ranks} started and ended cleanly."
    return "\n    ".join([f"\nExpected {ranks} to start and end cleanly, but:", *map(printable, shortfalls)])
