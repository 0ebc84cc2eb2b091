"""One name links a rule, its page and its cases. The examples on the pages are run."""

import os
import re
import time
from functools import partial

import pytest
import torch

import safetensorops
from safetensorops import _hooks
from safetensorops._runtime import engine
from tests import rule_pages
from tests.cases import all_cases
from tests.compiler_watch import COMPLAINT, no_frame_of_ours_compiled
from tests.isolation import ROOT, isolated
from tests.ranks import on_two_ranks
from tests.release import IS_THE_TESTED_RELEASE

PAGES = ROOT / "docs" / "rules"
by_rule = pytest.mark.parametrize("name", rule_pages.RULES)


def example(name, heading):
    """The code under a heading. A fence that reads `python device` needs an accelerator and runs elsewhere."""
    match = re.search(rf"^## {heading}\n.*?^```python( device| slow)?\n(.*?)^```", page(name), re.M | re.S)
    assert match, f"no example under '{heading}'"
    return match[2], match[1] == " device"


def page(name):
    return (PAGES / f"{name}.md").read_text(encoding="utf-8")


by_example = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("```python slow" in page(name))) for name in rule_pages.RULES],
)


def run_example(source):
    exec(compile(source, "example.py", "exec"), names := {"__name__": "example"})
    if "on_each_rank" in names:
        on_two_ranks(lambda rank: on_rank(names["on_each_rank"], rank))


def on_rank(program, rank):
    """The findings that count are those of this process, which is rank 1 and comes late."""
    time.sleep(0.3 * rank)
    program(rank)


def runnable_example(name, heading):
    source, needs_device = example(name, heading)
    if reason := engine.why_inactive(name):
        pytest.skip(reason)
    if needs_device or not _hooks.backend().is_native:
        pytest.skip("it runs on the simulated device" if needs_device else "it needs the native core")
    return source


def run_in_own_tier(name, heading):
    source = runnable_example(name, heading)
    ending = isolated(partial(run_example, source), {"strict": engine.RULES[name].strict or heading == "Right"})
    has_torch_raised = torch.__version__ < "2.13" and ending.outcome == "raised" and not ending.findings
    if has_torch_raised and (heading == "Wrong" or isolated(partial(run_example, source)).outcome == "raised"):
        pytest.skip("this older torch stops the example with an error of its own")
    return ending


def test_every_page_has_a_rule():
    assert {path.stem for path in PAGES.glob("*.md")} - {"README"} == set(rule_pages.RULES)


def test_index_lists_every_rule():
    index = rule_pages.INDEX.read_text(encoding="utf-8")
    assert index == rule_pages.index_of(index), "run python -m tests.rule_pages"


@by_rule
def test_page_says_what_the_rule_says(name):
    assert page(name) == rule_pages.page_of(engine.RULES[name], page(name)), "run python -m tests.rule_pages"


@by_rule
def test_rule_has_a_hazard_and_a_lookalike(name):
    if example(name, "Wrong")[1] or engine.RULES[name].unneeded() or not engine.RULES[name].guards:
        pytest.skip("it has tests of its own: on the simulated device, with its gate forced on, or by route")
    kinds = {case.kind for case in all_cases() if name in case.rules}
    assert "lookalike" in kinds and kinds & {"refused", "repaired", "noticed"}


@by_example
def test_wrong_example_is_found(name):
    ending = run_in_own_tier(name, "Wrong")
    if "| makes the owner raise |" in page(name):
        assert (ending.outcome, isolated(partial(run_example, example(name, "Wrong")[0])).outcome) == ("raised", "ok")
        return
    if "| prevents |" in page(name):
        assert (ending.outcome, isolated(partial(run_example, example(name, "Wrong")[0])).outcome) == ("ok", "wrong")
        return
    assert ending.outcome in {"ok", "raised"}, ending.detail
    name = "attention-shapes" if name == "cpp-callers" else name  # it only widens the others
    assert [(finding.rule, finding.file) for finding in ending.findings] == [(name, "example.py")], ending.detail


@by_example
def test_right_example_is_left_alone(name):
    ending = run_in_own_tier(name, "Right")
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail


def run_with_reports(source, folder):
    os.environ["SAFETENSOROPS_REPORT"] = str(folder)
    safetensorops.install(strict=True)
    run_example(source)


@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="the compiler's protocol differs between releases")
@pytest.mark.parametrize("heading", ["Wrong", "Right"])
@by_example
def test_example_between_graphs_hands_the_compiler_no_frame_of_ours(name, heading, tmp_path):
    program = partial(run_with_reports, runnable_example(name, heading), tmp_path)
    ending = isolated(program, around=no_frame_of_ours_compiled)
    assert ending.outcome not in {"crash", "hang"} and COMPLAINT not in ending.detail, ending.detail
