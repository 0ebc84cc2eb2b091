"""Indices on the simulated device: what is refused, and what a correct program is spared."""

import inspect
import mmap
import platform
import random
import re
import sys
import tempfile
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import safetensorops
from safetensorops import _hooks
from safetensorops._hooks.bounds import NOTED, bounds_of
from tests.simdev import device as sim
from tests.simdev.child import on_simulated_device
from tests.test_rule_pages import example, run_example

pytestmark = pytest.mark.skipif(not _hooks.backend().reads_layout, reason="it needs the native core")

aten = torch.ops.aten
SIZE = 5


def up(values, **options):
    return torch.tensor(values, **options).to("sim")


def ones(*shape):
    return torch.ones(shape).to("sim")


def look_up(ids):
    """From a place of its own each time, so that no earlier call has cleared it."""
    return eval(compile("F.embedding(ids, ones(SIZE, 2))", f"{random.random()}.py", "eval"))


@contextmanager
def refused(rule="device-indices", error=IndexError):
    faults = sim.state.faults
    with pytest.raises(error) as raised:
        yield raised
    assert sim.state.faults == faults, "a kernel met the value"
    assert raised.value.finding.rule == rule


def work_of(call):
    """Kernels, read-backs and waits."""
    counts = lambda: np.array([sim.state.kernels, sim.state.readbacks, sim.state.waits])  # noqa: E731
    before = counts()
    call()
    return (counts() - before).tolist()


def python_run_by(call):
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [file for file in entered if file.startswith(safetensorops.__path__[0])]


# Each takes two indices into something of SIZE.
FROM_ZERO = [
    lambda i: F.embedding(i, ones(SIZE, 9)),
    lambda i: F.embedding(i, ones(SIZE, 9), max_norm=1.0),
    lambda i: torch.embedding(indices=i.int(), weight=ones(SIZE, 9)),
    lambda i: aten.embedding.default(ones(SIZE, 9), i),
    lambda i: F.embedding_bag(i, ones(SIZE, 9), up([0])),
    lambda i: F.embedding_bag(i[None], ones(SIZE, 9), mode="max"),
    lambda i: F.cross_entropy(ones(2, SIZE), i),
    lambda i: F.cross_entropy(ones(1, SIZE, 2), i[None], label_smoothing=0.1),
    lambda i: F.nll_loss(ones(1, SIZE, 1, 2), i.view(1, 1, 2), ignore_index=np.int64(255)),
    lambda i: aten.nll_loss_forward(ones(2, SIZE), i, None, 1, -100),
    lambda i: F.multi_margin_loss(ones(2, SIZE), i),
    lambda i: ones(9, SIZE).gather(-1, i.expand(9, 2)),
    lambda i: torch.gather(input=ones(SIZE), axis=0, index=i, out=ones(2)),
    lambda i: ones(9, SIZE).scatter(1, i[None], 3),
    lambda i: ones(9, SIZE).scatter_add_(dim=1, index=i[None], src=ones(1, 2)),
    lambda i: ones(SIZE).scatter_reduce(0, i, ones(2), "amax"),
    lambda i: ones(9, SIZE).index_select(np.int32(1), i),
    lambda i: aten.index_select(ones(SIZE, 9), 0, i),
    lambda i: ones(SIZE, 9).index_add_(0, i, ones(2, 9), alpha=2),
    lambda i: ones(SIZE).index_copy(0, i, ones(2)),
    lambda i: ones(SIZE).index_reduce_(0, i, ones(2), "prod"),
    lambda i: F.one_hot(i, num_classes=SIZE),
]
FROM_EITHER_END = [
    lambda i: ones(SIZE, 9).index_fill_(0, i, 0),
    lambda i: ones(1, SIZE).take(i),
    lambda i: ones(SIZE, 1).put_(i, ones(2)),
    lambda i: ones(SIZE, 9)[i],
    lambda i: ones(9, SIZE)[:, i],
    lambda i: ones(9, 9, SIZE, 9)[0, ..., None, i, 1:],
    lambda i: ones(9, 9, SIZE)[(torch.arange(81).view(9, 9) < 2).to("sim"), i],
    lambda i: ones(9, SIZE)[up([7, 8]), i],
    lambda i: ones(SIZE, 9).__setitem__(i, 0),
    lambda i: ones(9, SIZE).index_put_((up([7, 8]), i), ones(2), accumulate=True),
    lambda i: aten.index.Tensor(ones(9, SIZE), [None, i]),
]


def uses():
    """Each with the lowest index that it takes."""
    return [(use, 0) for use in FROM_ZERO] + [(use, -SIZE) for use in FROM_EITHER_END]


@contextmanager
def naming(function):
    try:
        yield
    except BaseException as error:
        raise AssertionError(inspect.getsource(function)) from error


@on_simulated_device
def test_each_operator_is_refused_just_beyond_its_range():
    for use, lowest in uses():
        with naming(use):
            with pytest.raises((IndexError, RuntimeError)):
                use(up([1, SIZE]))
            with safetensorops.guard():
                for stray in (SIZE, lowest - 1):
                    with refused() as raised:
                        use(up([1, stray]))
                    assert f"] is {stray}, but " in str(raised.value)


@on_simulated_device
def test_indices_in_range_cost_no_work_and_no_python():
    plain = [work_of(lambda: use(up([lowest, SIZE - 1]))) for use, lowest in uses()]  # noqa: B023
    safetensorops.install()
    for (use, lowest), work in zip(uses(), plain, strict=True):
        with naming(use):
            assert work_of(lambda: use(up([lowest, SIZE - 1]))) == work  # noqa: B023
    table, scores, batch = ones(SIZE, 2), ones(4, SIZE), torch.tensor([[0, 4, 2], [1, 2, 3]])

    def step():
        ids, labels = batch.to("sim"), torch.tensor([[0, -100, 4], [1, 2, -100]], device="sim")
        F.embedding(ids, table), F.embedding(torch.arange(SIZE, device="sim"), table), table[ids]
        F.cross_entropy(scores, labels[:, 1:].contiguous().view(-1))

    step()
    assert python_run_by(step) == []


@on_simulated_device
def test_computed_indices_are_for_the_strict_tier():
    with safetensorops.guard(), pytest.raises(IndexError) as raised:
        look_up(up([0, 1]) * SIZE)
    assert not isinstance(raised.value, safetensorops.UnsafeOperationError)
    safetensorops.install(strict=True)
    for use, lowest in uses():
        with naming(use):
            use(up([lowest, SIZE - 1]) * 1)
            with refused("device-values"):
                use(up([0, 1]) * SIZE)


def shared(values):
    return next(iter(DataLoader(values, batch_size=len(values)))).share_memory_()


def piece_by_piece(values):
    batch = torch.zeros(3, len(values), dtype=torch.long, device="sim")
    for row, source in zip(batch, ([0, 0], values, [1, 1]), strict=True):
        row.copy_(torch.tensor(source))
    return batch


def assigned(values):
    buffer = torch.zeros(4, dtype=torch.long, device="sim")
    buffer[:2] = torch.tensor(values)
    return buffer[:2]


def with_others(values):
    buffers = [up([0]), up([0, 0])]
    torch._foreach_copy_(buffers, [torch.tensor([1]), torch.tensor(values)])
    return buffers[1]


def by_default_device(values):
    with torch.device("sim"):
        return torch.tensor(values)


ARRIVALS = [
    lambda v: torch.tensor(v).pin_memory().to("sim", non_blocking=True),
    lambda v: torch.tensor(v).sim(),
    lambda v: torch.tensor(v, dtype=torch.int8).to(device="sim", dtype=torch.long),
    lambda v: torch.tensor(v, dtype=torch.uint16).to("sim").long(),
    lambda v: torch.tensor(v).type_as(up([0])),
    lambda v: torch.tensor([v, [99, 99]]).t()[:, 0].to("sim"),
    lambda v: torch.from_numpy(np.array(v)).to("sim"),
    lambda v: shared(v).to("sim"),
    lambda v: aten._to_copy(torch.tensor(v), device=torch.device("sim")),
    lambda v: torch.tensor([v, v], device="sim"),
    lambda v: torch.tensor([np.int64(each) for each in v], device="sim"),
    lambda v: torch.as_tensor(np.array(v, dtype=np.int32), device="sim"),
    lambda v: torch.tensor(range(v[1] + 1), device="sim"),
    lambda v: up([0]).new_tensor(v),
    lambda v: torch.full((3,), v[1], device="sim"),
    lambda v: torch.arange(v[1] + 1, device="sim"),
    lambda v: torch.arange(v[1], -1, step=-1, device="sim"),
    lambda v: torch.arange(end=v[1] + 1, start=2, device="sim"),
    lambda v: up([0, 0]).copy_(up(v)),
    lambda v: up(v).to("sim:1").to("sim:0"),
    lambda v: up([v, v]).t().reshape(-1).clone().detach(),
    lambda v: torch.cat([up([0]), up(v).repeat(2)]),
    lambda v: F.pad(up(v), (0, 1)),
    piece_by_piece,
    assigned,
    with_others,
    by_default_device,
]


@on_simulated_device
def test_values_are_followed_however_they_arrive():
    safetensorops.install()
    for arrive in ARRIVALS:
        with naming(arrive):
            good = arrive([1, SIZE - 1])
            assert work_of(lambda: look_up(good))[1:] == [0, 0]  # noqa: B023
            with refused():
                look_up(arrive([1, SIZE]))


@on_simulated_device
def test_subscripts_on_the_host_are_judged_without_the_device():
    table = ones(SIZE, SIZE)
    safetensorops.install()
    for make in (list, np.array, torch.tensor, lambda v: (0, tuple(v)), lambda v: (slice(None), range(v[1] + 1))):
        table[make([-SIZE, SIZE - 1])]
        readbacks = sim.state.readbacks
        with refused():
            table[make([0, SIZE])]
        assert sim.state.readbacks == readbacks


@on_simulated_device
def test_finding_names_the_value_the_limit_and_the_copy():
    safetensorops.install()
    line = inspect.currentframe().f_lineno
    labels = torch.tensor([[-100, 2], [7, 0]]).to("sim")
    flat = labels.t().reshape(-1)
    with refused() as raised:
        torch.nn.CrossEntropyLoss()(ones(4, SIZE), flat)
    finding = raised.value.finding
    assert finding.message == "target[1] is 7, but there are 5 classes and ignore_index is -100"
    assert (finding.file, finding.line, finding.cause) == (__file__, line + 4, f"{__file__}:{line + 1}")


@on_simulated_device
def test_correct_programs_with_large_values_are_not_asked_about():
    programs = [
        lambda: F.cross_entropy(ones(2, SIZE), up([-100, -100])),
        lambda: F.cross_entropy(ones(3, SIZE), up([0, 255, 4]), ignore_index=255),
        lambda: F.cross_entropy(ones(2, SIZE), up([0, 99]).masked_fill_(up([False, True]), -100)),
        lambda: F.cross_entropy(ones(2, SIZE), ones(2, SIZE)),
        lambda: F.one_hot(up([0, 99])),
        lambda: look_up(up([0, 99]).clamp_(max=1)),
        lambda: look_up(torch.clamp(up([0, 99]), max=1, out=up([99, 99]))),
        lambda: look_up(up([0, 99]).copy_(torch.tensor([1.0, 2.0]))),
        lambda: look_up(up([0, 99])[up([True, False])]),
        lambda: look_up(up([0, 257]).byte().long()),
        lambda: look_up(up([1 << 32]).view(torch.int32)),
        lambda: look_up(torch.tensor([[0, 99], [1, 99]])[:, 0].to("sim")),
        lambda: [up([99, 99]), None][1] or look_up(torch.zeros(2, dtype=torch.long, device="sim")),
        lambda: ones(2)[up([1, 1], dtype=torch.uint8) * 7],
        lambda: ones(2, 2)[np.ones((2, 2), bool)],
        lambda: ones(2, 2)[[True, False]],
        lambda: ones(2, 9)[[[0, 1], [7, 8]]],
        lambda: ones(2, 2)[:0, up([99])],
        lambda: ones(2, 2)[up([False, False]), up([99])],
        lambda: ones(2, 2)[up([], dtype=torch.long), up([99])],
        lambda: ones(2, 2).gather(0, up([[99]])[:0]),
        lambda: F.embedding(torch.tensor([99]).to("meta"), torch.ones(SIZE, 2, device="meta")),
    ]
    plain = list(map(work_of, programs))
    safetensorops.install()
    for program, work in zip(programs, plain, strict=True):
        with naming(program):
            assert work_of(program) == work
    safetensorops.install(strict=True)
    for program in programs:
        with naming(program):
            program()
    assert not safetensorops.findings()


@on_simulated_device
def test_a_false_suspicion_costs_one_read_at_each_place():
    table = ones(SIZE, 2)
    safetensorops.install()

    def first_column(batch):
        return F.embedding(batch[:, 0], table)

    reads = [work_of(lambda: first_column(up([[1, 10**12], [2, 99]])))[1] for _ in range(3)]
    assert reads == [1, 0, 0]
    with refused():
        F.embedding(up([[1, 99]])[:, 1], table)


@on_simulated_device
def test_a_write_that_no_hook_sees_leads_to_no_refusal():
    safetensorops.install()
    ids = up([0, 99])
    _hooks.call_as("an extension", ids.zero_)
    assert bounds_of(ids).extremes[-1] == 99
    look_up(ids)


@pytest.mark.parametrize("strict", [False, True])
@on_simulated_device
def test_values_are_read_only_after_a_forgotten_wait_has_been_made(strict):
    safetensorops.install(strict=strict)
    table, batch = ones(SIZE, 2), torch.tensor([[1, 99], [2, 99]]).pin_memory()
    with torch.Stream("sim"):
        ids = batch.to("sim", non_blocking=True)
    F.embedding(ids[:, 0], table)
    assert [finding.rule for finding in safetensorops.findings()] == ["unordered-copy"]


@on_simulated_device
def test_nothing_is_read_during_a_capture():
    safetensorops.install(strict=True)
    ids, values, graph = up([0, 99]), ones(2), torch.accelerator.Graph()

    def scatter():
        # The simulated device cannot capture this kernel, so the call ends at torch's own check of the dtypes.
        with pytest.raises(RuntimeError, match="dtype"):
            values.scatter_(0, ids, ids)

    with sim.capture_from_cpp():
        assert work_of(scatter) == [0, 0, 0]
    with torch.Stream("sim"):
        graph.capture_begin()
    assert work_of(scatter) == [0, 0, 0]  # on another stream


@on_simulated_device
def test_one_call_makes_one_finding_when_it_may_go_on():
    safetensorops.install(strict=True, policy="warn")
    with pytest.raises(IndexError, match="index out of range in self"):
        look_up(up([SIZE]))
    assert [finding.rule for finding in safetensorops.findings()] == ["device-indices"]


@on_simulated_device
def test_graphs_are_checked():
    safetensorops.install()
    table, ids = ones(SIZE, 2), up([0, 1])
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda ids, table: F.embedding(ids.clone(), table))(ids, table)
    with refused():
        graph(up([0, SIZE]), table)
    scripted = torch.jit.CompilationUnit("def pick(table, ids):\n  return table.index_select(0, ids)\n").pick
    safetensorops.install(strict=True)
    with pytest.raises(RuntimeError, match="device-values"):
        scripted(table, up([0, SIZE]))
    assert sim.state.faults == 0


@on_simulated_device
def test_notes_end_with_their_storage_and_are_seen_by_no_mode():
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    safetensorops.install()
    seen, batch = [], torch.tensor([1, 2])
    with Recorder():
        view = batch.to("sim").detach()
    assert (seen, len(NOTED)) == (["to", "detach"], 1)
    del view
    assert (len(NOTED), sim.state.device_bytes) == (0, 0)
    kept = batch.to("sim")
    safetensorops.uninstall()
    assert bounds_of(kept) is None


@pytest.mark.parametrize(
    ("call", "good", "bad", "message"),
    [
        ("F.binary_cross_entropy(x, ones(2))", [0.0, 1.0], [0.5, 1.5], r"input\[1\] is 1.5"),
        ("F.binary_cross_entropy(x, ones(2))", [0.0, 1.0], [float("nan"), 0.5], r"input\[0\] is nan"),
        ("F.binary_cross_entropy(ones(2), x)", [0.0, 1.0], [-1.0, 1.0], r"target\[0\] is -1.0"),
        ("x.multinomial(1)", [0.0, 7.0], [float("nan"), 1.0], "is nan"),
        ("aten.multinomial(x, 2, True)", [0.0, 7.0], [-1.0, 2.0], "is -1.0"),
        ("torch.multinomial(x, 1)", [[0.0, 7.0]], [[1.0, 1.0], [0.0, 0.0]], r"all weights of input\[1\] are 0"),
        ("x.bernoulli(), (x + 5).bernoulli(0.5)", [0.0, 1.0], [0.0, 2.0], "is 2.0"),
        ("ones(2).bernoulli_(x)", [0.0, 1.0], [0.0, 2.0], r"p\[1\] is 2.0"),
        ("torch.poisson(x)", [0.0, 9.0], [0.0, -1.0], "is -1.0"),
        ("ones(3, 2).masked_scatter(x, ones(3))", [True, False], [True, True], "selects 6 elements"),
    ],
)
@on_simulated_device
def test_other_asserts_are_refused_in_the_strict_tier(call, good, bad, message):
    with pytest.raises(RuntimeError):
        eval(call, globals(), {"x": up(bad)})
    safetensorops.install(strict=True)
    eval(call, globals(), {"x": up(good)})
    with refused("device-values", RuntimeError) as raised:
        eval(call, globals(), {"x": up(bad)})
    raised.match(message)


@on_simulated_device
def test_examples_of_the_page():
    safetensorops.install()
    run_example(f"device = 'sim'; {example('device-indices', 'Right')[0]}")
    with refused():
        run_example(f"device = 'sim'; {example('device-indices', 'Wrong')[0]}")


# The scan


def extremes_of(values):
    distinct = sorted({max(-(2**31), min(2**31 - 1, value)) for value in values})
    return distinct[0], distinct[:2][-1], distinct[-2:][0], distinct[-1]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_scan_agrees_with_sorting(dtype):
    chance, limits = np.random.default_rng(0), np.iinfo(dtype)
    for _ in range(150):
        low, high = [(0, 1), (3, 3), (0, 100), (limits.min, limits.max)][chance.integers(4)]
        shape = [*chance.integers(1, 5, chance.integers(3)), chance.choice([1, 2, 7, 1500])]
        whole = chance.integers(low, high, shape, dtype, endpoint=True)
        whole.flat[chance.integers(whole.size)] = chance.choice([low, limits.min, limits.max])
        array = whole[tuple(slice(chance.integers(size), None, chance.integers(1, 3)) for size in shape)]
        array = array.transpose(chance.permutation(array.ndim))
        expected = extremes_of(array.ravel().tolist())
        for values in (torch.from_numpy(array), torch.tensor(array), array[::-1], array.tolist()):
            assert bounds_of(values).extremes == expected


def test_images_floats_and_long_tensors_are_not_scanned():
    cyclic = []
    cyclic += [cyclic] * 100
    for values in (
        torch.zeros(2, 3, 8, 8, dtype=torch.uint8),
        torch.zeros(3, 224, 224, dtype=torch.uint8),
        torch.zeros(1, dtype=torch.long).expand(2**20 + 1),
        torch.zeros(3),
        np.zeros(3, dtype=">i8"),
        [1, 2.0],
        cyclic,
    ):
        assert bounds_of(values) is None


@on_simulated_device
def test_memory_that_is_gone_is_not_scanned():
    safetensorops.install(policy="warn")
    freed = torch.ones(9, dtype=torch.long)
    freed.untyped_storage().resize_(0)
    assert bounds_of(freed) is None
    with tempfile.NamedTemporaryFile() as file:
        array = np.memmap(file.name, np.int64, "w+", shape=4 * mmap.PAGESIZE)
        tensor = torch.from_numpy(array)
        assert bounds_of(tensor).extremes == (0, 0, 0, 0)
        if sys.platform == "linux" and tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (5, 14):
            file.truncate(8)
            assert bounds_of(tensor) is None
        array._mmap.close()
        assert (bounds_of(tensor), bounds_of(array)) == (None, None)
        tensor.to("sim", non_blocking=True)  # it stays in the queue, so that only a scan could crash
