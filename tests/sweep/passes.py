"""One pass over the operators, plain or guarded, with a file of results for each operator."""

import contextlib
import gc
import json
import random
import re
import sys
import time
import warnings

import torch

import safetensorops
from safetensorops import _hooks
from tests.sweep.children import DEATHS, run_all
from tests.sweep.operators import all_operators, load_libraries
from tests.sweep.plan import SAMPLES, Plan

CRASHES_OF_AN_ARGUMENT = 4
OPERATORS_FOR_A_CHILD = 20  # a fresh child is slow until it has touched torch's code again


def _path(folder, mode, operator):
    return folder / mode / f"{operator}.json"


def load(folder, mode, operator):
    path = _path(folder, mode, operator)
    return json.loads(path.read_text()) if path.exists() else None


def _save(folder, mode, operator, endings):
    (folder / mode).mkdir(parents=True, exist_ok=True)
    draft = folder / mode / f"{operator}.part"
    draft.write_text(json.dumps(endings))
    draft.replace(_path(folder, mode, operator))


def run_pass(options, mode):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    load_libraries(options.k)
    if mode != "plain":
        safetensorops.install(strict=mode == "strict")
        if shortfall := _hooks.backend().shortfall:
            raise RuntimeError(f"some guards are off: {shortfall}")
    torch.ones(1, requires_grad=True).backward(torch.ones(1))  # it imports much, which no child should repeat
    gc.freeze()  # or each child would copy every page that the collector walks
    operators = [name for name in all_operators() if re.search(options.k, name) and _is_due(options, mode, name)]
    # In a seeded order, so that a pass that is cut short is a fair sample.
    operators.sort(key=lambda name: random.Random(f"{options.seed} {name.partition('.')[0]}").random())
    for start in range(0, len(operators), OPERATORS_FOR_A_CHILD):
        batch, started = operators[start : start + OPERATORS_FOR_A_CHILD], time.monotonic()
        plans = [Plan(options.recordings, name, options.seed, options.effort) for name in batch]
        plain = None if mode == "plain" else {name: load(options.folder, "plain", name) for name in batch}
        if options.unchanged:
            results = _run({plan.operator: plan.recorded_calls() for plan in plans}, plain)
        else:
            results = sweep(plans) if plain is None else repeat(plans, plain, only_deaths=options.only_deaths)
        for name in batch:
            _save(options.folder, mode, name, results.get(name, {}))
        ends = [ending["end"] for endings in results.values() for ending in endings.values()]
        counts = f"{len(ends)} calls, {sum(end in DEATHS for end in ends)} deaths"
        print(f"{mode} up to {batch[-1]}: {counts}, {time.monotonic() - started:.1f} s", file=sys.stderr)


def _is_due(options, mode, operator):
    has_results = {each: _path(options.folder, each, operator).exists() for each in ("plain", mode)}
    return (mode == "plain" or has_results["plain"]) and (options.again or not has_results[mode])


def sweep(plans):
    """{operator: {name: ending}} for the candidates of each plan, and for the changes of those that prove valid."""
    candidates = {plan.operator: plan.candidates() for plan in plans}
    tried = _run(candidates)
    changed = _run({plan.operator: _changes(plan, candidates[plan.operator], tried[plan.operator]) for plan in plans})
    return {operator: tried[operator] | changed[operator] for operator in candidates}


def repeat(plans, plain, *, only_deaths):
    """The same for the calls that plain torch was given."""
    calls = {}
    for plan in plans:
        endings = plain[plan.operator]
        if wanted := {name for name, ending in endings.items() if ending["end"] in DEATHS or not only_deaths}:
            candidates = plan.candidates()
            changes = candidates | _changes(plan, candidates, endings)
            calls[plan.operator] = {name: change for name, change in changes.items() if name in wanted}
    return _run(calls, plain)


def _changes(plan, candidates, endings):
    valid = [name for name in candidates if name in endings and endings[name]["end"] == "ok"]
    likely = [name for name in valid if not name.startswith("guess")] or valid
    with _unguarded():
        return plan.changes({name: candidates[name].make() for name in likely[:SAMPLES]})


def _unguarded():
    return safetensorops.guard("off") if safetensorops.is_installed() else contextlib.nullcontext()


def _run(calls, plain=None):
    """Make the calls {operator: {name: Change}}, and spell out those that the summary may show."""
    changes = {(operator, name): change for operator, named in calls.items() for name, change in named.items()}
    results = {operator: {} for operator in calls}
    for (operator, name), ending in run_all(changes, spare_after=None if plain else CRASHES_OF_AN_ARGUMENT).items():
        if ending["end"] in DEATHS or (ending["end"] == "refused" and plain and plain[operator][name]["end"] == "ok"):
            with _unguarded():
                ending["call"] = str(changes[operator, name].make())
        results[operator][name] = ending
    return results
