"""What the catalogue of cases cannot say about the memory rules: policies, places, and leaving nothing behind."""

import ctypes
import mmap
import tempfile
from functools import partial

import pytest
import torch
from torch import nn

import safetensorops
from safetensorops import UnsafeOperationError, _hooks
from safetensorops._compat import storages
from safetensorops._runtime import engine
from tests.cases import BIG, free
from tests.cases.autograd import (
    FUSES_ON_CPU,
    SHOWS_SAVED_TENSORS,
    parameter_grown_while_an_old_loss_lives,
    step,
    threes,
)
from tests.cases.freed_storage import HAS_MARKS
from tests.isolation import isolated

needs_marks = pytest.mark.skipif(not (HAS_MARKS and storages.OBJECTS_ARE_HELD), reason="no marks on this torch")


def test_use_after_free_names_both_lines():
    t = torch.ones(4)
    with safetensorops.guard(), pytest.raises(UnsafeOperationError) as refusal:
        t.untyped_storage().resize_(0)
        t.sum()
    finding = refusal.value.finding
    assert (finding.file, finding.cause) == (__file__, f"{__file__}:{finding.line - 1}")


def cause_after_many_frees(release):
    t = torch.ones(4)
    with safetensorops.guard():
        for _ in range(10):
            release(t)
            t.untyped_storage().resize_(16)
            assert t.fill_(1).sum() == 4
        release(t)
        with pytest.raises(UnsafeOperationError) as refusal:
            t.sum()
    return refusal.value.finding.cause


def test_the_cause_is_the_latest_of_many_frees():
    earlier, latest = (compile("t.untyped_storage().resize_(0)", name, "exec") for name in ("earlier.py", "latest.py"))
    codes = iter([earlier] * 10 + [latest])
    assert cause_after_many_frees(lambda t: exec(next(codes), {"t": t})) == "latest.py:1"


def test_the_cause_of_a_routine_free_by_fsdp_is_the_line_that_called_it():
    fsdp = pytest.importorskip("torch.distributed.fsdp._fully_shard._fsdp_param")
    assert cause_after_many_frees(fsdp.free_storage).startswith(f"{__file__}:")


def test_a_storage_freed_in_one_scope_is_known_in_the_next():
    t = torch.ones(4)
    safetensorops.guard(free)(t)
    with pytest.raises(UnsafeOperationError):
        safetensorops.guard(lambda: t + 1)()


@pytest.mark.core
def test_a_stale_gradient_shape_is_refused_in_backward():
    with safetensorops.guard(), pytest.raises(UnsafeOperationError, match="stale-gradient-shape"):
        parameter_grown_while_an_old_loss_lives()


@pytest.mark.core
def test_a_failed_resize_is_undone_and_recorded_under_log():
    t = torch.arange(4.0)
    with safetensorops.guard("log") as found, pytest.raises(RuntimeError):
        t.resize_(-1, 2)
    assert t.tolist() == [0, 1, 2, 3]
    assert [(finding.rule, finding.repaired) for finding in found] == [("invalid-size", False), ("failed-resize", True)]


@pytest.mark.core
def test_a_failed_resize_keeps_the_graph_usable():
    saved, x = torch.frombuffer(bytearray(16), dtype=torch.float32), torch.ones(4, requires_grad=True)
    loss = (saved * x).sum()
    with safetensorops.guard(), pytest.raises(RuntimeError, match="not resizable"):
        saved.resize_(1000)
    loss.backward()
    assert x.grad.tolist() == [0] * 4


@pytest.mark.core
@pytest.mark.parametrize(("policy", "is_pinned"), [("raise", True), ("log", False)])
def test_only_the_raise_policy_pins(policy, is_pinned):
    weight, source = nn.Parameter(torch.zeros(2)), bytearray(8)
    with safetensorops.guard(policy):
        weight.data = torch.frombuffer(source, dtype=torch.float32)
    if is_pinned:
        with pytest.raises(BufferError):
            source.clear()
    else:
        source.clear()
    assert len(source) == (8 if is_pinned else 0)


@pytest.mark.skipif(engine.why_inactive("live-export") is not None, reason="no notice of a storage's death")
def test_a_pin_goes_with_the_memory():
    weight, source = nn.Parameter(torch.zeros(2)), bytearray(8)
    with safetensorops.guard(strict=True):
        weight.data = torch.frombuffer(source, dtype=torch.float32)
        weight.data = torch.zeros(2)
        source.clear()
    assert not source


def scripted(expression):
    return torch.jit.CompilationUnit(f"def call(x):\n  return {expression}\n").call


def sum_through_torchscript():
    t = torch.ones(2000)
    total = scripted("x.sum()")
    free(t)
    total(t)


@needs_marks
def test_a_mark_stops_callers_that_python_cannot_see():
    assert isolated(sum_through_torchscript, {}).outcome == "crash"
    ending = isolated(sum_through_torchscript, {"strict": True, "rules": {"cpp-callers": "off"}})
    assert ending.outcome == "raised" and "Cannot access data pointer" in ending.detail


def marks_come_and_go():
    t = torch.ones(4)
    with safetensorops.guard(strict=True):
        free(t)
        torch.ops.inductor.resize_storage_bytes_(t, 16)
        torch.ops.aten.zero_(t)
        free(t)
    assert t.untyped_storage().data_ptr() == 0 and not t.is_shared()
    torch.ops.aten.resize_(t, [8])
    with safetensorops.guard("log", strict=True):
        free(t)
        torch.ops.aten.resize_(t, [16])


@needs_marks
def test_marks_go_with_regrowth_and_with_the_hooks():
    ending = isolated(marks_come_and_go)
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail


@pytest.mark.skipif(not (FUSES_ON_CPU and SHOWS_SAVED_TENSORS), reason="no fused optimizers on the CPU")
def test_an_early_fused_step_is_reported_without_a_bump_under_log():
    p = threes()
    with safetensorops.guard("log") as found:
        loss = (p * p).sum()
        step(torch.optim.SGD([p], lr=1, fused=True))
        loss.backward()
    assert p._version == 0 and [finding.rule for finding in found] == ["early-fused-step"]


def shortened():
    (tensor := torch.ones(BIG)).untyped_storage().resize_(16)
    return tensor


def read_only():
    with tempfile.TemporaryFile() as file:
        file.truncate(4 * BIG)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.float32)


def unmapped():
    with mmap.mmap(-1, 4 * BIG) as memory:
        return torch.frombuffer(memory, dtype=torch.float32)


def update(tensor):
    return tensor.add_(1).sum()


class Updating(nn.Module):
    forward = staticmethod(update)


def custom_operator(tensor):
    library = torch.library.Library("memory_routes", "DEF")
    library.define("clear(Tensor(a!) tensor) -> ()")
    library.impl("clear", lambda tensor: ctypes.memset(tensor.data_ptr(), 0, 4 * BIG) and None, "CPU")
    torch.ops.memory_routes.clear(tensor)


MEMORY_ROUTES = {
    "function": lambda tensor: torch.neg(input=torch.ones(BIG), out=tensor),
    "deprecated": lambda tensor: tensor.add_(2, torch.ones(BIG)),
    "packet": lambda tensor: torch.ops.aten.add_(tensor, 1),
    "overload": lambda tensor: torch.ops.aten.neg.out(torch.ones(BIG), out=tensor),
    "list": lambda tensor: torch._foreach_add_([torch.ones(2), tensor], 1),
    "custom operator": custom_operator,
    "export": lambda tensor: torch.export.export(Updating(), (torch.ones(BIG),)).module()(tensor),
    "script": lambda tensor: scripted("x.add_(1)")(tensor),
    "inductor": lambda tensor: [(compiled := torch.compile(update))(torch.ones(BIG)), compiled(tensor)],
}
UNSOUND = {"freed-storage": shortened, "read-only-mapping": read_only, "borrowed-memory": unmapped}


def use(rule, route):
    with safetensorops.guard(rules={"borrowed-memory-pinned": "off"}):
        MEMORY_ROUTES[route](UNSOUND[rule]())


@pytest.mark.skipif(torch.__version__ < "2.6" or not _hooks.backend().is_native, reason="it lacks some of the routes")
@pytest.mark.parametrize("rule", UNSOUND)
@pytest.mark.parametrize("route", [*[*MEMORY_ROUTES][:-1], pytest.param("inductor", marks=pytest.mark.slow)])
def test_memory_rules_hold_on_every_route(route, rule):
    ending = isolated(partial(use, rule, route), {"strict": route == "script"}, seconds=600)
    assert (ending.outcome, [finding.rule for finding in ending.findings], ending.bugs) == ("raised", [rule], ()), (
        ending
    )


@pytest.mark.skipif(not _hooks.backend().reads_layout or not storages.OBJECTS_LAST, reason="needs notice of a death")
@pytest.mark.parametrize("is_dropped_first", [False, True])
def test_log_reports_what_a_pin_would_have_refused(is_dropped_first):
    tensors, source = [torch.empty(0)], bytearray(16)
    with safetensorops.guard("log") as findings:
        tensors[0].data = torch.frombuffer(source, dtype=torch.float32)
        for clear in (tensors.clear, source.clear)[:: 1 if is_dropped_first else -1]:
            clear()
        torch.ones(1).neg()
    assert [finding.rule for finding in findings] == ["borrowed-memory"] * (not is_dropped_first)
