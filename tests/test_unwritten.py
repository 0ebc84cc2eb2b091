"""The default rule on unwritten parameters, which makes findings and never raises."""

import copy
import ctypes
import importlib.util
import inspect
import random
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import safetensorops
from safetensorops import _hooks
from safetensorops._compat import storages
from safetensorops._guards.memory import fresh_storages
from tests.cases.unwritten import Rotary, emptied, loaded
from tests.isolation import M_PERTURB, isolated
from tests.simdev import device as sim
from tests.simdev.child import on_simulated_device
from tests.training import line_with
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
    loaded(model).rates.data.copy_(model.rates.clone())
    with safetensorops.guard():
        model(torch.ones(4))
    assert named() == []


class Layer(nn.Module):
    def __init__(self, make, *, is_buffer=False):
        super().__init__()
        values = torch.empty(3, 4) if make is None else make(3, 4)
        self.register_buffer("weight", values) if is_buffer else setattr(self, "weight", nn.Parameter(values))


MAKERS = [torch.Tensor, torch.FloatTensor, torch.DoubleTensor, torch.empty]


@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize("make", MAKERS)
def test_a_constructor_leaves_it_empty(make, is_buffer):
    safetensorops.install()
    model = nn.Sequential(Layer(make, is_buffer=is_buffer)).half()
    model[0].weight.t() * 2
    assert named() == [("Sequential.0.weight", 1)]
    assert safetensorops.findings()[0].cause == line_with(Layer.__init__, "values =")


def test_an_initialiser_may_compute_a_shape_from_it():
    def reset_parameters(layer, is_written):
        values = torch.ones_like(layer.weight + torch.ones(4))
        return layer.weight.data.copy_(values) if is_written else layer.weight

    safetensorops.install()
    reset_parameters(Layer(None), True).sum()
    assert named() == []
    layer = Layer(None)
    reset_parameters(layer, False).sum()
    assert named() == [("Layer.weight", 1)]


def test_parameters_outside_any_module():
    safetensorops.install()
    nn.Parameter(torch.Tensor(torch.Size([2]))).sum()
    nn.Parameter(torch.ones(1).new_empty(3)).sum()
    nn.Parameter(torch.Tensor([2])).sum()
    torch.empty(4).sum()
    assert named() == [("a Parameter of size (2,)", 1), ("a Parameter of size (3,)", 1)]


def test_legacy_constructors_are_as_they_were():
    def observe():
        subclass = type("Subclass", (torch.Tensor,), {"__init__": lambda self, *_: super(subclass, self).__init__()})
        made = torch.Tensor(2), torch.Tensor(), torch.LongTensor([1]), torch.Tensor.__new__(subclass, 2), subclass(2, 3)
        with pytest.raises(RuntimeError) as error:
            torch.FloatTensor(-1)
        return [(type(each).__name__, each.dtype, each.shape) for each in made], str(error.value)

    plain = observe()
    with safetensorops.guard():
        assert observe() == plain
    assert observe() == plain


def test_a_loader_gives_memory_to_a_meta_buffer():
    safetensorops.install()
    with torch.device("meta"):
        model = Rotary()
    model.rates = torch.empty_like(model.rates, device="cpu")
    model.rates * 2
    assert named() == [("Rotary.rates", 1)]


SAME_BYTES = {
    "data": lambda weight, values: weight.data.copy_(values),
    "rows": lambda weight, values: [weight.data.__setitem__(row, values[row]) for row in range(3)],
    "mask": lambda weight, values: weight.data.__setitem__(torch.ones(3, dtype=torch.bool), values),
    "out": lambda weight, values: torch.cat([values], out=weight.data),
    "numpy": lambda weight, values: weight.detach().numpy().__setitem__(..., values.numpy()),
    "pointer": lambda weight, values: ctypes.memmove(weight.data_ptr(), values.data_ptr(), 48),
    "storage": lambda weight, values: weight.untyped_storage().copy_(values.untyped_storage()),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("write", SAME_BYTES.values(), ids=SAME_BYTES)
def test_writing_the_bytes_that_were_there_counts(write, strict):
    """As when zeros are written to fresh pages, or a checkpoint to the memory that it was in before."""
    safetensorops.install(strict=strict)
    weight = Layer(None).weight
    write(weight, torch.frombuffer(bytearray(bytes_of(weight)), dtype=torch.float32).view(3, 4))
    weight.sum()
    assert named() == []


def bytes_of(tensor):
    """Read so that no hook sees it."""
    return _hooks.call_as("test", lambda: ctypes.string_at(tensor.data_ptr(), tensor.untyped_storage().nbytes()))


@pytest.mark.parametrize(
    ("loaded_part", "use", "is_found"),
    [
        (np.s_[:98], lambda table: table(torch.tensor([3, 99])), True),
        (np.s_[:98], lambda table: table(torch.tensor([3, 97])), False),
        (np.s_[:98], lambda table: torch.ones(8) @ table.weight.t(), True),
        (np.s_[:98], lambda table: table.weight[:98].sum(), False),
        (np.s_[:98], lambda table: table.weight[99].sum(), True),
        (np.s_[:98], lambda table: table.weight.data.mul_(0.9), False),
        (np.s_[:, :6], lambda table: table.weight.sum(), True),
        (np.s_[:, :6], lambda table: table.weight[:, :6].sum(), False),
    ],
)
def test_a_parameter_that_is_loaded_in_part(loaded_part, use, is_found):
    safetensorops.install()
    table = emptied(nn.Embedding, 100, 8)
    table.weight.data[loaded_part] = 1
    use(table)
    assert named() == [("a part of Embedding.weight", 1)] * is_found


@pytest.mark.parametrize("strict", [False, True])
def test_a_cache_is_read_whole_under_a_mask(strict):
    safetensorops.install(strict=strict)
    cache = Layer(None, is_buffer=True).weight
    cache[0] = 1
    (cache @ torch.ones(4)).masked_fill(torch.arange(3) > 0, 0).sum()
    cache.sum(1)
    assert named() == []


@pytest.mark.parametrize(
    "reparametrize",
    [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm, nn.utils.weight_norm],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_reparametrized_before_it_is_loaded(reparametrize):
    safetensorops.install(strict=True)
    layer = reparametrize(emptied(nn.Linear, 4, 4))
    layer.load_state_dict(reparametrize(nn.Linear(4, 4)).state_dict())
    layer(torch.ones(4))


def random_program(seed):
    """Makes, moves and fills a layer in some correct order, and returns all that it could observe."""
    chance, observed = random.Random(seed), []
    torch.manual_seed(seed)
    rows = chance.choice([1, 3, 700])
    layer = chance.choice([lambda: Layer(chance.choice(MAKERS)), lambda: emptied(nn.Linear, 4, rows, False)])()
    for _ in range(chance.randrange(3)):
        layer = chance.choice([copy.deepcopy, nn.Module.double, nn.Module.bfloat16, nn.Module.share_memory])(layer)
    weight = layer.float().weight
    split, values = chance.randrange(len(weight) + 1), torch.randn(weight.shape) * chance.choice([0, 1])
    for part in chance.sample([np.s_[:split], np.s_[split:]], 2):
        before = bytes_of(weight)
        weight.t(), weight.detach().clone(), repr(weight.shape)
        observed.append(bytes_of(weight) == before)
        with torch.no_grad():
            target = chance.choice([lambda: weight, lambda: weight.data, lambda: weight.detach().numpy()])()
            target[part] = values[part] if isinstance(target, torch.Tensor) else values[part].numpy()
        observed.append((weight[part] * 2).tolist())
    worker = threading.Thread(target=lambda: (weight @ torch.ones(4)).square().sum().backward())
    worker.start(), worker.join()
    return observed, bytes_of(weight), bytes_of(weight.grad), weight.stride(), weight._version, torch.rand(1).item()


@pytest.mark.parametrize("strict", [False, True])
def test_random_correct_programs_compute_the_same_bits(strict):
    plain = list(map(random_program, range(150)))
    safetensorops.install(strict=strict)
    assert list(map(random_program, range(150))) == plain and named() == []


def fresh_pages_stay_zero():
    ctypes.CDLL(None).mallopt(M_PERTURB, 0)
    for weight in emptied(nn.Embedding, 10_000, 1024).weight, nn.Parameter(torch.empty(10_000, 1024)):
        assert not any(bytes_of(weight)[:4096] + bytes_of(weight)[-4096:])


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on glibc's malloc")
def test_nothing_is_written_to_fresh_memory():
    assert isolated(fresh_pages_stay_zero, {"strict": True}).outcome == "ok"


@pytest.mark.parametrize("is_initialised", [False, True])
def test_a_dtensor_is_initialised_from_cpp(is_initialised):
    pytest.importorskip("torch.distributed.device_mesh")
    if is_initialised and torch.__version__ < "2.10":
        pytest.skip("a DTensor dispatches in Python, where the hooks see that it copies unwritten memory")
    ending = isolated(partial(loading.distributed_weight, is_initialised), {})
    assert (ending.outcome, len(ending.findings), ending.bugs) == ("ok", 1 - is_initialised, ()), ending.detail


@pytest.mark.skipif(not storages.OBJECTS_LAST, reason="this torch gives no notice when a storage dies")
@pytest.mark.parametrize("strict", [False, True])
def test_nothing_is_watched_once_everything_is_written(strict):
    safetensorops.install(strict=strict)
    before = len(fresh_storages.WATCHED.addresses)
    model = emptied().double()
    assert len(fresh_storages.WATCHED.addresses) == before + 3
    loaded(model).rates.zero_()
    assert len(fresh_storages.WATCHED.addresses) == before and not len(fresh_storages._emptying)


def test_a_failed_to_empty_leaves_nothing_behind():
    safetensorops.install()
    with pytest.raises(RuntimeError):
        Rotary().to_empty(device="no such device")
    assert not len(fresh_storages._emptying)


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
