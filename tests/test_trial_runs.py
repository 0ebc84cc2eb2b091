"""A trial under `log,repair=off` changes nothing, and a clean trial means that enforcing is safe.

By default the first case of each kind runs for each rule; `--slow` runs the rest.
"""

import os
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest

from safetensorops import _hooks
from safetensorops._findings.reports.reader import Report
from safetensorops._runtime import engine
from tests.cases import all_cases
from tests.isolation import isolated
from tests.release import IS_THE_TESTED_RELEASE

pytestmark = pytest.mark.skipif(
    not (IS_THE_TESTED_RELEASE and _hooks.backend().is_native), reason="the outcomes are known for one release"
)

QUICK_CASES_PER_RULE = 1

NOT_REFUSED_BY_US = {
    "borrowed-memory",  # under `raise` the array or buffer is pinned, and itself refuses to be resized
    "borrowed-memory-pinned",
    "dropped-message",  # the fault lies in a handle's death, where there is no call to refuse
}


def cases(*kinds, quick=QUICK_CASES_PER_RULE):
    seen, chosen = Counter(), []
    for case in (case for case in all_cases() if case.kind in kinds):
        seen[case.kind, case.rules] += 1
        is_slow = case.slow or case.hangs or case.family == "compiled" or seen[case.kind, case.rules] > quick
        chosen.append(pytest.param(case, marks=[pytest.mark.slow] * is_slow, id=str(case)))
    return chosen


@contextmanager
def reporting_to(folder):
    os.environ["SAFETENSOROPS_REPORT"] = str(folder)
    yield


@pytest.fixture
def run(case, tmp_path_factory):
    """Runs the case, and returns its ending and its findings. These come from a report, which outlives a crash."""
    if not case.needs:
        pytest.skip("this torch lacks a feature that the program uses")
    if reason := next(filter(None, map(engine.why_inactive, case.rules)), None):
        pytest.skip(reason)

    def run(policy, **options):
        folder, report = tmp_path_factory.mktemp("report"), Report()
        options = {"policy": policy, "strict": any(engine.RULES[rule].strict for rule in case.rules), **options}
        ending = isolated(
            case.function, options, seconds=5 if case.hangs else 120, around=partial(reporting_to, folder)
        )
        assert not ending.bugs
        report.read(folder)
        return ending, report.merged()

    return run


def rules_of(findings):
    return {entry.finding.rule for entry in findings}


def rules_that_refused(findings):
    """A case may catch the error, but the report still tells."""
    return rules_of(entry for entry in findings if entry.verdict.refused)


@pytest.mark.parametrize("case", cases("repaired"))
def test_without_repairs_the_outcome_is_plain_torchs(case, run):
    plain = isolated(case.function, seconds=2 if case.hangs else 120)
    ending, findings = run("log", repair=False)
    # Whether a use of foreign memory crashes, or gives wrong values or by luck the right ones, depends on the heap.
    alike = {"crash", "wrong", "ok"} if case.latent else {"crash", "wrong"}
    assert ending.outcome == plain.outcome or {ending.outcome, plain.outcome} <= alike, ending.detail
    assert not any(entry.finding.repaired for entry in findings)
    if not rules_of(findings) >= set(case.rules):
        assert not rules_of(run("log")[1]) & set(case.rules), "the repair makes a finding, but the fault does not"


@pytest.mark.parametrize("case", cases("repaired", quick=0))
def test_without_repairs_raise_refuses_what_log_reports(case, run):
    reported, refused = rules_of(run("log", repair=False)[1]), rules_that_refused(run("raise", repair=False)[1])
    assert reported & set(case.rules) - NOT_REFUSED_BY_US <= refused <= reported


@pytest.mark.parametrize("repair", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", cases("refused"))
def test_what_raise_refuses_log_reports(case, run, repair):
    """test_cases.py shows that `raise` refuses it."""
    ending, findings = run("log", repair=repair)
    assert rules_of(findings) >= set(case.rules), ending.detail


@pytest.mark.parametrize("case", cases("noticed"))
def test_what_the_strict_tier_refuses_log_reports(case, run):
    reported = rules_of(run("log", strict=True, repair=False)[1])
    assert reported and reported >= rules_that_refused(run("raise", strict=True)[1])


@pytest.mark.parametrize("case", cases("lookalike", quick=0))
def test_correct_program_passes_a_trial(case, run):
    ending, findings = run("log", repair=False)
    assert ending.outcome == "ok", ending.detail
    # One of that case's calls does overlap, which is reported before autograd rejects the call for another reason.
    assert not findings or case.strict_refuses or str(case) == "overlap.torch_refuses_what_it_sees_itself"
