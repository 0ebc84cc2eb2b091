"""Give the sweep's recorded calls outputs in other layouts: `tests.aliasing` for the operators that OpInfo lacks.

Run the sweep first, which records them. The right result is that of the overload without out=, on contiguous tensors.
"""

import argparse
import pickle
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from safetensorops import guard
from tests import aliasing
from tests.sweep.calls import is_plain, map_tensors, tensors_in
from tests.sweep.operators import all_operators, resolve
from tests.sweep.recording import recorded

SAMPLES = 6
FACTORS_BY_LAYOUT = re.compile("_linalg_(slog)?det")
"""They factor the transpose if that spares a copy."""
ARRANGEMENTS = {
    **{f"out {layout.__name__}": (aliasing.separate, layout) for layout in aliasing.LAYOUTS},
    **{f"all {layout.__name__}": (layout, layout) for layout in (aliasing.transposed, aliasing.channels_last)},
    "inputs channels_last": (aliasing.channels_last, aliasing.separate),
}
"""The layouts of the inputs and of the outputs."""


def names_of(operator, *, is_out):
    return [each.name for each in resolve(operator)._schema.arguments if each.is_out == is_out]


def functional_of(operator, operators):
    """None if there is none, or if this overload has no kernel of its own that writes to an out=."""
    tags = {tag.name for tag in resolve(operator).tags}
    if not names_of(operator, is_out=True) or tags & {"generated", "nondeterministic_seeded"}:
        return None
    siblings = (each for each in operators if each.partition(".")[0] == operator.partition(".")[0])
    inputs = names_of(operator, is_out=False)
    fitting = (each for each in siblings if not names_of(each, is_out=True) and names_of(each, is_out=False) == inputs)
    return next(fitting, None)


def samples_of(recordings, operator):
    """Those with the most dimensions that are worth permuting."""
    calls = filter(None, (aliasing.attempt(pickle.loads, call[2]) for call in recorded(recordings, operator)))
    calls = [call for call in calls if all(is_plain(t) and t.dtype != torch.bfloat16 for t in tensors_in(call))]
    calls = map_tensors(torch.Tensor.detach, calls)
    return sorted(calls, key=lambda call: -sum(size > 1 for t in tensors_in(call) for size in t.shape))[:SAMPLES]


def written_by(operator, arguments, outs):
    resolve(operator)(**arguments, **dict(zip(names_of(operator, is_out=True), outs, strict=True)))
    return outs


def outcome_of(operator, sample, want, for_inputs, for_outs):
    arguments = map_tensors(for_inputs, aliasing.separate(sample))
    outs = [for_outs(aliasing.separate(torch.full_like(each, aliasing.FILLER))) for each in want]
    return aliasing.judge(partial(written_by, operator, arguments, outs), want, is_alone=True)


def outcomes(recordings, operator, functional, scope):
    for sample in samples_of(recordings, functional):
        want = list(tensors_in(aliasing.attempt(partial(resolve(functional), **aliasing.separate(sample)))))
        if len(want) != len(names_of(operator, is_out=True)) or not all(is_plain(t) and t.numel() for t in want):
            continue
        if outcome_of(operator, sample, want, aliasing.separate, aliasing.separate) != "right":
            continue  # it differs for another reason than the layout, as when it adds to what is there
        for name, layouts in ARRANGEMENTS.items():
            with scope:
                yield name, outcome_of(operator, sample, want, *layouts)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep.outputs", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the operators whose name matches")
    parser.add_argument(
        "--results", type=Path, default=Path(tempfile.gettempdir(), "safetensorops-sweep"), metavar="DIR"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with guard():
        pass  # so that each child need not make the plan of hooks anew

    recordings, operators = options.results / f"torch-{torch.__version__}" / "recorded", all_operators()
    rows, faults = [], defaultdict(dict)
    for operator in operators:
        if (
            not re.search(options.k, operator)
            or aliasing.UNREPEATABLE.search(operator)
            or FACTORS_BY_LAYOUT.search(operator)
        ):
            continue
        if (functional := functional_of(operator, operators)) is None:
            continue
        plain, _ = aliasing.in_child(outcomes(recordings, operator, functional, nullcontext()))
        guarded, has_lived = aliasing.in_child(outcomes(recordings, operator, functional, guard()))
        for index, (name, outcome) in enumerate(guarded if has_lived else [*guarded, ("any", "dies")]):
            rows.append(row := (name, plain[index][1] if index < len(plain) else "dies", outcome))
            if aliasing.is_fault(*row[1:]):
                faults[row][operator] = None
    for (name, plain, guarded), names in sorted(faults.items()):
        print(f"! {name}: plain {plain}, guarded {guarded}:", *names)
    wrong, count = sum(row[1] == "wrong" for row in rows), sum(aliasing.is_fault(*row[1:]) for row in rows)
    print(f"of {len(rows)} calls, {wrong} go wrong on plain torch and {count} with the guards")
    return int(count > 0 or not rows)


if __name__ == "__main__":
    sys.exit(main())
