"""Print, per family of hazards, how many cases plain torch, its debug switches and each tier contain.

A case is contained if it is seen to raise, or to end well: with a finding, or where plain torch was seen to go wrong.
"""

import argparse
import os
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch

from benchmarks.markdown import table
from benchmarks.setups import DEFAULT, PLAIN, STRICT, detect_anomaly
from benchmarks.simulation import why_no_device
from tests.cases import all_cases
from tests.isolation import isolated
from tests.simdev import cases as copies
from tests.simdev import rigs


@contextmanager
def debug_switches():
    """All of torch's own switches that act on the host, at once."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # fills fresh memory with NaN
    with detect_anomaly(), torch.sparse.check_sparse_tensor_invariants():
        yield


@contextmanager
def on_simulated_device(rig, switches):
    with rigs.using(rig), switches():
        yield


COLUMNS = {
    PLAIN: (None, nullcontext),
    "torch's debug switches": (None, debug_switches),
    DEFAULT: ({}, nullcontext),
    STRICT: ({"strict": True}, nullcontext),
}


@cache
def ending_of(case, column):
    options, switches = COLUMNS[column]
    if isinstance(case, copies.Case):
        return isolated(case.function, options, around=partial(on_simulated_device, case.simulation, switches))
    return isolated(case.function, options, around=switches, seconds=3 if case.hangs else 120)


def is_contained(case, column):
    ending = ending_of(case, column)
    is_harm_visible = ending_of(case, PLAIN).outcome != "ok"
    return ending.outcome == "raised" or (ending.outcome == "ok" and (bool(ending.findings) or is_harm_visible))


def is_disturbed(case, column):
    ending = ending_of(case, column)
    return ending.outcome != "ok" or bool(ending.findings)


def count(cases, judge):
    return Counter(column for case in cases for column in COLUMNS if judge(case, column))


def family_of(case):
    return f"copies: {case.family}" if isinstance(case, copies.Case) else case.family.replace("_", " ")


def runnable_cases():
    cases = [case for case in all_cases() if case.needs]
    if reason := why_no_device():
        print(f"Asynchronous copies are left out: {reason}")
        return cases
    return cases + copies.all_cases()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--list", action="store_true", help="also name the cases that the default tier misses")
    arguments = parser.parse_args()
    os.environ.pop("SAFETENSOROPS", None)

    cases = runnable_cases()
    hazards = [case for case in cases if case.kind != "lookalike"]
    lookalikes = [case for case in cases if case.kind == "lookalike"]
    families = defaultdict(Counter)
    for case in hazards:
        contained = count([case], is_contained)
        families[family_of(case)].update(contained, cases=1)
        if arguments.list and not contained[DEFAULT]:
            print(f"not in the default tier: {case} ({case.rules[0]})", flush=True)
    total, disturbed = sum(families.values(), Counter()), count(lookalikes, is_disturbed)

    rows = [[name, row["cases"], *(row[c] for c in COLUMNS)] for name, row in families.items()]
    rows.append(["**All hazards**", len(hazards), *(f"{total[c]} ({total[c] / len(hazards):.0%})" for c in COLUMNS)])
    rows.append(["Correct look-alikes that are disturbed", len(lookalikes), *(disturbed[c] for c in COLUMNS)])
    print(f"torch {torch.__version__}\n")
    print(table(["Family", "cases", *COLUMNS], rows))


if __name__ == "__main__":
    main()
