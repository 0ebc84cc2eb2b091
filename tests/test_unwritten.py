"""The default rule on unwritten parameters, which makes findings and never raises."""

import importlib.util
import inspect
from functools import partial

import pytest
import torch
from torch import nn

import safetensorops
from safetensorops._compat import storages
from safetensorops._guards.memory import unwritten
from tests.cases.unwritten import Rotary, emptied, loaded
from tests.isolation import isolated
from tests.simdev import device as sim
from tests.simdev.child import on_simulated_device
from tests.workloads import loading


def named():
    """What the findings name, each with its count."""
    assert all(each.rule == "unwritten-parameter" and not each.repaired for each in safetensorops.findings())
    return [(each.message.split(" written ")[1].split(" since ")[0], each.count) for each in safetensorops.findings()]


def test_the_first_use_names_the_layer_and_the_line_that_emptied_it():
    safetensorops.install()
    layer, line = nn.utils.skip_init(nn.Linear, 4, 4), inspect.currentframe().f_lineno
    for _ in range(3):
        layer(torch.ones(4))
    (finding,) = safetensorops.findings()
    assert (finding.line, finding.cause) == (line + 2, f"{__file__}:{line}")
    assert named() == [("Linear.weight or Linear.bias", 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_cast_is_as_empty_as_its_source(dtype):
    if dtype is torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this torch has no such product on the CPU")
    safetensorops.install()
    loaded(emptied().to(dtype))(torch.ones(4, dtype=dtype))
    assert named() == [("Rotary.rates", 1)]


@pytest.mark.parametrize("values", [torch.arange(3), torch.arange(1000), torch.ones(8, 8, dtype=torch.bool)])
def test_buffers_of_integers_and_masks(values):
    safetensorops.install()
    module = nn.Module()
    module.register_buffer("table", values)
    module.to_empty(device="cpu").table.sum()
    assert named() == [("Module.table", 1)]


def test_a_tie_that_to_empty_has_broken():
    safetensorops.install()
    model = nn.Sequential(nn.Embedding(9, 4, device="meta"), nn.Linear(4, 9, bias=False, device="meta"))
    model[1].weight = model[0].weight
    nn.init.normal_(model.to_empty(device="cpu")[0].weight)
    model(torch.tensor([5]))
    assert named() == [("Sequential.1.weight", 1)]


def test_a_row_from_the_middle_of_a_table():
    safetensorops.install()
    emptied(nn.Embedding, 900, 4).weight[400].sum()
    assert named() == [("Embedding.weight", 1)]


def test_running_statistics_that_were_left_out():
    safetensorops.install()
    norm = emptied(nn.BatchNorm1d, 4).eval()
    norm.load_state_dict({"weight": torch.ones(4), "bias": torch.ones(4)}, strict=False)
    norm(torch.ones(2, 4))
    assert named() == [("BatchNorm1d.running_mean or BatchNorm1d.running_var", 1)]


def test_a_write_while_the_guards_are_off_counts():
    with safetensorops.guard():
        model = emptied()
    loaded(model)
    with safetensorops.guard():
        model(torch.ones(4))
    assert named() == [("Rotary.rates", 1)]


@pytest.mark.skipif(not storages.OBJECTS_LAST, reason="this torch gives no notice when a storage dies")
@pytest.mark.parametrize("strict", [False, True])
def test_nothing_is_watched_once_everything_is_written(strict):
    safetensorops.install(strict=strict)
    before = len(unwritten._fresh.addresses)
    model = emptied().double()
    assert len(unwritten._fresh.addresses) == before + 3
    loaded(model).rates.zero_()
    assert len(unwritten._fresh.addresses) == before and not len(unwritten._emptying)


def test_a_failed_to_empty_leaves_nothing_behind():
    safetensorops.install()
    with pytest.raises(RuntimeError):
        Rotary().to_empty(device="no such device")
    assert not len(unwritten._emptying)


def test_a_refusal_leaves_the_memory_watched():
    safetensorops.install(strict=True)
    model = loaded(emptied())
    for _ in range(2):
        with pytest.raises(safetensorops.UnsafeOperationError, match=r"Rotary\.rates"):
            model(torch.ones(4))


@on_simulated_device
def test_a_device_is_not_waited_for():
    safetensorops.install()
    missing, moved = emptied(device="sim"), emptied().to("sim")
    copied, pointed_at = emptied(device="sim"), emptied(device="sim")
    copied.rates.copy_(torch.ones(1000))
    pointed_at.rates.data_ptr()
    before = sim.state.waits, sim.state.readbacks
    for model in missing, moved, copied, pointed_at:
        model.rates.add_(1)
    assert named() == [("Rotary.rates", 2)] and (sim.state.waits, sim.state.readbacks) == before


def needing(program, *modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    return pytest.param(program, marks=pytest.mark.skipif(bool(missing), reason=f"needs {missing}"))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        needing(loading.from_pretrained, "transformers", "accelerate"),
        needing(loading.dispatched_by_accelerate, "transformers", "accelerate"),
        loading.distributed_checkpoint,
        loading.broadcast_from_rank_zero,
    ],
)
def test_loaders_make_no_finding(program, strict, tmp_path):
    ending = isolated(partial(program, tmp_path), {"strict": strict}, seconds=600)
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail


@pytest.mark.slow
def test_a_shard_that_was_left_out_is_found(tmp_path):
    ending = isolated(partial(loading.shard_left_out, tmp_path), {})
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
