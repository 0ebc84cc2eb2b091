"""What holds for all guards of kernel arguments: ordinary calls run no Python, and odd tensors pass untouched."""

import pickle
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch._subclasses import FakeTensorMode
from torch.nn.utils import rnn
from torch.utils._python_dispatch import TorchDispatchMode

import safetensorops
from safetensorops import _hooks
from safetensorops._compat import dynamo, switches
from safetensorops._operators import dispatcher
from tests import simdev
from tests.isolation import isolated
from tests.simdev import rigs
from tests.test_rule_pages import example

pytestmark = pytest.mark.skipif(not _hooks.backend().reads_layout, reason="these guards need the native core")


def on_ones(function, *size):
    return partial(function, torch.ones(size))


ORDINARY = {
    "max pool": lambda: on_ones(lambda x: F.max_pool2d(x, 3, (2, 2), 1), 1, 2, 8, 8),
    "average pools": lambda: on_ones(lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(x, 2), 1), 1, 2, 8, 8),
    "division": lambda: partial(lambda a, b: (a / b, a // 2, a % b, a.div(b, rounding_mode="trunc")), *tensor([-7, 2])),
    "padding": lambda: on_ones(lambda x: (F.pad(x, (-1, 2)), F.pad(x, (1, 1), "circular")), 1, 2, 8),
    "fold": lambda: on_ones(lambda x: F.fold(F.unfold(x, 3, padding=1), 8, 3, padding=1), 1, 2, 8, 8),
    "attention": lambda: on_ones(lambda x: F.scaled_dot_product_attention(x, x, x), 1, 2, 4, 8),
    "lstm": lambda: on_ones(nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True), 2, 4, 3),
    "gru": lambda: on_ones(nn.GRU(3, 5, bias=False), 2, 4, 3),
    "cell": lambda: on_ones(nn.LSTMCell(3, 5), 3),
    "weight norm": lambda: on_ones(nn.utils.weight_norm(nn.Linear(3, 5)), 3),
    "ctc": lambda: partial(F.ctc_loss, torch.ones(4, 1, 3), tensor([[1, 2]]), [4], [2]),
    "bag": lambda: partial(F.embedding_bag, tensor([1, 0]), torch.ones(2, 3), tensor([0, 1, 1])),
    "repeats": lambda: partial(
        lambda x, n: (x.repeat_interleave(2), x.repeat_interleave(n)), tensor([-1]), tensor([3])
    ),
    "packing": lambda: partial(rnn.pack_padded_sequence, torch.ones(2, 3), tensor([3, 1]), batch_first=True),
    "grid": lambda: on_ones(lambda x: F.grid_sample(x, x, align_corners=True), 1, 2, 2, 2),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_call_runs_no_check_the_second_time(name):
    call, modules = ORDINARY[name](), set()
    with safetensorops.guard():
        call()
        sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
        try:
            call()
        finally:
            sys.setprofile(None)
    if dispatcher.KERNELS_STAY:  # from the strict tier of other tests, with the wrapper that pauses the compiler
        modules -= {dispatcher.__name__, dynamo.__name__, switches.__name__}
    assert modules and not {module for module in modules if module.startswith("safetensorops")}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("length", [3, 100_000])
@pytest.mark.parametrize("view", [slice(None), slice(1, None), slice(1, None, 2)])
def test_scan_in_c_misses_nothing(dtype, length, view):
    offsets = torch.zeros(2 * length, dtype=dtype)[view]
    offsets[-2] = 1
    with safetensorops.guard(), pytest.raises(safetensorops.UnsafeOperationError, match="bag-offsets"):
        F.embedding_bag(torch.zeros(1, dtype=dtype), torch.ones(1, 1), offsets)


def read_values():
    """Sound calls whose checks look at values."""
    F.ctc_loss(torch.ones(4, 1, 3), tensor([[1, -1]]), [4], [1])
    torch.div(tensor([4]), tensor([-1]), rounding_mode="trunc")
    torch.linalg.eigvals(torch.eye(2))
    torch.linalg.ldl_solve(torch.eye(2), tensor([1, 2], dtype=torch.int32), torch.eye(2))
    torch.segment_reduce(torch.ones(3), "sum", offsets=tensor([0, 2]))
    torch.sparse_coo_tensor(tensor([[1]]), torch.ones(1), (2,))
    image = torch.ones(1, 2, 2, 2, requires_grad=True)
    F.grid_sample(image, image, padding_mode="border", align_corners=True).sum().backward()
    F.max_pool2d(image, 2, return_indices=True)[0].sum().backward()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_mode_sees_no_op_of_a_check():
    with Recorder() as plain:
        read_values()
    with safetensorops.guard(strict=True), Recorder() as guarded:
        read_values()
    assert guarded.seen == plain.seen


@pytest.mark.parametrize("context", [FakeTensorMode, partial(torch.device, "meta")], ids=["fake", "meta"])
def test_tensors_without_values_pass(context):
    with safetensorops.guard(strict=True) as found, context():
        counts = torch.empty(2, dtype=torch.int64)
        assert torch.div(counts, counts, rounding_mode="trunc").shape == (2,)
        if torch.__version__ >= "2.1":  # which can run these two without values
            assert torch.repeat_interleave(counts, output_size=3).shape == (3,)
            assert torch.linalg.eigvals(torch.empty(2, 2)).shape == (2,)
        F.max_pool1d(torch.empty(1, 1, 2, requires_grad=True), 2, 1, 1, 2).sum().backward()
    assert not found


def lstm_without_a_cell_state():
    weights = list(torch.nn.LSTM(3, 4).parameters())
    torch.lstm(torch.ones(5, 2, 3), [torch.ones(1, 2, 4), torch.ones(0, 2, 4)], weights, True, 1, 0, True, False, False)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: torch.linalg.eigvals(torch.full((3, 3), torch.nan)), torch.linalg.LinAlgError),
        (lstm_without_a_cell_state, IndexError),
        (lambda: F.pad(torch.ones(1, 3, 4, 4, 1), [-1, 1, -2, 1], "circular"), NotImplementedError),
    ],
)
def test_error_that_torch_can_raise_for_the_call_is_still_caught(call, error):
    with safetensorops.guard(), pytest.raises(error) as caught:
        call()
    assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type


def test_transformed_tensors_pass():
    with safetensorops.guard(strict=True) as found:
        halves = torch.vmap(partial(torch.div, rounding_mode="trunc"))(tensor([4, 6]), tensor([-2, -1]))
        gradient = torch.func.grad(lambda x: F.max_pool1d(x, 2, 1, 1, 2).sum())(torch.ones(1, 1, 2))
    assert (halves.tolist(), gradient.sum(), list(found)) == ([-2, -6], 2, [])


BACKWARD_OFFSETS = """
import torch
operands = torch.ones(8, 4).double(), torch.arange(5), torch.tensor([0, 4, 2])
torch.embedding_bag(*(operand.to(device) for operand in operands))
"""


def run_on_device(source):
    with rigs.using("sim"):
        exec(source, {"device": "sim"})


@simdev.needed
@pytest.mark.parametrize(
    ("source", "rule"),
    [
        (example("device-values", "Wrong")[0], "device-values"),
        (example("device-values", "Right")[0], None),
        (BACKWARD_OFFSETS, "device-values"),
    ],
    ids=["wrong", "right", "offsets"],
)
def test_strict_tier_reads_values_on_a_device(source, rule):
    simdev.build()
    ending = isolated(partial(run_on_device, source), {"strict": True})
    assert (ending.outcome, ending.refused_by, ending.bugs) == ("raised" if rule else "ok", rule, ()), ending.detail


@simdev.needed
@pytest.mark.parametrize("options", [{}, {"strict": True, "rules": {"bag-offsets": "off"}}], ids=["default", "off"])
def test_values_on_a_device_are_otherwise_not_read(options):
    simdev.build()
    ending = isolated(partial(run_on_device, BACKWARD_OFFSETS), options)
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail


def test_misaligned_operand_is_refused_without_repairs():
    operand = torch.frombuffer(bytearray(64), dtype=torch.complex128, count=2, offset=3)
    with safetensorops.guard(repair=False), pytest.raises(safetensorops.UnsafeOperationError, match="misaligned"):
        operand * operand
