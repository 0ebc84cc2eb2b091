"""`safetensorops.precondition`, as a team would use it on an operator of its own."""

import gc
import itertools
import re
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing.pool import ThreadPool
from operator import methodcaller
from queue import SimpleQueue
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

import safetensorops
from safetensorops import UnsafeOperationError, guard, install, precondition
from safetensorops._checking import containment
from safetensorops._operators import dispatcher
from safetensorops._runtime import activation, engine
from tests.cases import SOME, free
from tests.core.support import PassingOn, needs_native
from tests.isolation import ROOT, python

pytestmark = needs_native

RULE = "shop/pair-sizes"
_names = (f"pair{number}" for number in itertools.count())
_library = torch.library.Library("shop", "DEF" if torch.__version__ < "2.1" else "FRAGMENT")


@pytest.fixture(autouse=True)
def without_the_tests_rules():
    with mock.patch.dict(engine.RULES), mock.patch.dict(engine.TIERS):
        yield
    activation.rules_changed()


def define(name=None, parameters="Tensor left, Tensor right, int shift=0, float scale=1.0"):
    """An operator that accepts anything, and so shows whether a call went ahead."""
    name = name or next(_names)
    _library.define(f"{name}({parameters}) -> Tensor")
    _library.impl(name, lambda left, *_, **__: left.clone(), "CompositeExplicitAutograd")
    return getattr(torch.ops.shop, name)


def same_sizes(left, right):
    """The operands of pair differ in size."""
    return None if left.shape == right.shape else f"{tuple(left.shape)} against {tuple(right.shape)}"


def guarded(check=same_sizes, **options):
    pair = define()
    precondition(pair, rule=RULE, remedy="pad the shorter one", **options)(check)
    return pair


def unequal():
    return torch.ones(3), torch.ones(4)


class Calling(torch.nn.Module):
    def __init__(self, pair):
        super().__init__()
        self.pair = pair

    def forward(self, left, right):
        return self.pair(left * 2, right) + 1


class PassingOperatorsOn(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def under(context):
    def call(pair, *operands):
        with context():
            return pair(*operands)

    return call


def compiled(**options):
    def call(pair, *operands):
        torch.compiler.reset()
        return torch.compile(Calling(pair), **options)(*operands)

    return call


ROUTES = {
    "packet": lambda pair, left, right: pair(left, right),
    "overload": lambda pair, left, right: pair.default(left, right),
    "keywords": lambda pair, left, right: pair(right=right, left=left, shift=np.int64(1)),
    "function mode": under(PassingOn),
    "dispatch mode": under(PassingOperatorsOn),
    "inference": under(torch.inference_mode),
}
if torch.__version__ >= "2.6":
    ROUTES |= {
        "dynamo": compiled(backend="eager"),
        "aot_eager": compiled(backend="aot_eager", fullgraph=True),
        "dynamic": compiled(backend="aot_eager", dynamic=True),
        "export": lambda pair, *operands: torch.export.export(Calling(pair), operands, strict=False).module()(
            *operands
        ),
    }
by_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


@by_route
def test_unsound_call_is_refused_by_every_route(route):
    pair = guarded()
    with guard(), pytest.raises(RuntimeError, match=r"\[shop/pair-sizes\] .*\(3,\) against \(4,\)"):  # dynamo wraps it
        route(pair, *unequal())
    assert [(finding.file, finding.remedy) for finding in safetensorops.findings()] == [
        (__file__, "pad the shorter one")
    ]


@by_route
@pytest.mark.parametrize("strict", [False, True])
def test_one_call_makes_one_finding_and_a_sound_one_none(route, strict):
    pair = guarded()
    with guard("log", strict=strict) as found:
        route(pair, torch.ones(3), torch.ones(3))
        assert not found
        route(pair, *unequal())
    assert [(finding.rule, finding.count) for finding in found] == [(RULE, 1)]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="the compiler is too old")
def test_tracing_specialises_no_size():
    pair, graphs = guarded(), []
    torch.compiler.reset()
    step = torch.compile(
        Calling(pair), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    with guard():
        for left, right in (5, 5), (6, 6), (9, 9):
            step(torch.ones(left), torch.ones(right))
    assert len(graphs) == 1


def test_tensors_that_no_kernel_will_see_pass():
    pair = guarded()
    with guard() as found:
        with torch.device("meta"):
            pair(*unequal())
        with torch._subclasses.FakeTensorMode():
            pair(*unequal())
    assert not found


@pytest.mark.skipif(engine.why_inactive("cpp-callers") is not None, reason="this torch cannot redispatch")
class TestCallersInCpp:
    def test_torchscript_is_seen_in_the_strict_tier_alone(self):
        script = torch.jit.CompilationUnit(f"def call(a, b):\n  return torch.ops.{guarded()}(a, b)\n").call
        with guard():
            script(*unequal())
        with guard(strict=True), pytest.raises(RuntimeError, match=RULE):
            script(*unequal())
        script(*unequal())

    def test_backward_is_seen(self):
        precondition("aten::tanh_backward", rule=RULE, remedy="none")(lambda output: f"{len(output)} values")
        with guard(strict=True), pytest.raises(UnsafeOperationError, match="3 values"):
            torch.ones(3, requires_grad=True).tanh().sum().backward()

    def test_kernels_change_no_result_and_go_with_the_guards(self):
        def work():
            counts = torch.arange(4, dtype=torch.int32)
            return [counts.div(2, rounding_mode="floor"), counts / 2, torch.tensor(3) / 2, counts.half() / 1e5]

        precondition("aten::div", rule=RULE, remedy="none")(lambda input: None)
        before, table = work(), torch._C._dispatch_dump_table("aten::div.Tensor")
        with guard(strict=True):
            assert torch._C._dispatch_dump_table("aten::div.Tensor") != table
            assert repr(work()) == repr(before)
        assert torch._C._dispatch_dump_table("aten::div.Tensor") == table or dispatcher.KERNELS_STAY

    @pytest.mark.skipif(dispatcher.KERNELS_STAY, reason="this torch cannot remove a kernel")
    @pytest.mark.parametrize(
        ("pool", "start"),
        [
            (ThreadPoolExecutor, lambda pool, call: pool.submit(call, True)),
            (ThreadPool, lambda pool, call: pool.apply_async(call, [True])),
            (ThreadPool, lambda pool, call: pool.map_async(call, [True])),
            (ThreadPool, lambda pool, call: pool.starmap_async(call, [[True]])),
        ],
        ids=["submit", "apply", "map", "starmap"],
    )
    def test_kernels_stay_while_a_pool_is_inside_a_builtin(self, pool, start):
        """As in `pool.submit(torch.div, a, b)`, the thread has no frame outside the standard library."""
        precondition("aten::div", rule=RULE, remedy="none")(lambda input: None)
        table, entered, gate = torch._C._dispatch_dump_table("aten::div.Tensor"), SimpleQueue(), SimpleQueue()
        enter_and_wait = map(methodcaller("__call__"), [partial(entered.put, None), gate.get])
        with pool(1) as threads:
            try:
                with guard(strict=True):
                    start(threads, partial(deque, enter_and_wait))
                    entered.get(timeout=60)
                assert torch._C._dispatch_dump_table("aten::div.Tensor") != table
            finally:
                gate.put(None)
        if pool is ThreadPool:
            threads.join()
        with guard(strict=True):
            pass
        assert torch._C._dispatch_dump_table("aten::div.Tensor") == table

    @pytest.mark.parametrize(
        ("operator", "work"),
        [
            ("remainder", lambda counts: (counts % 3, 7 % counts, counts % 2.5, counts[0] % 3)),
            ("fmod", lambda counts: counts.fmod(3)),
            ("pow", lambda counts: (counts**2, 2.0**counts)),
            ("bitwise_and", lambda counts: counts & 1),
            ("xlogy", lambda counts: (torch.xlogy(counts, 2.0), torch.xlogy(2, counts))),
            ("isin", lambda counts: (torch.isin(counts, 2), torch.isin(2, counts))),
            ("searchsorted", lambda counts: torch.searchsorted(counts, 2.5)),
        ],
    )
    def test_numbers_still_stand_for_tensors(self, operator, work):
        counts = torch.arange(1, 5, dtype=torch.int32)
        before = work(counts)
        precondition(f"aten::{operator}", rule=RULE, remedy="none")(lambda: None)
        with guard(strict=True):
            assert repr(work(counts)) == repr(before)

    @pytest.mark.parametrize("dispatching", [nullcontext, enable_python_dispatcher])
    @pytest.mark.parametrize("device", ["cpu", "meta"])
    @pytest.mark.parametrize("operator", ["add", "mul_", "div", "floor_divide", "copy_"])
    def test_numbers_reach_the_next_kernel_while_the_compiler_dispatches(self, operator, device, dispatching):
        def work():
            with dispatching():
                counts = torch.arange(1, 5, dtype=torch.int32, device=device)
                return repr((getattr(counts, operator)(2), counts.div(2, rounding_mode="floor")))

        before = work()
        precondition(f"aten::{operator}", rule=RULE, remedy="none")(lambda: None)
        with guard(strict=True):
            assert work() == before


@pytest.mark.parametrize("order", [*itertools.permutations(["install", "define", "register"])], ids="-".join)
def test_any_order_of_definition_will_do(order):
    name = next(_names)
    steps = {
        "install": install,
        "define": lambda: define(name).default,
        "register": lambda: precondition(f"shop::{name}", rule=RULE, remedy="pad")(same_sizes),
    }
    for step in order:
        steps[step]()
    for call in getattr(torch.ops.shop, name), getattr(torch.ops.shop, name).default:
        with pytest.raises(UnsafeOperationError):
            call(*unequal())


def test_operator_that_appears_while_the_guards_are_off_is_found():
    name = next(_names)
    precondition(f"shop::{name}", rule=RULE, remedy="pad")(same_sizes)
    guard(lambda: None)()
    overload = define(name).default
    with guard(), pytest.raises(UnsafeOperationError):
        overload(*unequal())


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="this torch lacks custom_op")
@pytest.mark.parametrize("is_installed_first", [False, True])
def test_custom_op_object_names_its_operator(is_installed_first):
    if is_installed_first:
        install()

    @torch.library.custom_op(f"shop::{next(_names)}", mutates_args=())
    def pair(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left.clone()

    precondition(pair, rule=RULE, remedy="pad")(same_sizes)
    for mode in nullcontext, PassingOn:
        with guard(), mode(), pytest.raises(UnsafeOperationError):
            pair(*unequal())
        with guard("log") as found, mode():
            pair(*unequal())
        assert [finding.count for finding in found] == [1]


def test_torchs_own_operator_is_guarded_in_every_spelling():
    seen = []
    precondition("aten::sum.dim_IntList", rule=RULE, remedy="none")(
        lambda input, dim, keepdim: seen.append((dim, keepdim))
    )
    t = torch.ones(2, 3)
    with guard():
        (
            t.sum(1),
            torch.sum(t, axis=np.int64(1), keepdims=False),
            torch.sum(input=t, dim=[1]),
            torch.ops.aten.sum(t, [1]),
        )
        t.sum()
    assert seen == [((1,), False)] * 4


def test_a_pass_is_remembered_and_an_objection_is_not():
    calls = []
    pair = guarded(lambda left, right: calls.append(1) or same_sizes(left, right))
    with guard("log") as found:
        for _ in range(5):
            pair(torch.rand(3), torch.rand(3), scale=float(torch.rand(())))
        assert len(calls) == 1
        for _ in range(5):
            pair(*unequal())
    assert (len(calls), found[0].count) == (6, 5)


BASE = torch.ones(8, 8)
DIFFERENCES = {
    "size": {"right": torch.ones(4, 5)},
    "stride": {"right": torch.ones(4, 4).t()},
    "dtype": {"right": torch.ones(4, 4, dtype=torch.int32)},
    "layout": {"right": torch.ones(4, 4).to_sparse()},
    "requires_grad": {"right": torch.ones(4, 4, requires_grad=True)},
    "grad_fn": {"right": torch.ones(4, 4, requires_grad=True) * 2},
    "negation": {"right": torch._neg_view(torch.ones(4, 4))},
    "alignment": {"right": torch.ones(17)[1:].view(4, 4)},
    "overlap": {"right": BASE.view(-1)[4:20].view(4, 4)},
    "integer": {"shift": -2},
    "numpy integer": {"shift": np.int64(-2)},
    "integer in a tensor": {"shift": torch.tensor(-2)},
    "float": {"scale": -0.0},
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_pass_hides_no_call_that_differs(difference):
    calls = []
    pair = guarded(lambda left, right, shift, scale: calls.append(1))
    usual = {"left": BASE.view(-1)[:16].view(4, 4), "right": torch.ones(4, 4), "shift": -1, "scale": 0.0}
    if "shift" in DIFFERENCES[difference]:
        usual["shift"] = DIFFERENCES[difference]["shift"] + 1
    with guard():
        pair(**usual), pair(**usual | DIFFERENCES[difference])
    assert len(calls) == 2


def test_a_call_with_the_rule_off_is_no_pass():
    pair = guarded()
    install()
    with guard(rules={RULE: "off"}):
        pair(*unequal())
    with pytest.raises(UnsafeOperationError):
        pair(*unequal())


def test_values_are_read_on_every_call_unless_they_are_gone():
    pair = guarded(lambda right: "negative" if right.min() < 0 else None, reads_values=True)
    right = torch.ones(2000)
    with guard(rules={"freed-storage": "off"}):
        pair(torch.ones(1), right)
        with pytest.raises(UnsafeOperationError, match="negative"):
            pair(torch.ones(1), right.neg_())
        right.untyped_storage().resize_(0)
        pair(torch.ones(1), right)


@pytest.mark.parametrize("check", [lambda left: 1 / 0, lambda left: True, lambda left: left.no_such_thing])
def test_a_bug_is_logged_once_and_the_call_goes_ahead(check, caplog):
    pair = guarded(check)
    with guard():
        assert [len(pair(*unequal())) for _ in range(2)] == [3, 3]
    assert len(caplog.records) == 1 and RULE in caplog.text and containment.bugs.pop(RULE)


def asserts(left, right):
    assert left.shape == right.shape, "they differ"


def checks(left, right):
    torch._check(left.shape == right.shape, lambda: "they differ")


def checks_without_a_message(left, right):
    torch._check_value(left.shape == right.shape)


def asserts_through_torch(left, right):
    torch._assert(left.shape == right.shape, "they differ")


@pytest.mark.parametrize("reads_values", [False, True])
@pytest.mark.parametrize("check", [asserts, checks, checks_without_a_message, asserts_through_torch])
def test_a_failed_assertion_is_an_objection(check, reads_values):
    if check in (checks, checks_without_a_message) and not hasattr(torch, "_check"):
        pytest.skip("this torch has no torch._check")
    pair = guarded(check, reads_values=reads_values)
    with guard():
        pair(torch.ones(3), torch.ones(3))
        with pytest.raises(
            UnsafeOperationError, match=r"they differ|`torch._check_value\(left.shape == right.shape\)`"
        ):
            pair(*unequal())


@pytest.mark.parametrize(
    "is_negative",
    [
        lambda right: right.min() < 0,
        lambda right: min(right.tolist()) < 0,
        lambda right: right.numpy().min() < 0,
        lambda right: np.asarray(right).min() < 0,
        lambda right: torch.cat([right.data]).lt(0).any(),
        lambda right: any(each < 0 for each in right),
    ],
)
def test_values_that_are_read_undeclared_are_read_on_each_call(is_negative):
    pair = guarded(lambda right: "negative" if is_negative(right) else None)
    with guard(rules={"freed-storage": "off"}):
        pair(torch.ones(1), torch.ones(SOME))
        with pytest.raises(UnsafeOperationError, match="negative"):
            pair(torch.ones(1), -torch.ones(SOME))
        free(gone := torch.ones(SOME))
        pair(torch.ones(1), gone)


def test_collections_inside_a_precondition_leave_the_stack_of_modes_as_it_was():
    pair, thresholds = guarded(lambda right: "negative" if right.min() < 0 else None), gc.get_threshold()
    with guard():
        pair(torch.ones(1), torch.ones(2))
        gc.set_threshold(1, 10**6)
        try:
            with pytest.raises(UnsafeOperationError, match="negative"):
                pair(torch.ones(1), -torch.ones(2))
        finally:
            gc.set_threshold(*thresholds)
    assert torch._C._len_torch_function_stack() == 0


def test_unknown_argument_names_the_real_ones():
    with pytest.raises(TypeError, match=r"no argument 'rihgt'; choose from .*\(left, right, shift, scale\)"):
        guarded(lambda left, rihgt: None)
    assert RULE not in engine.RULES


def test_unknown_argument_of_a_later_operator_is_logged(caplog):
    name = next(_names)
    precondition(f"shop::{name}", rule=RULE, remedy="pad")(lambda rihgt: "never")
    with guard():
        define(name)(*unequal())
    assert "no argument 'rihgt'" in caplog.text and containment.bugs.pop(RULE)


@pytest.mark.parametrize(
    ("operator", "options", "complaint"),
    [
        ("shop.pair", {}, "is no operator"),
        (torch.add, {}, "is no operator"),
        ("aten::add.Tensr", {}, "has no overload 'Tensr'; it has Tensor"),
        ("aten::add", {"rule": "pair-sizes"}, "after its vendor"),
        ("aten::add", {"rule": "Shop/Pair"}, "lower case"),
        ("aten::add", {"remedy": None}, "remedy is a string"),
    ],
)
def test_bad_declarations_say_what_is_wrong(operator, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        precondition(operator, **{"rule": RULE, "remedy": "pad", **options})(lambda input: None)


def test_running_a_definition_again_replaces_it():
    pair = define()
    for answer in ("'old'", "None"):
        exec(
            f"@precondition(pair, rule=RULE, remedy='')\ndef check(left): return {answer}", {**globals(), "pair": pair}
        )
    with guard() as found:
        pair(*unequal())
    assert not found


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="this torch lacks custom_op")
def test_the_example_of_the_manual_runs_from_the_command_line(tmp_path):
    page = (ROOT / "docs" / "preconditions.md").read_text(encoding="utf-8")
    for name, source in re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", page, re.M | re.S):
        (tmp_path / name).write_text(source)
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}
    ran = python("-m", "safetensorops", "run", "--settings", f"{RULE}=log", "train.py", **options)
    assert ran.returncode == 0 and f"[{RULE}] torch.ops.shop.pair.default: (3,) against (4,)" in ran.stderr, ran.stderr
    assert "differ in shape" in python("-m", "safetensorops", "rules", RULE, **options).stdout
