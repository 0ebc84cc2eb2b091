"""The boundary sweep finds planted faults, blames the right call, and notices what guards must not do."""

import ctypes
import os
import sys

import pytest
import torch

from tests.cases import all_cases
from tests.isolation import ROOT, isolated, python
from tests.release import IS_THE_TESTED_RELEASE
from tests.sweep.calls import Call
from tests.sweep.changes import Change, both, single_changes
from tests.sweep.passes import sweep
from tests.sweep.plan import Plan
from tests.sweep.recording import Recorder
from tests.sweep.settled import FAULTS_OF_TORCH, SETTLED
from tests.sweep.summary import BUG, FALSE_REFUSAL, LOST_TYPE, complaint
from tests.test_torchvision import HAZARDS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sweep reads /proc")
on_this_release = pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="others have other faults")


def careless_kernel(tensor, count):
    """Reads three elements whatever the size, aborts on a count of 0 and spins on -1."""
    if tensor is None or tensor.dtype is not torch.int8 or not tensor.is_contiguous() or count > 100:
        raise ValueError("a clean error")
    ctypes.memmove(ctypes.create_string_buffer(3), tensor.data_ptr(), 3)
    if count == 0:
        os.abort()
    while count == -1:
        pass


class PlantedPlan:
    operator = "planted::careless"

    def candidates(self):
        call = Call(self.operator, {"tensor": torch.ones(3, dtype=torch.int8), "count": 5})
        return {"sample": Change((), "", lambda: call)}

    def changes(self, samples):
        return {change.label: change for change in single_changes(samples["sample"])}


def find_planted_faults():
    library = torch.library.Library("planted", "DEF")
    library.impl(
        library.define("careless(Tensor? tensor, int count) -> ()"), careless_kernel, "CompositeExplicitAutograd"
    )
    endings = sweep([PlantedPlan()])[PlantedPlan.operator]
    deaths = {name: ending["why"] for name, ending in endings.items() if ending["end"] in ("crash", "hang")}
    assert deaths == {
        **{f"tensor shape {shape}": "SIGSEGV" for shape in ([], [0], [1], [2])},
        "count 0": "SIGABRT",
        "count -1": "SIGPROF",
    }
    assert endings["tensor shape [2]"]["call"] == "planted::careless(tensor=int8[2]=[1,1], count=5)"
    assert endings["tensor shape [2, 3]"] == endings["sample"] == {"end": "ok"}
    assert endings["tensor None"]["types"] == ["ValueError"]
    assert "count 6" not in endings, "an argument that has caused a hang is spared"


def test_planted_faults_are_found():
    ending = isolated(find_planted_faults)
    assert ending.outcome == "ok", ending.detail


def test_a_change_touches_the_arguments_that_it_names():
    call = Call("", {"self": torch.rand(2, 3), "size": [1, 2], "p": 0.5, "index": torch.arange(3), "flag": True})
    changes = list(single_changes(call))
    assert len({change.label for change in changes}) == len(changes) > 50
    for change in (*changes, both(changes[1], changes[-1])):
        changed = change.make().arguments
        assert tuple(name for name, old in call.arguments.items() if changed[name] is not old) == change.arguments


@on_this_release
def test_recorder_sees_backward_and_inside_composites():
    image = torch.rand(1, 1, 3, 3, dtype=torch.float64, requires_grad=True)
    with Recorder() as recorder:
        torch.conv2d(image, torch.ones(1, 1, 2, 2, dtype=torch.float64)).sum().backward()
    assert recorder.calls["aten::convolution_backward"][0]["grad_output"].shape == (1, 1, 2, 2)
    assert recorder.calls["aten::_slow_conv2d_forward"][0]["kernel_size"] == [2, 2]


def test_guesses_follow_the_seed(tmp_path):
    def guesses(seed):
        return [str(change.make()) for change in Plan(tmp_path, "aten::unfold", seed, 5).candidates().values()]

    assert guesses(0) == guesses(0) != guesses(1)


OK, CRASH = {"end": "ok"}, {"end": "crash"}
VALUE_ERROR = {"end": "raised", "types": ["ValueError"]}
REFUSAL = {"end": "refused", "types": ["UnsafeOperationError", "RuntimeError"], "rule": "some-rule"}
SETTLED_REFUSAL = REFUSAL | {"rule": "operand-shapes"}
CHANGED = "recorded 3: dim 0"


@pytest.mark.parametrize(
    ("name", "plain", "guarded", "expected"),
    [
        (CHANGED, OK, OK, None),
        (CHANGED, CRASH, REFUSAL, None),
        (CHANGED, {"end": "raised", "types": ["RuntimeError"]}, REFUSAL, None),
        (CHANGED, OK, REFUSAL, FALSE_REFUSAL),
        (CHANGED, OK, SETTLED_REFUSAL, None),
        ("recorded 3", OK, SETTLED_REFUSAL, FALSE_REFUSAL),
        (CHANGED, OK, VALUE_ERROR, FALSE_REFUSAL),
        (CHANGED, VALUE_ERROR, REFUSAL, LOST_TYPE),
        (CHANGED, OK, {"end": "ok", "bugs": {"some-rule": "KeyError()"}}, BUG),
    ],
)
def test_complaints(name, plain, guarded, expected):
    assert complaint(name, plain, guarded) == expected


@pytest.mark.parametrize("rule", SETTLED)
def test_settled_kind_has_a_case_that_shows_its_harm(rule):
    witness = SETTLED[rule].witness
    if rule.startswith("torchvision/"):
        assert rule == f"torchvision/{HAZARDS[witness][0]}"
        return
    (case,) = (case for case in all_cases() if case.function.__name__ == witness)
    assert (case.kind, case.rules, case.latent) == ("refused", (rule,), False)


@on_this_release
@pytest.mark.parametrize("operator", FAULTS_OF_TORCH)
def test_recorded_call_may_be_refused_where_a_case_shows_that_torch_is_at_fault(operator):
    (case,) = (case for case in all_cases() if case.function.__name__ == FAULTS_OF_TORCH[operator])
    assert (case.kind, case.latent) == ("refused", False)
    assert complaint("recorded 3", OK, REFUSAL | {"rule": case.rules[0]}, operator) is None


@on_this_release
def test_command_counts_deaths_without_and_with_the_guards(tmp_path):
    options = "--sources", "--effort", "10", "-k", "^aten::(abs|_log_softmax_backward_data)$", "--results", tmp_path
    done = python("-m", "tests.sweep", *options, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    header, plain, guarded = (line.split() for line in done.stdout.splitlines()[-3:])
    plain, guarded = (dict(zip(header, map(int, row[1:]), strict=True)) for row in (plain, guarded))
    assert plain["calls"] == guarded["calls"] > 50
    assert plain["crash"] > guarded["crash"] == 0
