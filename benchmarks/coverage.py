"""Print, per family of hazards, how many cases plain torch, its debug switches and each tier contain.

A case is contained if it raises an exception before it goes wrong, or if it runs correctly to its end.
"""

import argparse
import os
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext

import torch

from benchmarks.markdown import table
from benchmarks.setups import detect_anomaly
from safetensorops._engine import RULES
from tests.cases import all_cases
from tests.isolation import isolated


@contextmanager
def debug_switches():
    """All of torch's own switches that act on the host, at once."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # fills fresh memory with NaN
    with detect_anomaly(), torch.sparse.check_sparse_tensor_invariants():
        yield


DEFAULT = "default tier"
COLUMNS = {
    "plain torch": (None, nullcontext),
    "torch's debug switches": (None, debug_switches),
    DEFAULT: ({}, nullcontext),
    "strict tier": ({"strict": True}, nullcontext),
}


def is_contained(case, options, around):
    ending = isolated(case.function, options, around=around, seconds=3 if case.hangs else 120)
    if ending.outcome == "ok" and case.latent:  # it ends like this on plain torch too, so only its repair counts
        is_on = options is not None and (options.get("strict") or not RULES[case.rules[0]].strict)
        return case.kind == "repaired" and is_on
    return ending.outcome in ("ok", "raised")


def is_disturbed(case, options, around):
    return isolated(case.function, options, around=around).outcome != "ok"


def count(cases, judge):
    return Counter(column for case in cases for column, how in COLUMNS.items() if judge(case, *how))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--list", action="store_true", help="also name the cases that the default tier misses")
    arguments = parser.parse_args()
    os.environ.pop("SAFETENSOROPS", None)

    cases = [case for case in all_cases() if case.needs]
    hazards = [case for case in cases if case.kind != "lookalike"]
    lookalikes = [case for case in cases if case.kind == "lookalike"]
    families = defaultdict(Counter)
    for case in hazards:
        contained = count([case], is_contained)
        families[case.family].update(contained, cases=1)
        if arguments.list and not contained[DEFAULT]:
            print(f"not in the default tier: {case} ({case.rules[0]})", flush=True)
    total, disturbed = sum(families.values(), Counter()), count(lookalikes, is_disturbed)

    rows = [[name.replace("_", " "), row["cases"], *(row[c] for c in COLUMNS)] for name, row in families.items()]
    rows.append(["**All hazards**", len(hazards), *(f"{total[c]} ({total[c] / len(hazards):.0%})" for c in COLUMNS)])
    rows.append(["Correct look-alikes that fail", len(lookalikes), *(disturbed[c] for c in COLUMNS)])
    print(f"torch {torch.__version__}\n")
    print(table(["Family", "cases", *COLUMNS], rows))


if __name__ == "__main__":
    main()
