"""What is recorded, and how the user is told."""

import copy
import logging
import pickle
import warnings
from contextlib import suppress
from dataclasses import FrozenInstanceError

import pytest
import torch

import safetensorops
from safetensorops import UnsafeOperationError, UnsafeOperationWarning
from safetensorops._findings import FindingLog, reporting

pytestmark = pytest.mark.core


def unsafe(size=-5):
    torch.nn.AdaptiveAvgPool2d((size, 7))


UNSAFE_LINE = unsafe.__code__.co_firstlineno + 1


def unsafe_in(file, module="generated"):
    exec(compile("torch.nn.AdaptiveAvgPool2d(-5)", file, "exec"), {"torch": torch, "__name__": module})


def test_repeats_are_counted_and_logged_once(caplog):
    safetensorops.install("log")
    for size in (-1, -2, -3):
        unsafe(size)
    (finding,) = safetensorops.findings()
    assert (finding.rule, finding.file, finding.line, finding.count) == ("pool-arguments", __file__, UNSAFE_LINE, 3)
    (record,) = (record for record in caplog.records if "[pool-arguments]" in record.message)
    assert (record.name, record.levelno) == ("safetensorops", logging.WARNING)


def test_warning_is_shown_once_at_the_users_line():
    safetensorops.install("warn")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        for size in (-1, -2, -3):
            unsafe(size)
    assert [(w.category, w.filename, w.lineno) for w in seen] == [(UnsafeOperationWarning, __file__, UNSAFE_LINE)]


def test_endless_places_take_bounded_room_and_are_still_counted(caplog):
    safetensorops.install("log")
    limit = FindingLog.PLACES_PER_RULE
    for number in range(limit + 50):
        unsafe_in(f"cell{number}.py")
    *placed, rest = safetensorops.findings()
    assert len(placed) == limit and (rest.file, rest.count) == ("<other places>", 50)
    assert f"cell{limit}.py:1" in rest.message
    assert caplog.text.count("[pool-arguments]") == limit + 1


def test_repair_is_recorded_and_does_not_hide_a_refusal_on_its_line():
    safetensorops.install()
    borrowed = torch.frombuffer(bytearray(4), dtype=torch.uint8)
    for tensor in (borrowed, borrowed[:1].expand(64)):
        with suppress(RuntimeError):
            tensor.resize_(64, memory_format=torch.contiguous_format)
    repair, refusal = safetensorops.findings()
    assert (repair.rule, repair.line) == (refusal.rule, refusal.line)
    assert repair.repaired and not refusal.repaired


@pytest.mark.parametrize(("module", "file"), [("torch.nn.utils", "utils.py"), ("copy", copy.__file__)])
def test_place_is_beyond_torch_and_the_standard_library(module, file):
    safetensorops.install("log")
    unsafe_in(file, module)
    (finding,) = safetensorops.findings()
    assert (finding.file, finding.line) == (__file__, unsafe_in.__code__.co_firstlineno + 1)


def test_users_module_may_share_a_standard_name():
    safetensorops.install("log")
    unsafe_in("/project/profile.py", module="profile")
    assert safetensorops.findings()[0].file == "/project/profile.py"


def test_error_survives_pickling():
    safetensorops.install()
    with pytest.raises(UnsafeOperationError) as caught:
        unsafe()
    again = pickle.loads(pickle.dumps(caught.value))
    assert (type(again), str(again), again.finding) == (caught.type, str(caught.value), caught.value.finding)
    with pytest.raises(FrozenInstanceError):
        again.finding.line = 0


def test_error_crosses_from_a_loader_worker():
    safetensorops.install()
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: unsafe())
    loader.multiprocessing_context = "fork"
    batches = iter(loader)
    with pytest.raises(UnsafeOperationError, match=rf"(?s)\[pool-arguments\].*at: .*:{UNSAFE_LINE}\n.*remedy"):
        next(batches)
    assert not list(batches)  # which also ends the worker


@pytest.mark.parametrize("policy", ["raise", "warn", "log"])
def test_names_stay_text(policy, caplog, recwarn):
    name = "head\x1b[2J\nERROR forged\u2028%s"
    source = (
        "reporting.report('invalid-size', name, name, name, cause=name, error=error, after_check=lambda run: run())"
    )
    variables = {"reporting": reporting, "name": name, "error": safetensorops.UnsafeOperationError}
    try:
        with safetensorops.guard(policy) as found:
            exec(compile(source, name, "exec"), variables)
        (text,) = [*caplog.messages[-1:] * (policy == "log"), *(f"{each.filename}: {each.message}" for each in recwarn)]
    except safetensorops.UnsafeOperationError as error:
        text = str(error)
    assert len(text.splitlines()) == 4 and "\x1b" not in text and r"head\x1b[2J\nERROR forged\u2028%s" in text
    assert found[0].message == name
