"""Every hazard goes wrong without its rule and is stopped by it; every look-alike is left alone."""

from pathlib import Path

import pytest

from safetensorops import _hooks
from safetensorops._runtime import engine
from tests.cases import all_cases
from tests.isolation import isolated
from tests.release import IS_THE_TESTED_RELEASE


def with_marks(case, *arguments, marks=()):
    is_core = any(guard.runs_on_fallback for rule in case.rules for guard in engine.RULES[rule].guards)
    marks = [*marks, *[pytest.mark.slow] * case.slow]
    return pytest.param(case, *arguments, marks=[*marks, pytest.mark.core] if is_core else marks)


def in_tier(case, tier):
    """Each runs by default in the tier of its own rules."""
    is_extra = tier == "strict" and not any(engine.RULES[rule].strict for rule in case.rules)
    return with_marks(case, tier, marks=[pytest.mark.slow] if is_extra else [])


CASES = all_cases()
HAZARDS = [with_marks(case) for case in CASES if case.kind != "lookalike"]
LOOKALIKES = [in_tier(case, tier) for case in CASES if case.kind == "lookalike" for tier in ("default", "strict")]


def skip_unless_runnable(case):
    if not case.needs:
        pytest.skip("this torch lacks a feature that the program uses")


@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases have other faults")
@pytest.mark.parametrize("case", HAZARDS, ids=str)
def test_hazard_goes_wrong_unguarded(case):
    skip_unless_runnable(case)
    ending = isolated(case.function, seconds=2 if case.hangs else 120)
    assert ending.outcome in ({"ok", "crash", "wrong"} if case.latent else {"crash", "wrong", "hang"}), ending.detail


@pytest.mark.parametrize("case", HAZARDS, ids=str)
def test_hazard_is_stopped(case):
    skip_unless_runnable(case)
    (rule,) = case.rules
    if reason := engine.why_inactive(rule):
        pytest.skip(reason)
    if not _hooks.backend().is_native and not all(guard.runs_on_fallback for guard in engine.RULES[rule].guards):
        pytest.skip("part of the rule needs the native core")
    ending = isolated(case.function, {"strict": engine.RULES[rule].strict})
    assert not ending.bugs
    if case.kind == "refused":
        assert (ending.outcome, ending.refused_by) == ("raised", rule), ending.detail
        assert Path(ending.findings[-1].file).parent == Path(case.function.__code__.co_filename).parent
    elif case.kind == "noticed":
        assert [(finding.rule, finding.repaired) for finding in ending.findings] == [(rule, False)], ending.detail
    else:
        assert ending.outcome == "ok", ending.detail


@pytest.mark.parametrize(("case", "tier"), LOOKALIKES, ids=str)
def test_lookalike_is_left_alone(case, tier):
    skip_unless_runnable(case)
    ending = isolated(case.function, {"strict": tier == "strict"})
    assert not ending.bugs
    if tier == "strict" and case.strict_refuses:
        assert ending.outcome in {"ok", "raised"}, ending.detail
    else:
        assert (ending.outcome, ending.findings) == ("ok", ()), ending.detail
