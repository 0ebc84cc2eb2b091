"""All that needs an accelerator, as tables for the docs: `./dev hardware`.

It runs every test with `on_hardware` in its name, several at a time, and then the benchmarks of copies on the device.
It needs only torch, wrapt and pytest, and no network. What has not run when the time is up is counted as such.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.markdown import table
from tests import standin
from tests.isolation import ROOT
from tests.simdev import rigs

FILES = [
    f"tests/test_{name}.py"
    for name in ("device_cuda", "device_programs", "device_asserts_hardware", "transfers_hardware")
]
OUTCOMES = ("passed", "failed", "skipped", "not run")
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
ENVIRONMENT = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
MOST_WORKERS = 12
BENCHMARKS_SHARE = 0.2  # of the time


def collect(selection, speed):
    command = [*PYTEST, "--collect-only", "-k", selection, *speed, *FILES]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode not in (0, 5):  # the latter if none was selected
        sys.exit(f"The tests could not be collected:\n{done.stdout}{done.stderr}")
    return [line for line in done.stdout.splitlines() if "::" in line]


def run_tests(tests, speed, workers, deadline):
    """`{name: outcome}` for the tests that have ended by the deadline. Failures are printed."""
    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, f"{number}.xml") for number in range(min(workers, len(tests)))]
        running = [
            subprocess.Popen(
                [*PYTEST, f"--junitxml={report}", *speed, *tests[number::workers]],
                cwd=ROOT,
                env=ENVIRONMENT,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            for number, report in enumerate(reports)
        ]
        try:
            wait_until(running, deadline)
        finally:
            stop(running)
        ended = [test for report in reports if report.exists() for test in ElementTree.parse(report).iter("testcase")]
    for test in ended:
        for problem in (*test.iter("failure"), *test.iter("error")):
            print(f"FAILED {test.get('name')}: {problem.get('message', '')[-600:]}\n", file=sys.stderr)
    return {test.get("name"): outcome_of(test) for test in ended}


def wait_until(processes, deadline):
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def stop(processes):
    """Interrupted, pytest still writes its report. Then whatever it has started is ended."""
    for process in processes:
        process.send_signal(signal.SIGINT)
    wait_until(processes, time.monotonic() + 10)
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def outcome_of(test):
    tags = {child.tag for child in test}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def count_outcomes(selection, speeds, workers, deadline):
    """`{test function: Counter of outcomes}`."""
    counts = defaultdict(Counter)
    for speed in speeds:
        tests = collect(selection, speed)
        outcomes = run_tests(tests, speed, workers, deadline)
        for name in (test.partition("::")[2] for test in tests):
            title = name.partition("[")[0].removeprefix("test_").replace("_on_hardware", "").replace("_", " ")
            counts[title.capitalize()][outcomes.get(name, "not run")] += 1
    return counts


def run_benchmarks(names, kind, seconds, deadline):
    is_well = True
    for name in names:
        command = [sys.executable, "-m", f"benchmarks.{name}", f"--device={kind}", f"--seconds={seconds}"]
        try:
            is_well &= subprocess.run(command, cwd=ROOT, timeout=max(deadline - time.monotonic(), 1)).returncode == 0
        except subprocess.TimeoutExpired:
            print(f"The benchmark {name} ran out of time.")
            is_well = False
    return is_well


def describe(kind):
    backend = getattr(torch, kind)
    name = backend.get_device_name() if hasattr(backend, "get_device_name") else kind.upper()
    return f"{name} ({backend.device_count()} of them), torch {torch.__version__}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", choices=rigs.REAL, help="use the stand-in for CUDA, or else the simulated device")
    parser.add_argument("--minutes", type=float, default=7, help="the limit for everything")
    parser.add_argument("--seconds", type=float, default=10, help="how long each benchmark measures")
    parser.add_argument("-k", default="test", help="only the tests that match this expression of pytest's")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    if options.rehearse == "cuda" and not standin.IS_LOADED:
        parser.exit(2, "CUDA is rehearsed on its stand-in: ./dev hardware --rehearse cuda\n")
    rig = "standin" if standin.IS_LOADED else f"sim-as-{options.rehearse}" if options.rehearse else None
    if rig is not None:
        print(f"A rehearsal on {rig}. It says nothing of real hardware.\n", flush=True)
        kind, selection, speeds = "cuda" if standin.IS_LOADED else "sim", rig, ([], ["--slow"])
    elif (kind := next(filter(rigs.is_present, rigs.REAL), None)) is not None:
        print(f"{describe(kind)}\n", flush=True)
        others = " or ".join(["sim-as", "standin", *(other for other in rigs.REAL if other != kind)])
        selection, speeds = f"not ({others})", ([],)
    else:
        parser.exit(2, "Nothing was run: there is no CUDA, XPU or MPS device. `--rehearse cuda` needs none.\n")

    workers, end_of_tests = min(os.cpu_count() or 1, MOST_WORKERS), deadline - 60 * options.minutes * BENCHMARKS_SHARE
    counts = count_outcomes(f"on_hardware and {selection} and ({options.k})", speeds, workers, end_of_tests)
    rows = [(name, *(each[outcome] for outcome in OUTCOMES)) for name, each in counts.items()]
    print(table(("Test", *map(str.capitalize, OUTCOMES)), rows), flush=True)
    totals = sum(counts.values(), Counter())
    is_well = run_benchmarks(
        ("transfers",) if rig else ("transfers", "transfers_loader"), kind, options.seconds, deadline
    )
    return int(not (is_well and totals["passed"] and not totals["failed"] and not totals["not run"]))


if __name__ == "__main__":
    sys.exit(main())
