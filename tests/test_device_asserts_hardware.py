"""Real device-side asserts, each in a child process of its own. The simulated device rehearses them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from safetensorops import _hooks
from tests import simdev
from tests.isolation import isolated
from tests.simdev import device as sim
from tests.simdev import rigs
from tests.standin import runtime

pytestmark = pytest.mark.skipif(not _hooks.backend().reads_layout, reason="it needs the native core")

DEVICES = [
    pytest.param("cuda", marks=pytest.mark.skipif(not rigs.is_present("cuda"), reason="there is no cuda device")),
    pytest.param("sim", id="sim-as-cuda", marks=simdev.needed),
]

# The rule, and a call that trips an assert if the last of its three values is 50, and not if it is 1.
HAZARDS = {
    "token": ("device-indices", lambda ids, table: F.embedding(ids, table)),
    "label": ("device-indices", lambda ids, table: F.cross_entropy(table, ids)),
    "subscript": ("device-indices", lambda ids, table: table[:, ids]),
    "computed index": ("device-values", lambda ids, table: table.gather(1, ids[None] + 1)),
    "probability": ("device-values", lambda ids, table: F.binary_cross_entropy(ids.float(), table[0])),
}


def operands(device, last):
    if device == "sim":
        sim.start()
        sim.delay_asserts()
    return torch.tensor([0, 1, last]).to(device), torch.ones(3, 3).to(device)


def lose_the_device(name, device):
    ids, table = operands(device, 50)
    with pytest.raises(RuntimeError, match="device-side assert"):
        HAZARDS[name][1](ids, table).cpu()
    with pytest.raises(RuntimeError, match="device-side assert"):
        table.sum().item()


def keep_the_device(name, device):
    ids, table = operands(device, 50)
    with pytest.raises(RuntimeError, match=r"is 5[01]"):
        HAZARDS[name][1](ids, table)
    assert HAZARDS[name][1](*operands(device, 1)).cpu().isfinite().all()


def run(program, device, options):
    if device == "sim":
        simdev.build()
    ending = isolated(partial(program, device=device), options, caps_memory=device == "sim")
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
    return [finding.rule for finding in ending.findings]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", HAZARDS)
def test_device_side_assert_is_forestalled_on_hardware(name, device):
    rule = HAZARDS[name][0]
    run(partial(lose_the_device, name), device, None)
    assert run(partial(keep_the_device, name), device, {"strict": rule == "device-values"}) == [rule]


def step_without_waiting(device):
    table, batch = torch.ones(3, 3, device=device), torch.tensor([0, -100, 2]).pin_memory()
    torch.cuda.set_sync_debug_mode("error")
    labels = batch.to(device, non_blocking=True)
    F.cross_entropy(F.embedding(torch.arange(3, device=device), table), labels)
    with pytest.raises(RuntimeError, match="synchronizing"):  # which shows that this test can tell
        labels.cpu()


ON_THE_STANDIN = pytest.param("cuda", id="standin", marks=runtime.needed)


@pytest.mark.parametrize("device", [DEVICES[0], ON_THE_STANDIN])
def test_correct_indices_cause_no_wait_on_hardware(device):
    assert run(step_without_waiting, device, {}) == []


def subscript_a_fresh_device(device):
    """Nothing has been copied, and the guards were on before the device started."""
    if device == "sim":
        sim.start()
    with pytest.raises(IndexError):
        torch.zeros(3, device=device)[[0, 3]]


@pytest.mark.parametrize("device", [*DEVICES, ON_THE_STANDIN])
def test_start_of_a_device_is_noticed_on_hardware(device):
    assert run(subscript_a_fresh_device, device, {}) == ["device-indices"]
