"""The boundary sweep finds planted faults, blames the right call, and notices what guards must not do."""

import ctypes
import os
import sys

import pytest
import torch

from tests.isolation import ROOT, isolated, python
from tests.sweep.calls import Call
from tests.sweep.changes import changes_of
from tests.sweep.passes import sweep
from tests.sweep.summary import BUG, FALSE_REFUSAL, LOST_TYPE, complaint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sweep reads /proc")


def careless_kernel(tensor, count):
    """Reads three elements whatever the size, aborts on a count of 0 and spins on -1."""
    if tensor is None or tensor.dtype is not torch.int8 or count > 100:
        raise ValueError("a clean error")
    ctypes.memmove(ctypes.create_string_buffer(3), tensor.data_ptr(), 3)
    if count == 0:
        os.abort()
    while count == -1:
        pass


def find_planted_faults():
    endings = sweep({"sample": Call(careless_kernel, (torch.ones(3, dtype=torch.int8),), {"count": 5})})
    deaths = {name: ending["why"] for name, ending in endings.items() if ending["end"] in ("crash", "hang")}
    assert deaths == {
        **{f"sample: arg0 shape {shape}": "SIGSEGV" for shape in ([], [0], [1], [2])},
        "sample: count 0": "SIGABRT",
        "sample: count -1": "SIGPROF",
    }
    assert endings["sample: arg0 shape [2]"]["call"] == "int8[2]=[1,1], count=5"
    assert endings["sample: arg0 shape [4]"] == endings["sample: nothing changed"] == {"end": "ok"}
    assert endings["sample: arg0 None"]["types"] == ["ValueError"]
    assert "sample: count 6" not in endings, "an argument that has caused a hang is spared"


def test_planted_faults_are_found():
    ending = isolated(find_planted_faults)
    assert ending.outcome == "ok", ending.detail


def test_each_change_touches_one_argument():
    call = Call(None, (torch.rand(2, 3), [1, 2], 0.5), {"index": torch.arange(3), "flag": True})
    before = [*call.args, *call.kwargs.values()]
    _, *changes = changes_of(call)
    assert len({(change.argument, change.label) for change in changes}) == len(changes) > 50
    for change in changes:
        changed = change.make()
        after = [*changed.args, *changed.kwargs.values()]
        assert sum(new is not old for new, old in zip(after, before, strict=True)) == 1, change.label


OK, CRASH = {"end": "ok"}, {"end": "crash"}
VALUE_ERROR = {"end": "raised", "types": ["ValueError"]}
REFUSAL = {"end": "refused", "types": ["UnsafeOperationError", "RuntimeError"]}


@pytest.mark.parametrize(
    ("plain", "guarded", "expected"),
    [
        (OK, OK, None),
        (CRASH, REFUSAL, None),
        ({"end": "raised", "types": ["RuntimeError"]}, REFUSAL, None),
        (OK, REFUSAL, FALSE_REFUSAL),
        (OK, VALUE_ERROR, FALSE_REFUSAL),
        (VALUE_ERROR, REFUSAL, LOST_TYPE),
        (OK, {"end": "ok", "bugs": {"some-rule": "KeyError()"}}, BUG),
    ],
)
def test_complaints(plain, guarded, expected):
    assert complaint(plain, guarded) == expected


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases have other faults")
def test_command_counts_deaths_without_and_with_the_guards(tmp_path):
    pytest.importorskip("expecttest")
    done = python("-m", "tests.sweep", "-k", "^(abs|linalg.lstsq)$", "--results", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    header, plain, guarded = (line.split() for line in done.stdout.splitlines()[-3:])
    plain, guarded = (dict(zip(header, map(int, row[1:]), strict=True)) for row in (plain, guarded))
    assert plain["calls"] == guarded["calls"] > 500
    assert plain["crash"] > guarded["crash"] == 0
