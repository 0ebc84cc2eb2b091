"""Each hazard that a precondition stops is stopped on every route of its operator, with one finding.

The calls are taken from tests/cases, so a new precondition is covered by its first case.
"""

import re
from contextlib import suppress
from functools import partial

import pytest
import torch

import safetensorops
from safetensorops import _hooks
from safetensorops._checking.guards import Precondition
from safetensorops._findings import reporting
from safetensorops._runtime import engine
from tests import routes
from tests.cases import all_cases
from tests.core.support import PassingOn
from tests.isolation import isolated
from tests.release import IS_THE_TESTED_RELEASE

pytestmark = [
    pytest.mark.skipif(not _hooks.backend().reads_layout, reason="preconditions need the native core"),
    pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases have other leaves"),
]

WITHOUT_A_LEAF = re.compile(r"aten::(lstm|gru|rnn_|_pad_packed_sequence|(linalg_)?matrix_power|max_pool1d$|pad$)")
"""Composites that can do their harm before they call any other operator, so that TorchScript passes no kernel."""


def hazards(strict):
    for case in all_cases():
        is_active = case.kind in ("refused", "repaired") and case.needs and not engine.why_inactive(case.rules[0])
        is_active = is_active and (strict or not engine.RULES[case.rules[0]].strict)
        if is_active and any(isinstance(guard, Precondition) for guard in engine.RULES[case.rules[0]].guards):
            yield case


def told(rule):
    count = sum(finding.count for finding in safetensorops.findings() if finding.rule == rule)
    reporting.forget()
    return count


def attempt(objection, route):
    """The number of findings, and the error."""
    told(objection.rule)
    try:
        result = route(objection.arguments())
        # A graph repairs what only the gradient minds when it comes to compute that.
        if objection.awaits_backward or (objection.is_repair and not safetensorops.findings()):
            routes.tensors_of(result)[0].sum().backward()
    except Exception as error:
        return told(objection.rule), f"{type(error).__name__}: {str(error).strip()[:200]}"
    return told(objection.rule), None


def under_log(route, arguments):
    with safetensorops.guard("log"), suppress(routes.StoppedError), routes.Stop(), PassingOn():
        route(arguments)


def eager(objection):
    for name, route in routes.eager_routes(objection.call.schema).items():
        yield name, route, not objection.is_repair
        if not objection.awaits_backward:
            yield f"{name} under log", partial(under_log, route), False


def torchscript(objection):
    is_plain = not any(isinstance(value, torch.ScriptObject) for value in objection.call.arguments.values())
    divides_heads = objection.call.arguments.get("enable_gqa")  # in the composite, before any leaf
    if is_plain and not divides_heads and not WITHOUT_A_LEAF.match(objection.call.operator):
        yield "TorchScript", partial(routes.scripted, objection.call.schema), not objection.is_repair


def graphs(objection):
    if all(each.layout == torch.strided and not each.is_quantized for each in objection.call.tensors()):
        for name, route in routes.graph_routes(objection.call.schema).items():
            yield name, route, not objection.is_repair


def replay(routes_for, progress, every_case):
    """A miss may crash, so each step is first written to `progress`."""
    torch.set_num_threads(1)
    strict = routes_for is torchscript
    safetensorops.install(strict=strict)
    faults, seen, stopped, usual_engine = [], set(), set(), torch.backends.quantized.engine
    for case in hazards(strict):
        progress.write_text("\n".join([*faults, str(case)]))
        torch.backends.quantized.engine = usual_engine
        if not (objection := routes.objection_to(case.function, case.rules[0])):
            continue
        kind = (objection.rule, objection.call.operator, objection.awaits_backward, objection.is_repair)
        if kind in seen and not every_case:
            continue
        seen.add(kind)
        torch.backends.quantized.engine = objection.quantized_engine
        for name, route, should_raise in routes_for(objection):
            progress.write_text("\n".join([*faults, step := f"{case}: {objection.call.schema} by {name}"]))
            with torch.set_grad_enabled(objection.is_grad_enabled):
                count, error = attempt(objection, route)
            # In the strict tier, the contract of the backward operator may come first.
            if strict and not count and objection.awaits_backward and "[index-range]" in (error or ""):
                continue
            if count == 1 and bool(error) == should_raise:
                stopped.add(objection.rule)
            elif count or not error or routes_for is not graphs:  # torch cannot trace every call
                faults.append(f"{step}: {count} findings, and {error or 'no error'}")
    assert not faults, "\n".join(faults)
    assert len(stopped) >= 15, f"only {stopped} were reached"


@pytest.mark.parametrize(
    ("routes_for", "every_case"),
    [(eager, True), (torchscript, True), (graphs, False), pytest.param(graphs, True, marks=pytest.mark.slow)],
)
def test_hazard_is_stopped_on_every_route(routes_for, every_case, tmp_path):
    progress = tmp_path / "progress"
    ending = isolated(partial(replay, routes_for, progress, every_case), seconds=600)
    assert (ending.outcome, ending.bugs) == ("ok", ()), f"{ending.detail}\nlast: {progress.read_text()}"
