"""The catalogue of asynchronous copies, on the simulated device and on any real one that is present."""

import inspect
from functools import partial

import pytest
import torch

from safetensorops import _hooks
from safetensorops._runtime import engine
from tests import simdev
from tests.isolation import isolated
from tests.simdev import rigs
from tests.simdev.cases import all_cases
from tests.test_rule_pages import example, run_example

CASES = all_cases()
RULES = sorted({rule for case in CASES for rule in case.rules})
# Holding memory, and sending a snapshot, keep a fault from happening: there is nothing to report.
UNREPORTED = {"source_written_through_an_earlier_array", "borrowed_source_refilled"}


def is_present(kind):
    return hasattr(torch, "accelerator") and getattr(torch, kind).is_available()


REAL = [
    pytest.param(kind, marks=pytest.mark.skipif(not is_present(kind), reason=f"there is no {kind} device"))
    for kind in ("cuda", "xpu", "mps")
]
SIMULATED = pytest.param("sim", marks=simdev.needed)


def cases(kind):
    def marks(case):
        is_core = case.rules == ("freed-in-flight",)
        return pytest.mark.core if is_core else pytest.mark.skipif(not _hooks.backend().is_native, reason="not core")

    chosen = [case for case in CASES if case.kind == kind]
    return pytest.mark.parametrize("case", [pytest.param(case, id=str(case), marks=marks(case)) for case in chosen])


def check_hazard(case, device):
    (rule,) = case.rules
    ending = case.run({"strict": engine.RULES[rule].strict}, device)
    assert (ending.outcome, ending.bugs) == ("ok", ()), f"{case}: {ending.detail}"
    return ending.findings


def check_lookalike(case, device, strict):
    ending = case.run({"strict": strict}, device)
    if strict and case.strict_waits:
        assert [finding.rule for finding in ending.findings] == ["exported-in-flight"], f"{case}: {ending.detail}"
    else:
        assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), f"{case}: {ending.detail}"


@simdev.needed
@cases("repaired")
def test_hazard_goes_wrong_unguarded(case):
    ending = case.run(None)
    assert ending.outcome == "wrong", ending.detail


@simdev.needed
@cases("repaired")
def test_hazard_is_repaired(case):
    findings = check_hazard(case, "sim")
    is_reported = case.rules != ("freed-in-flight",) and case.function.__name__ not in UNREPORTED
    assert {finding.rule for finding in findings} == (set(case.rules) if is_reported else set())
    for finding in findings:
        assert finding.repaired and finding.file == inspect.getfile(case.function)
        assert finding.cause.startswith((finding.file, rigs.__file__))


@simdev.needed
@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
@cases("lookalike")
def test_lookalike_is_left_alone(case, strict):
    check_lookalike(case, "sim", strict)


@pytest.mark.parametrize("device", REAL)
@pytest.mark.parametrize("rule", RULES)
def test_cases_on_hardware(rule, device):
    for case in CASES:
        if rule == case.rules[0] and not case.simulated_only:
            if case.kind == "repaired":
                check_hazard(case, device)
            else:
                check_lookalike(case, device, strict=False)


def run_on_simulated_device(source):
    run_example(f"device = {str(rigs.device())!r}; {source}")
    rigs.settle()


@simdev.needed
@pytest.mark.skipif(not _hooks.backend().is_native, reason="it needs the native core")
@pytest.mark.parametrize("rule", [*RULES, "device-values"])
def test_examples_of_the_page(rule):
    simdev.build()
    wrong, right = (partial(run_on_simulated_device, example(rule, heading)[0]) for heading in ("Wrong", "Right"))
    run = partial(isolated, around=partial(rigs.using, "sim"))

    ending = run(wrong, {"strict": engine.RULES[rule].strict})
    assert ending.outcome == ("ok" if rule in RULES else "raised"), ending.detail
    if rule == "freed-in-flight":
        assert run(wrong).outcome == "wrong"
    else:
        assert [(finding.rule, finding.file) for finding in ending.findings] == [(rule, "example.py")]
    ending = run(right, {"strict": True})
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail
