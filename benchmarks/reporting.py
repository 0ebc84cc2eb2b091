"""Print what findings cost: to repeat one, and to merge the reports of a large job."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.markdown import duration, table
from benchmarks.setups import installed
from benchmarks.timing import fastest_call, median_times
from safetensorops._findings.reports.reader import Report

REPEATS = 1_000_000
RANKS = 10_000
PLACES = 10


def unsafe():
    torch.nn.AdaptiveAvgPool1d(-1)


@contextmanager
def reporting_to(folder, **variables):
    with mock.patch.dict(os.environ, SAFETENSOROPS_REPORT=str(folder), **variables), installed(policy="log"):
        yield


def repeat_rows(scratch):
    setups = {"without a report": partial(reporting_to, ""), "with a report": partial(reporting_to, scratch / "timed")}
    times = median_times(
        setups, {"": lambda: min(timeit.repeat(unsafe, timer=time.thread_time, number=50, repeat=3)) / 50}, seconds=3
    )[""]
    with reporting_to(scratch / "repeated"):
        for _ in range(REPEATS):
            unsafe()
    (file,) = (scratch / "repeated").iterdir()
    report = Report()
    report.read(file)
    (entry,) = report.merged()
    return [
        *((f"An unsafe call that is logged again, {name}", duration(cost)) for name, cost in times.items()),
        (f"The file after {entry.finding.count:,} such calls", f"{file.stat().st_size} bytes"),
    ]


def merge_row(folder):
    """Every rank's file is a copy of one real file."""
    places = compile("torch.nn.AdaptiveAvgPool1d(-1)\n" * PLACES, "job.py", "exec")
    with reporting_to(folder):
        exec(places, {"torch": torch})
    (file,) = folder.iterdir()
    records = list(map(json.loads, file.read_text().splitlines()))
    file.unlink()
    for rank in range(RANKS):
        own = {"rank": rank, "process": str(rank), "host": f"node-{rank // 8}"}
        (folder / f"{rank}.jsonl").write_text("".join(f"{json.dumps(record | own)}\n" for record in records))
    merge = partial(subprocess.run, [sys.executable, "-m", "safetensorops", "report", folder], capture_output=True)
    if f"{RANKS:,} processes reported" not in merge(text=True).stdout:
        sys.exit("the merge missed some ranks")
    return f"`report` on {RANKS:,} ranks with {PLACES} findings each", duration(fastest_call(merge, times=3)())


def main():
    logging.getLogger("safetensorops").disabled = True
    with tempfile.TemporaryDirectory() as scratch:
        print(table(["Reporting", "measured"], [*repeat_rows(Path(scratch)), merge_row(Path(scratch, "job"))]))


if __name__ == "__main__":
    main()
