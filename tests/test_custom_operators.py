"""A custom operator is held to its schema and its fake kernel, with no precondition written by anyone."""

import ctypes
import itertools
import re
import typing
import weakref

import pytest
import torch

from safetensorops import UnsafeOperationError, guard
from safetensorops._compat.custom_operators import is_custom
from tests.core.support import needs_native
from tests.isolation import script

pytestmark = [needs_native, pytest.mark.skipif(torch.__version__ < "2.6", reason="it lacks register_fake")]
pytest.importorskip("torch._dynamo")

_names = (f"op{number}" for number in itertools.count())
_library = torch.library.Library("promises", "DEF")


def define(signature, kernel, fake=None, key="CPU"):
    name = next(_names)
    _library.define(name + signature)
    _library.impl(name, kernel, key)
    if fake is not None:
        torch.library.register_fake(f"promises::{name}", fake, lib=_library)
    return getattr(torch.ops.promises, name)


def messages(call):
    with guard() as found:
        call()
    return [finding.message for finding in found]


def two():
    return torch.ones(2, 3), torch.ones(2, 3)


@pytest.mark.parametrize(
    ("declared", "kernel", "true"),
    [
        ("(Tensor x, Tensor y) -> Tensor", lambda x, y: y.add_(1) + 1, "(Tensor x, Tensor(a!) y) -> Tensor"),
        ("(Tensor x, Tensor? y) -> Tensor", lambda x, y: y.t(), "(Tensor x, Tensor(a)? y) -> Tensor(a)"),
        ("(Tensor(a!) x, Tensor y) -> Tensor", lambda x, y: x.add_(y), "(Tensor(a!) x, Tensor y) -> Tensor(a!)"),
        (
            "(Tensor(a!) x, Tensor xs) -> (Tensor, Tensor)",
            lambda x, xs: (x + 1, xs[0].zero_()),
            "(Tensor(a!) x, Tensor(b!) xs) -> (Tensor, Tensor(b!))",
        ),
    ],
)
def test_finding_gives_a_schema_that_is_true(declared, kernel, true):
    (message,) = messages(lambda: define(declared, kernel)(*two()))
    assert re.search(r"`promises::op\d+(.*)`", message)[1] == true
    assert messages(lambda: define(true, kernel)(*two())) == []


def test_write_to_a_member_of_a_list_is_found_through_custom_op():
    @torch.library.custom_op(f"promises::{next(_names)}", mutates_args=())
    def clear_last(tensors: typing.Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[-1].zero_() + 1

    (message,) = messages(lambda: clear_last([*two()]))
    assert "(Tensor(a!)[] tensors) -> Tensor" in message


@pytest.mark.parametrize(
    ("kernel", "difference"),
    [
        (lambda x: x[1:].clone(), "size (1, 3), but its fake kernel says (2, 3)"),
        (lambda x: x.int(), "dtype torch.int32, but its fake kernel says torch.float32"),
        (lambda x: x.t().contiguous().t(), "strides (1, 2), but its fake kernel says (3, 1)"),
    ],
)
def test_result_is_compared_with_the_fake_kernels(kernel, difference):
    (message,) = messages(lambda: define("(Tensor x) -> Tensor", kernel, torch.empty_like)(torch.ones(2, 3)))
    assert message.endswith(difference)


def test_fault_that_only_some_sizes_show_is_found():
    halve = define("(Tensor x) -> Tensor", lambda x: x[::2].clone(), lambda x: x.new_empty(len(x) // 2))
    assert messages(lambda: [halve(torch.ones(size)) for size in (4, 6)]) == []
    assert len(messages(lambda: halve(torch.ones(7)))) == 1


def test_only_the_strict_tier_sees_a_write_through_a_pointer():
    clear = define("(Tensor x) -> int", lambda x: ctypes.memset(x.data_ptr(), 0, 4) and 0)
    assert messages(lambda: clear(torch.ones(2))) == []
    with guard(strict=True):
        for _ in range(2):
            with pytest.raises(UnsafeOperationError, match="writes x"):
                clear(torch.ones(2))


def test_each_signature_costs_one_look_and_endless_new_ones_none():
    looks = []
    same = define("(Tensor x, int n) -> Tensor", lambda x, n: x + 1, lambda x, n: looks.append(n) or x + 1)
    with guard():
        for size in (5, 6, 5, 6):
            same(torch.ones(size), size)
        assert looks == [5, 6]
        for size in range(7, 300):
            same(torch.ones(size), size)
    assert len(looks) == 65


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("fake", [torch.empty_like, lambda x: x.view(7)], ids=["sound", "failing"])
def test_look_keeps_nothing_alive_and_draws_no_number(fake, strict, without_gc):
    noisy = define("(Tensor x) -> Tensor", torch.neg, lambda x: fake(torch.rand_like(x)))
    x, state = torch.ones(4), torch.get_rng_state()
    with guard(strict=strict):
        storages = [weakref.ref(each.untyped_storage()) for each in (x, noisy(x))]
        del x
        assert [each() for each in storages] == [None, None] and torch.equal(torch.get_rng_state(), state)


def test_honest_operators_are_left_alone(caplog):
    runs, x = [], torch.ones(1, 3)
    honest = [
        define("(Tensor x) -> Tensor", lambda x: x.add_(1)[0], key="CompositeImplicitAutograd"),
        define("(Tensor x) -> Tensor", lambda x: runs.append(x.device) or x + 1, key="CompositeExplicitAutograd"),
        define("(Tensor x) -> Tensor", lambda x: x.nonzero(), lambda x: x.nonzero()),
        define("(Tensor x) -> Tensor", lambda x: x + 1, lambda x: x.view(7)),
        define("(Tensor x) -> Tensor", lambda x: x + 1, lambda x: x.new_empty_strided((1, 3), (99, 1))),
    ]
    halves = define("(Tensor(a!) x, Tensor y) -> ()", lambda x, y: x.add_(y).sum() and None)
    product = define("(Tensor x) -> Tensor", lambda x: x @ x.t(), lambda x: x.new_empty(1, 1))
    with guard(strict=True):
        for operator in honest:
            operator(x)
        halves(*torch.ones(4).chunk(2))
        with torch.inference_mode():
            honest[1](torch.full((2,), torch.nan))
        with torch.autocast("cpu"):
            product(x)
    assert (runs, caplog.records) == ([x.device] * 2, [])


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it does not say which calls it keeps")
def test_call_that_the_compiler_drops_is_found_unless_it_is_kept():
    calls = []
    note = define("(Tensor x) -> ()", lambda x: calls.append(1), lambda x: None)

    def run():
        torch._dynamo.reset()
        torch.compile(lambda x: (note(x), x.sin())[1], backend="aot_eager")(torch.ones(2))

    (message,) = messages(run)
    assert "(Tensor(a!) x) -> ()" in message and not calls
    torch.fx.node.has_side_effect(note.default)
    assert messages(run) == [] and calls


@pytest.mark.slow
def test_no_operator_of_torchs_counts_as_custom():
    ended = script("""
        import torch, torch._inductor.compile_fx, torch.distributed.fsdp, torch.distributed.tensor
        print(*torch._C._dispatch_get_all_op_names())
    """)
    assert "aten::add.Tensor" in ended.stdout and [*filter(is_custom, ended.stdout.split())] == []
