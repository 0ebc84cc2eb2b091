"""One pass over the operators, plain or guarded, with a file of results for each operator."""

import gc
import json
import re
import sys
import time
import warnings

import torch

import safetensorops
from tests.sweep.changes import changes_of
from tests.sweep.children import DEATHS, run_all
from tests.sweep.extras import extras
from tests.sweep.samples import database


def load(folder, mode, operator):
    path = folder / mode / f"{operator}.json"
    return json.loads(path.read_text()) if path.exists() else None


def _save(folder, mode, operator, endings):
    (folder / mode).mkdir(parents=True, exist_ok=True)
    draft = folder / mode / f"{operator}.part"
    draft.write_text(json.dumps(endings))
    draft.replace(folder / mode / f"{operator}.json")


def run_pass(folder, mode, pattern, seed, *, again):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if mode != "plain":
        safetensorops.install(strict=mode == "strict")  # first, for the database keeps references to methods
    operators = extras() | database()
    gc.freeze()  # or each child would copy every page that the collector walks
    for operator, make_samples in operators.items():
        if re.search(pattern, operator) and (again or load(folder, mode, operator) is None):
            started = time.monotonic()
            plain = None if mode == "plain" else load(folder, "plain", operator)
            if mode != "plain" and plain is None:
                continue
            endings = sweep(make_samples(seed), plain)
            _save(folder, mode, operator, endings)
            deaths = sum(ending["end"] in DEATHS for ending in endings.values())
            seconds = time.monotonic() - started
            print(f"{mode} {operator}: {len(endings)} calls, {deaths} deaths, {seconds:.1f} s", file=sys.stderr)


def sweep(samples, plain=None):
    """The endings of all changes of the samples or, given the plain endings, of just the same calls."""
    if plain is None:
        samples = _valid(samples)
    changes = {
        f"{sample}: {change.argument} {change.label}": change
        for sample, call in samples.items()
        for change in changes_of(call)
    }
    if plain is not None:
        changes = {name: change for name, change in changes.items() if name in plain}
    endings = run_all(changes, spare_after_hang=plain is None)
    for name, ending in endings.items():
        if ending["end"] in DEATHS or (ending["end"] == "refused" and plain and plain[name]["end"] == "ok"):
            ending["call"] = str(changes[name].make())
    return endings


def _valid(samples):
    """Without those that torch rejects as they are: some need an accelerator, or cannot run in place."""
    endings = run_all({name: next(changes_of(call)) for name, call in samples.items()})
    return {name: call for name, call in samples.items() if endings[name].get("stage") != "forward"}
