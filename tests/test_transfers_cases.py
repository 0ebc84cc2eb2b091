"""The catalogue of asynchronous copies, on the stand-in for CUDA and on the simulated device."""

from functools import partial

import pytest

from safetensorops import _hooks
from safetensorops._runtime import engine
from tests import simdev, standin
from tests.simdev import checks, rigs
from tests.simdev.cases import all_cases, run_on
from tests.standin import runtime
from tests.test_rule_pages import example, run_example

CASES = all_cases()
RULES = sorted({rule for case in CASES for rule in case.rules})

native = pytest.mark.skipif(not _hooks.backend().is_native, reason="it needs the native core")


def cases(*kinds, has_core=True, where=lambda case: True):
    """A process runs either on the stand-in or on the simulated device. The other's cases make one skip."""
    pairs = [(case, rig) for case in CASES if case.kind in kinds and where(case) for rig in case.simulations]
    here = [(case, rig) for case, rig in pairs if (rig == "standin") == standin.IS_LOADED]

    def marks(case, rig):
        is_core = has_core and case.rules == ("freed-in-flight",) and not case.needs_core
        return [runtime.needed if rig == "standin" else simdev.needed, pytest.mark.core if is_core else native]

    parameters = [
        pytest.param(case, rig, id=f"{rig}-{case}", marks=marks(case, rig)) for case, rig in here or pairs[:1]
    ]
    return pytest.mark.parametrize(("case", "rig"), parameters)


@cases("repaired")
def test_hazard_goes_wrong_unguarded(case, rig):
    checks.goes_wrong_unguarded(case, rig)


@cases("repaired")
def test_hazard_is_repaired(case, rig):
    checks.is_repaired(case, rig)


@cases("repaired", has_core=False, where=lambda case: not case.is_only_prevented)
def test_hazard_is_only_reported_without_repairs(case, rig):
    checks.is_only_reported_without_repairs(case, rig)


@cases("noticed")
def test_hazard_is_noticed(case, rig):
    checks.is_noticed(case, rig)


@pytest.mark.parametrize("options", [{}, {"strict": True}], ids=["default", "strict"])
@cases("lookalike")
def test_lookalike_is_left_alone(case, rig, options):
    checks.is_left_alone(case, rig, **options)


@cases("lookalike", has_core=False)
def test_lookalike_is_left_alone_without_repairs(case, rig):
    checks.is_left_alone(case, rig, repair=False)


def run_and_settle(source):
    run_example(f"device = {str(rigs.device())!r}; {source}")
    rigs.settle()


def page_of(rule, rig):
    return pytest.param(rule, rig, id=f"{rig}-{rule}", marks=runtime.needed if rig == "standin" else simdev.needed)


@native
@pytest.mark.parametrize(
    ("rule", "rig"),
    [page_of(rule, "standin" if rule == "stale-graph" else "sim") for rule in (*RULES, "device-values")],
)
def test_examples_of_the_page(rule, rig):
    wrong, right = (partial(run_and_settle, example(rule, heading)[0]) for heading in ("Wrong", "Right"))

    ending = run_on(rig, wrong, {"strict": engine.RULES[rule].strict})
    assert ending.outcome == ("ok" if rule in RULES else "raised"), ending.detail
    if rule == "freed-in-flight":
        assert run_on(rig, wrong).outcome == "wrong"
    else:
        assert [(finding.rule, finding.file) for finding in ending.findings] == [(rule, "example.py")]
    ending = run_on(rig, right, {"strict": True})
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail
