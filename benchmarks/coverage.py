"""Print, per family of hazards, how many cases plain torch, its debug switches and each tier contain.

A case is contained if it raises an exception before it goes wrong, or if it runs correctly to its end.
"""

import argparse
import os
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from benchmarks.markdown import table
from benchmarks.setups import DEFAULT, STRICT, detect_anomaly
from benchmarks.simulation import why_no_device
from safetensorops._runtime.engine import RULES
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
def on_simulated_device(switches):
    with rigs.using("sim"), switches():
        yield


COLUMNS = {
    "plain torch": (None, nullcontext),
    "torch's debug switches": (None, debug_switches),
    DEFAULT: ({}, nullcontext),
    STRICT: ({"strict": True}, nullcontext),
}


def outcome_of(case, options, switches):
    if isinstance(case, copies.Case):
        return isolated(case.function, options, around=partial(on_simulated_device, switches)).outcome
    return isolated(case.function, options, around=switches, seconds=3 if case.hangs else 120).outcome


def is_contained(case, options, switches):
    outcome = outcome_of(case, options, switches)
    if outcome == "ok" and getattr(case, "latent", False):  # so it ends on plain torch too: only its repair counts
        is_on = options is not None and (options.get("strict") or not RULES[case.rules[0]].strict)
        return case.kind == "repaired" and is_on
    return outcome in ("ok", "raised")


def is_disturbed(case, options, switches):
    return outcome_of(case, options, switches) != "ok"


def count(cases, judge):
    return Counter(column for case in cases for column, how in COLUMNS.items() if judge(case, *how))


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
