"""What the rules on compiled graphs and packages do beyond their cases."""

import gc
import weakref

import pytest
import torch

import safetensorops
from safetensorops import UnsafeOperationError, guard
from safetensorops._operators import packages
from safetensorops._operators.kernel_source import reads_what_it_writes
from tests.cases import holds
from tests.cases.compiled import HAS_COMPILER, double_then_add, package, ramp, shift, windows
from tests.core.support import needs_native

pytestmark = [needs_native, pytest.mark.skipif(not HAS_COMPILER, reason="this torch compiles in another way")]
MERGES_OVERLAPS_FIRST = torch.__version__ < "2.7"
needs_overlaps = pytest.mark.skipif(
    MERGES_OVERLAPS_FIRST, reason="torch merges overlapping arguments before we see them"
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    pytest.importorskip("torch._dynamo").reset()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", **options})


def separate():
    return ramp(6), ramp(6)


def same_view():
    return (x := ramp(6)), x[:]


def borrowed_twice():
    array = ramp(12).numpy()
    return torch.from_numpy(array[:6]), torch.from_numpy(array[3:9])


CALLS = {"separate": separate, "shift 2": lambda: windows(2), "shift 3": lambda: windows(3), "same view": same_view}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("traced", CALLS)
def test_any_overlap_gives_eagers_result_after_any_other(traced, dynamic):
    if traced != "separate" and MERGES_OVERLAPS_FIRST:
        pytest.skip(needs_overlaps.kwargs["reason"])
    with guard() as found:
        step = compiled(double_then_add, dynamic=dynamic)
        step(*CALLS[traced]())
        step(*CALLS[traced]())
        assert not found
        for make in (*CALLS.values(), borrowed_twice):
            ours, theirs = make(), make()
            torch.testing.assert_close((step(*ours), ours), (double_then_add(*theirs), theirs))
    assert dynamic or {(finding.rule, finding.repaired) for finding in found} == {("graph-overlap", True)}


@pytest.mark.slow
def test_cache_hands_out_no_graph_that_was_traced_with_another_overlap():
    torch.compile(double_then_add)(*windows(2))
    with guard() as found:
        for distance in (3, 2, 3):
            torch._dynamo.reset()
            torch._dynamo.utils.counters.clear()
            holds(torch.compile(double_then_add)(*windows(distance)), double_then_add(*windows(distance)))
    assert not found and torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == 1


def test_call_that_is_run_eagerly_has_eagers_gradient():
    def gradient(step, make):
        weight = torch.ones(6, requires_grad=True)
        step(*make(), weight).sum().backward()
        return weight.grad

    def weighted(x, y, weight):
        return double_then_add(x, y) * weight

    with guard():
        gradient(step := compiled(weighted), separate)
        holds(gradient(step, CALLS["shift 3"]), gradient(weighted, CALLS["shift 3"]))


def test_overlap_is_refused_without_repairs_and_ignored_without_guards():
    with guard(repair=False):
        (step := compiled(double_then_add))(*separate())
        with pytest.raises(UnsafeOperationError, match="writes x, and was traced with y in other memory"):
            step(*(arguments := windows(3)))
    holds(arguments[0], ramp(6))
    assert not torch.equal(step(*windows(3)), double_then_add(*windows(3)))


@needs_overlaps
def test_overlap_that_cannot_matter_is_left_alone():
    with guard(strict=True) as found:
        update = compiled(lambda out, x: out.copy_(x * 2))
        update(*separate())
        for arguments in (same_view(), windows(3), ramp(6, 2).unbind(1)):
            wanted = arguments[1] * 2
            holds(update(*arguments), wanted)
    assert not found


def test_comparison_leaves_no_trace(without_gc):
    def step(total, x):
        total.add_(x)
        return torch.rand(4)

    def run():
        torch._dynamo.reset()
        torch.manual_seed(0)
        total, x = separate()
        drawn, alive = compiled(step)(total, x), weakref.ref(x.untyped_storage())
        version = total._version
        del x
        gc.collect()
        return total.tolist(), version, drawn.tolist(), torch.rand(1).item(), alive()

    plain = run()
    with guard(strict=True):
        assert run() == plain


@needs_overlaps
def test_strict_tier_refuses_a_wrong_first_call_each_time():
    with guard(strict=True):
        step = compiled(lambda whole, tail: (whole.mul_(3), tail[1])[1])
        for _ in range(2):
            with pytest.raises(UnsafeOperationError, match=r"compiled-differs.* is 9.0 when compiled, but 27.0"):
                step(whole := ramp(5, 3), whole[2:])


@pytest.mark.slow
def test_self_reading_kernel_is_found_in_a_cache_that_plain_torch_has_filled():
    torch.compile(shift)(ramp(4, 16))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with guard() as found:
        torch.compile(shift)(ramp(4, 16))
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == 1
    code = shift.__code__
    assert [(each.rule, each.cause) for each in found] == [
        ("self-reading-kernel", f"{code.co_filename}:{code.co_firstlineno + 1}")
    ]


def cpp(load, store, pragma=""):
    return f"""extern "C" void kernel(float* out_ptr0)
{{
    {pragma}
    for(int64_t x0=static_cast<int64_t>(0L); x0<static_cast<int64_t>(64L); x0+=static_cast<int64_t>(1L))
    {{
        auto tmp0 = out_ptr0[static_cast<int64_t>({load})];
        out_ptr0[static_cast<int64_t>({store})] = tmp0;
    }}
}}
"""


def triton(load, store):
    return f"""@triton.jit
def triton_poi_fused_0(out_ptr0, xnumel, XBLOCK : tl.constexpr):
    tmp0 = tl.load(out_ptr0 + ({load}), xmask)
    tl.store(out_ptr0 + ({store}), tmp0, xmask)
"""


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        (cpp("x0", "x0"), False),
        (cpp("x0", "16L + x0"), True),
        (cpp("63L + ((-1L)*x0)", "x0"), True),
        (cpp("16L + x0", "x0"), False),
        (cpp("ks0 + x0", "x0"), False),
        (cpp("16L + x0", "x0", "#pragma omp for"), True),
        (triton("x0", "x0"), False),
        (triton("16 + x0", "x0"), True),
        (triton("x0", "x0") + "'''" + triton("16 + x0", "16 + x0"), False),
    ],
)
def test_kernel_source(source, is_found):
    assert reads_what_it_writes(source) == is_found


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("s1, 4L*s1*s2, 2L + s2, ", [3, 60, 7]),
        ("(-1L) + s1, 0L*s1", [2, 0]),
        ("std::max(static_cast<int64_t>(1L), s1), 2L*(1L + s1), s9, s1/2L", [None] * 4),
    ],
)
def test_sizes_of_a_package_are_worked_out_or_left_open(listed, values):
    assert [packages.value_of(term, {"s1": 3, "s2": 5}) for term in packages._listed(listed)] == values


class Mixed(torch.nn.Module):
    def forward(self, x, y, unused, matrix):
        return x * 2 + y, matrix @ matrix


@pytest.mark.slow
def test_package_with_dynamic_sizes():
    def inputs(batch=3, length=5, **others):
        usual = {"x": ramp(batch, length, 4), "y": ramp(batch, length, 1), "unused": ramp(7), "matrix": ramp(4, 4)}
        return tuple((usual | others).values())

    dims = {0: torch.export.Dim("batch", max=100), 1: torch.export.Dim("length")}
    safetensorops.install()
    model = package(Mixed(), inputs(), dynamic_shapes=(dims, dims, None, None))
    for sound in (inputs(1, 9), inputs(100, 2), inputs(unused=ramp(2, 2).int()), inputs(matrix=ramp(4, 4).t())):
        torch.testing.assert_close(model(*sound), Mixed()(*sound))
    for unsound, complaint in (
        (inputs(x=ramp(3, 5, 4).half()), "input 0 has dtype torch.float16"),
        (inputs(x=ramp(15, 4)), r"input 0 has size \(15, 4\)"),
        (inputs(y=ramp(2, 5, 1)), r"input 1 has size \(2, 5, 1\), but the package was built for \(3, 5, 1\)"),
        (inputs(x=ramp(3, 9, 4)[:, :5]), r"strides \(36, 4, 1\), but the package was built for \(20, 4, 1\)"),
        (inputs(101), "at most 100 in dimension 0"),
    ):
        with pytest.raises(UnsafeOperationError, match=complaint):
            model(*unsound)
        with pytest.raises(UnsafeOperationError, match=complaint):
            model.loader.run(list(unsound))
