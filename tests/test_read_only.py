"""`safetensorops.read_only`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import safetensorops
from safetensorops import UnsafeOperationError, read_only
from safetensorops._operators.binding import Binder
from tests.core.support import needs_native
from tests.isolation import script
from tests.test_overlap import calls_of

pytestmark = needs_native


def stepping(**options):
    def step(weight):
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD([weight], 0.1, **options).step()

    return step


WRITES = {
    "view": lambda x: x.view(2, 2)[1].zero_(),
    "data": lambda x: x.data.mul_(2),
    "data assigned": lambda x: setattr(x, "data", x.data - 1),
    "set_": lambda x: x.set_(torch.zeros(4)),
    **({"swapped": lambda x: torch._C._swap_tensor_impl(x, torch.zeros(4))} if torch.__version__ >= "2.3" else {}),
    "index": lambda x: x.__setitem__(torch.tensor([1]), 5),
    "out": lambda x: torch.zeros(4, out=x),
    "ops": lambda x: torch.ops.aten.add_.Scalar(x, 1),
    "array": lambda x: torch.from_numpy(x.numpy()[2:]).zero_(),
    "dlpack": lambda x: torch.from_dlpack(x).zero_(),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "freed": lambda x: x.untyped_storage().resize_(0),
    "thread": lambda x: ThreadPoolExecutor(1).submit(x.zero_).result(),
    "optimizer": stepping(foreach=False),
    "foreach optimizer": stepping(foreach=True),
    **({"fused optimizer": stepping(fused=True)} if torch.__version__ >= "2.4" else {}),
}


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("is_installed", [False, True])
def test_change_is_refused_before_it_is_made(way, is_installed):
    if is_installed:
        safetensorops.install()
    with pytest.raises(UnsafeOperationError, match="read-only here") as caught, read_only(x := torch.ones(4)):
        WRITES[way](x)
    assert x.tolist() == [1] * 4 and caught.value.finding.cause.startswith(__file__)
    assert safetensorops.is_installed() == is_installed
    x.add_(1)


def test_finding_names_the_parameter_and_both_lines():
    model, line = nn.Sequential(nn.Linear(2, 2)), sys._getframe().f_lineno
    with safetensorops.guard("log") as findings, read_only(model):
        nn.init.zeros_(model[0].bias)
    ((message, at, cause),) = [(each.message, each.line, each.cause) for each in findings]
    assert message.startswith("Sequential.0.bias ") and (at, cause) == (line + 2, f"{__file__}:{line + 1}")
    assert not model[0].bias.any()


def test_blocks_nest_and_can_be_entered_again():
    first, second = torch.ones(2), torch.ones(2)
    with (outer := read_only(first)):
        with read_only(first, second), outer:
            pass
        second.zero_()
        with pytest.raises(UnsafeOperationError):
            first.zero_()
    first.zero_()


def test_other_rules_stay_off_and_a_scope_inside_has_them():
    with read_only(torch.ones(1)):
        nn.MaxPool2d(0)
        with safetensorops.guard(), pytest.raises(UnsafeOperationError):
            nn.MaxPool2d(0)


def test_sparse_values_are_covered():
    with read_only(x := torch.eye(2).to_sparse()), pytest.raises(UnsafeOperationError):
        x.values().zero_()


def test_reads_and_other_writes_stay_out_of_python():
    flat = torch.ones(16)
    lent, rest = flat[:8], flat[8:]
    with read_only(lent):
        assert calls_of(Binder.bind.__code__, lambda: rest.add_(lent + lent)) == 0


def test_nothing_is_kept_afterwards(without_gc):
    with read_only(x := torch.ones(4)):
        storage = StorageWeakRef(x.untyped_storage())
    del x
    assert storage.expired()


def test_anything_else_is_refused_with_a_hint():
    with pytest.raises(TypeError, match=r"not generator; unpack"):
        read_only(nn.Linear(1, 1).parameters())


def test_kill_switch_holds():
    source = "import torch, safetensorops\nwith safetensorops.read_only(x := torch.ones(1)): print(x.zero_().item())"
    assert script(source, env={"SAFETENSOROPS": "off"}).stdout == "0.0\n"
