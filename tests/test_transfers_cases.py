"""The catalogue of asynchronous copies, on the simulated device."""

from functools import partial

import pytest

from safetensorops import _hooks
from safetensorops._runtime import engine
from tests import simdev
from tests.isolation import isolated
from tests.simdev import checks, rigs
from tests.simdev.cases import all_cases
from tests.test_rule_pages import example, run_example

CASES = all_cases()
RULES = sorted({rule for case in CASES for rule in case.rules})


def cases(kind):
    def marks(case):
        is_core = case.rules == ("freed-in-flight",) and not case.needs_core
        return pytest.mark.core if is_core else pytest.mark.skipif(not _hooks.backend().is_native, reason="not core")

    chosen = [case for case in CASES if case.kind == kind]
    return pytest.mark.parametrize("case", [pytest.param(case, id=str(case), marks=marks(case)) for case in chosen])


@simdev.needed
@cases("repaired")
def test_hazard_goes_wrong_unguarded(case):
    checks.goes_wrong_unguarded(case)


@simdev.needed
@cases("repaired")
def test_hazard_is_repaired(case):
    checks.is_repaired(case)


@simdev.needed
@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
@cases("lookalike")
def test_lookalike_is_left_alone(case, strict):
    checks.is_left_alone(case, strict=strict)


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
