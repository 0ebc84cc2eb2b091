"""All that needs an accelerator, as tables for the docs: `./dev hardware`.

It runs every test with `on_hardware` in its name, and then the benchmarks of copies on the device.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.markdown import table
from tests.isolation import ROOT
from tests.simdev import rigs

OUTCOMES = ("passed", "failed", "skipped")
NO_TESTS = 5  # one of pytest's exit statuses


def run_tests(selection):
    """`{test: Counter of outcomes}`, and whether pytest was content."""
    outcomes, is_content = defaultdict(Counter), True
    for speed in ([], ["--slow"]):
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            command = [sys.executable, "-m", "pytest", "-q", "-k", selection, f"--junitxml={report}", *speed]
            is_content &= subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode in (0, NO_TESTS)
            for test in ElementTree.parse(report).iter("testcase") if report.exists() else ():
                name = test.get("name").partition("[")[0].removeprefix("test_").replace("_on_hardware", "")
                outcomes[name.replace("_", " ").capitalize()][outcome_of(test)] += 1
    return outcomes, is_content


def outcome_of(test):
    tags = {child.tag for child in test}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def describe(kind):
    backend = getattr(torch, kind)
    name = backend.get_device_name() if hasattr(backend, "get_device_name") else kind.upper()
    return f"{name} ({backend.device_count()} of them), torch {torch.__version__}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", choices=rigs.REAL, help="use the simulated device, imitating this backend")
    parser.add_argument("--seconds", type=float, default=30, help="how long each benchmark measures")
    options = parser.parse_args()
    kind = "sim" if options.rehearse else next(filter(rigs.is_present, rigs.REAL), None)
    if kind is None:
        parser.exit(2, "Nothing was run: there is no CUDA, XPU or MPS device. `--rehearse cuda` needs none.\n")

    if options.rehearse:
        print(f"A rehearsal on the simulated device, imitating {options.rehearse}. It says nothing of real hardware.\n")
        selection = f"on_hardware and sim-as-{options.rehearse}"
    else:
        print(f"{describe(kind)}\n")
        others = " or ".join(["sim-as", *(other for other in rigs.REAL if other != kind)])
        selection = f"on_hardware and not ({others})"
    outcomes, is_well = run_tests(selection)
    rows = [(name, *(counts[outcome] for outcome in OUTCOMES)) for name, counts in outcomes.items()]
    print(table(("Test", *map(str.capitalize, OUTCOMES)), rows), flush=True)

    for benchmark in ("transfers",) if options.rehearse else ("transfers", "transfers_loader"):
        command = [sys.executable, "-m", f"benchmarks.{benchmark}", f"--device={kind}", f"--seconds={options.seconds}"]
        is_well &= subprocess.run(command, cwd=ROOT).returncode == 0
    return int(not (is_well and any(counts["passed"] for counts in outcomes.values())))


if __name__ == "__main__":
    sys.exit(main())
