"""Run some faults without and with the guards, explain a crash, then train a small model guarded."""

import inspect
import itertools
import os
import tempfile
import textwrap
from pathlib import Path

import torch

import safetensorops
from benchmarks import faults, steps
from benchmarks.markdown import duration, ratio
from benchmarks.setups import CONTROL, DEFAULT, PLAIN, SETUPS
from benchmarks.simulation import why_no_device
from benchmarks.timing import fastest_call, median_ratio, median_time, sample_times
from tests.isolation import isolated, python

FAULTS = (
    faults.best_weights_follow_training,
    *(faults.overlapping_write, faults.bad_token_id, faults.failed_resize),
    *(faults.borrowed_data, faults.dropped_transfer, faults.impossible_pool),
)
COLUMN = 46
STEPS = 200


def verdict(ending):
    if ending.outcome in ("crash", "hang"):
        return f"{ending.outcome.upper()}: {ending.detail}"
    if ending.refused_by or any(not each.repaired for each in ending.findings):
        finding = ending.findings[-1]
        place = f"{os.path.basename(finding.file)}:{finding.line}"
        action = "REFUSED" if ending.refused_by else "FOUND"
        return f"{action} at {place} [{finding.rule}] {finding.message}. Remedy: {finding.remedy}"
    if ending.outcome == "ok":
        return " ".join(["SAFE: it ran to its end.", *(f"[{f.rule}] {f.message}" for f in ending.findings)])
    last_line = ending.detail.strip().splitlines()[-1]
    return last_line.replace("AssertionError", "SILENT") if ending.outcome == "wrong" else last_line


def side_by_side(left, right):
    for pair in itertools.zip_longest(textwrap.wrap(left, COLUMN), textwrap.wrap(right, COLUMN), fillvalue=""):
        print(f"   {pair[0]:{COLUMN}} | {pair[1]}")


def show(number, fault):
    body = inspect.getsource(fault).split('"""\n', 1)[1]
    print(f"\n{number}. {fault.__doc__}\n\n{textwrap.indent(body, '  ')}", flush=True)
    if "simulated device" in fault.__doc__:
        print("   (The device is compiled on the first run, which takes up to a minute.)\n", flush=True)
        if reason := why_no_device():
            print(f"   Skipped: {reason}")
            return
    side_by_side("Plain torch", "With safetensorops")
    side_by_side("-" * COLUMN, "-" * COLUMN)
    side_by_side(verdict(isolated(fault)), verdict(isolated(fault, {})))


def explain_crash(number):
    print(
        f"\n{number}. A crash that no rule knows of still explains itself\n\n{textwrap.indent(faults.CRASH, '      ')}"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(faults.CRASH)
        python("train.py", cwd=folder, env={"SAFETENSOROPS": "1", "SAFETENSOROPS_REPORT": "reports"})
        report = python("-m", "safetensorops", "report", "reports", cwd=folder).stdout
    print(textwrap.indent(f"$ safetensorops report reports\n{report.replace(folder + os.sep, '')}", "   "), end="")


def new_step():
    return steps.step_of(steps.cnn, lr=0.05, momentum=0.9)


def losses_under(setup):
    with SETUPS[setup]():
        step = new_step()
        return [step() for _ in range(STEPS)]


def train():
    print(f"\nTraining a small CNN for {STEPS} steps, plain and guarded\n", flush=True)
    torch.set_num_threads(1)
    plain, guarded = losses_under(PLAIN), losses_under(DEFAULT)
    sameness = "every loss is the same, bit for bit" if plain == guarded else "THE LOSSES DIFFER"
    print(f"   Loss {guarded[0]:.4f} -> {guarded[-1]:.4f}; {sameness}; {len(safetensorops.findings())} findings")
    setups = {name: SETUPS[name] for name in (PLAIN, DEFAULT, CONTROL)}
    times = sample_times(setups, {"step": fastest_call(steps.step_of(steps.cnn, lr=1e-6))}, seconds=6)["step"]
    overhead, noise = (ratio(median_ratio(times[name], times[PLAIN])) for name in (DEFAULT, CONTROL))
    print(
        f"   A plain step takes {duration(median_time(times[PLAIN]))}, and a guarded one {overhead} that "
        f"(plain against itself: {noise})"
    )
    return plain == guarded


def main():
    os.environ.pop("SAFETENSOROPS", None)
    safetensorops.uninstall()
    for number, fault in enumerate(FAULTS, 1):
        show(number, fault)
    explain_crash(len(FAULTS) + 1)
    return int(not train())


if __name__ == "__main__":
    raise SystemExit(main())
