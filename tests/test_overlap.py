"""Overlapping operands: random views against NumPy, what Python is spared, and what the repair leaves as it was."""

import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import safetensorops
from safetensorops import _hooks
from safetensorops._findings import reporting
from safetensorops._memory.regions import Region
from safetensorops._operators.binding import Binder
from tests.cases.overlap import table
from tests.isolation import python
from tests.release import IS_THE_TESTED_RELEASE

pytestmark = pytest.mark.skipif(not _hooks.backend().reads_layout, reason="the rules need the native core")

SIZE = 120


def random_view(rng, shape):
    """Strides and an offset under which no two elements lie in one place."""
    while True:
        strides = [rng.choice([1, 1, 2, 3, 4, 5, 8, 12, 16]) for _ in shape]
        places = torch.arange(4 * SIZE).as_strided(shape, strides, offset := rng.randrange(6))
        if places.max() < SIZE and places.unique().numel() == places.numel():
            return shape, strides, offset


def in_numpy(array, shape, strides, offset):
    return np.lib.stride_tricks.as_strided(array[offset:], shape, [stride * array.itemsize for stride in strides])


def assign(target, source):
    target[...] = source


WRITES = {
    "sub_": (torch.Tensor.sub_, lambda target, source: np.subtract(target, source, out=target)),
    "out": (lambda t, s: torch.mul(s, 3, out=t), lambda target, source: np.multiply(source, 3, out=target)),
    "setitem": (assign, lambda target, source: assign(target, source.copy())),
    "foreach": (lambda t, s: torch._foreach_add_([t], [s]), lambda target, source: np.add(target, source, out=target)),
}


def raises(function, *arguments):
    try:
        function(*arguments)
    except RuntimeError:
        return True
    return False


def judge(write, numpy_write, make_views):
    """`make_views` gives the arguments that lie in some memory, and what they write and read."""
    memory, array = torch.arange(float(SIZE)).square(), np.arange(SIZE, dtype="float32") ** 2
    is_refused = raises(write, *make_views(memory.clone())[0])
    reporting.forget()
    with safetensorops.guard() as findings:
        assert raises(write, *make_views(memory)[0]) == is_refused
    written, read = make_views(torch.arange(SIZE))[1]
    overlaps = bool(np.isin(written.numpy(), read.numpy()).any()) and not torch.equal(written, read)
    assert [each.rule for each in findings] == ["overlapping-write"] * (overlaps and not is_refused)
    if not is_refused:
        numpy_write(*make_views(array)[0])
        assert memory.tolist() == array.tolist()
    return "refused" if is_refused else overlaps


def viewed(memory, geometry):
    return memory.as_strided(*geometry) if torch.is_tensor(memory) else in_numpy(memory, *geometry)


@pytest.mark.parametrize("name", WRITES)
def test_guard_acts_exactly_when_elements_overlap(name):
    rng, seen = random.Random(name), set()
    for _ in range(200):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        first = random_view(rng, shape)
        pair = first, first if rng.random() < 0.1 else random_view(rng, shape)
        seen.add(judge(*WRITES[name], lambda memory, pair=pair: ([viewed(memory, each) for each in pair],) * 2))
    assert seen == {True, False, "refused"}


def random_index(rng, shape):
    def item(size):
        bounds = [rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        return rng.randrange(-size, size) if rng.random() < 0.3 else slice(*bounds, rng.choice([None, 1, 2, 3]))

    items, kept = list(map(item, shape)), rng.randint(0, len(shape))
    items = rng.choice([items[:kept], [..., *items[kept:]], items, items])
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def test_assignment_is_repaired_exactly_when_the_selection_overlaps():
    rng, seen, shape = random.Random(0), set(), (4, 5, 6)

    def write(whole, index, value):
        whole[index] = value

    for _ in range(400):
        index = random_index(rng, shape)
        selected = torch.empty(shape)[index]
        shift = rng.randint(0, min(8, selected.storage_offset()))
        if selected.numel() > 1:
            geometry = selected.shape, selected.stride(), selected.storage_offset() - shift

            def make_views(memory, index=index, geometry=geometry):
                whole, value = memory.reshape(shape), viewed(memory, geometry)
                return (whole, index, value), (whole[index], value)

            seen.add(judge(write, lambda whole, index, value: write(whole, index, value.copy()), make_views))
    assert seen == {True, False, "refused"}


def calls_of(code, action):
    count = SimpleNamespace(calls=0)

    def profile(frame, event, _):
        count.calls += event == "call" and frame.f_code is code

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count.calls


@pytest.mark.parametrize(
    "statement",
    [
        "x[i] = x[i - 1]",
        "x[i] += 1",
        "x[:i, i] = x[:i, 0]",
        "x[:i, 2:4] *= x[:i, :2]",
        "x[:i].mul_(x[:i])",
        "x[np.int64(i)] -= x[0]",
        "x[torch.tensor(i), ..., None] += 1",
        "x.view(4, 10, 40)[:, i % 9 + 1, :i] = x.view(4, 10, 40)[:, 0, :i]",
    ],
)
def test_loop_over_disjoint_or_equal_views_stays_out_of_python(statement):
    names = {"x": torch.ones(40, 40), "np": np, "torch": torch}
    loop = compile(f"for i in rows: {statement}", "<loop>", "exec")
    with safetensorops.guard():
        exec(loop, names | {"rows": [1]})  # the rules on training look at each line once
        assert calls_of(Binder.bind.__code__, lambda: exec(loop, names | {"rows": range(2, 40)})) == 0


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_lists_of_pieces_of_one_buffer_are_not_compared_in_pairs(dim):
    pieces = torch.ones([400 if each == dim else 3 for each in range(3)]).unbind(dim)

    def step():
        torch._foreach_add_(pieces[::2], pieces[1::2])

    with safetensorops.guard() as findings:
        assert calls_of(Region.overlaps_if_known.__code__, step) <= len(pieces)
        assert calls_of(Binder.bind.__code__, step) == 0
    assert not findings


def test_remembered_pass_does_not_excuse_another_index():
    x = table()
    with safetensorops.guard() as findings:
        for column in (0, 1):
            x[[1, 2, 3, 0], torch.tensor(column)] = x[:, 1]
    assert (x[:, 1].tolist(), len(findings)) == ([14, 2, 6, 10], 1)


def test_layouts_too_intricate_to_decide_are_repaired():
    x = torch.zeros(1500, 1500, dtype=torch.int8)
    x[:, 1200] = 1
    with safetensorops.guard() as findings:
        x.diagonal().add_(x[:, 1200])
    assert (x[1200, 1200], x[0, 0], len(findings)) == (2, 1, 1)


def test_repair_bumps_the_version_once_and_names_the_line():
    x, out = table(), torch.zeros(4, 2).t()
    with safetensorops.guard() as findings:
        x -= x[:, :1]
        line = sys._getframe().f_lineno - 1
        torch.narrow_copy(x, 0, 0, 2, out=out)
    assert (x._version, out._version) == (1, 1)
    assert [(each.rule, each.file, each.line, each.repaired) for each in findings] == [
        ("overlapping-write", __file__, line, True),
        ("strided-output", __file__, line + 2, True),
    ]


@pytest.mark.filterwarnings("ignore:An output with one or more elements")
def test_out_spill_objects_to_a_resized_input_that_is_not_copied():
    t = torch.ones(30, 3)
    with safetensorops.guard(rules={"overlapping-write": "off"}), pytest.raises(RuntimeError, match="also reads it"):
        torch.mm(t, torch.ones(3, 300), out=t)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_function_gives_the_result_of_copies(backend):
    def centre(x):
        x -= x[:, :1]
        return x * 2

    with safetensorops.guard():
        assert torch.compile(centre, backend=backend, fullgraph=True)(table(2, 3)).tolist() == [[0, 2, 4]] * 2


@pytest.mark.slow
@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases check other operators")
def test_no_operator_goes_wrong_with_a_strided_or_aliased_output():
    sweep = python("-m", "tests.aliasing", seconds=3600)
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr


def test_copy_of_windows_is_no_larger_than_their_signal():
    signal, sizes = torch.arange(400.0, requires_grad=True) * 1, []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend([result.numel()] * (function is torch.ops.aten.clone.default))
            return result

    want = signal.unfold(0, 200, 1).sum(1).detach()
    with safetensorops.guard(), torch.no_grad(), Copies():
        torch.sum(signal.unfold(0, 200, 1), 1, out=signal.detach()[:201])
    assert sizes == [400] and torch.equal(signal[:201], want)
