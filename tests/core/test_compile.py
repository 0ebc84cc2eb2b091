"""torch.compile makes the same graphs with the guards as without, and never compiles a frame of ours."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

import safetensorops
from safetensorops import guard
from tests.compiler_watch import OUR_FILES
from tests.isolation import script

dynamo = pytest.importorskip("torch._dynamo")
pytestmark = pytest.mark.skipif(not hasattr(torch, "compiler"), reason="this torch predates torch.compiler")


class Compilation(NamedTuple):
    results: list
    graphs: int
    breaks: int


def observe(make_step, backend="eager"):
    """Call `make_step(compile)` and then run the step several times."""
    graphs = []

    def counting(graph, examples):
        graphs.append(graph)
        return dynamo.lookup_backend(backend)(graph, examples)

    dynamo.reset()
    dynamo.utils.counters.clear()
    step = make_step(lambda function, **options: torch.compile(function, backend=counting, **options))
    results = [step(torch.full((1, 2, 4, 4), float(i))).tolist() for i in range(3)]
    codes = filter(None, (reference() for reference in dynamo.convert_frame.input_codes.seen))
    assert not [code for code in codes if code.co_filename.startswith(OUR_FILES)]
    return Compilation(results, len(graphs), sum(dynamo.utils.counters["graph_break"].values()))


def whole(x):
    staged = torch.empty_like(x).copy_(x, non_blocking=True).to(torch.float64)
    return nn.MaxPool2d(2)(staged + staged.data).sin()


def broken(x):
    y = x + 1
    y.resize_(64)
    y.set_(torch.ones(4))
    y.data = torch.from_numpy(torch.ones(4).numpy())
    dynamo.graph_break()
    torch.empty(0).untyped_storage().resize_(16)
    return y * x.sum()


def around_the_compiled(function, guard, compile):
    return guard(compile(function))


def inside_the_compiled(function, guard, compile):
    return compile(guard(function))


def called_from_the_compiled(function, guard, compile):
    inner = guard(function)
    return compile(lambda x: inner(x * 2) + 1)


def decorating_in_the_compiled(function, guard, compile):
    return compile(lambda x: guard(function)(x * 2) + 1)


def on_a_forward_method(function, guard, compile):
    class Model(nn.Module):
        @guard
        def forward(self, x):
            return function(x)

    return compile(Model())


def on_and_off_by_turns(function, guard, compile):
    compiled = compile(function)
    guarded = guard(compiled)
    return lambda x: compiled(x) + guarded(x)


ARRANGEMENTS = [
    around_the_compiled,
    inside_the_compiled,
    called_from_the_compiled,
    decorating_in_the_compiled,
    on_a_forward_method,
    on_and_off_by_turns,
]


def unguarded(function):
    return function


@pytest.mark.parametrize(("function", "fullgraph"), [(whole, True), (whole, False), (broken, False)])
@pytest.mark.parametrize("arrange", ARRANGEMENTS)
def test_a_decorator_changes_nothing(arrange, function, fullgraph):
    def under(decorator):
        return observe(lambda compile: arrange(function, decorator, lambda f: compile(f, fullgraph=fullgraph)))

    assert under(guard) == under(unguarded)


def shrunk_before_backward(x):
    spare, weight = torch.ones(8), torch.ones(4, requires_grad=True)
    dynamo.graph_break()
    spare.untyped_storage().resize_(4)
    (x * weight).sum().backward()
    spare.untyped_storage().resize_(32)
    return weight.grad


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, gradient: gradient * 2)


def backward_through_python(x):
    weight = torch.ones(4, requires_grad=True)
    torch.compiler.disable(Doubled.apply)(x * weight).sum().backward()
    return weight.grad


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("function", [whole, broken, shrunk_before_backward, backward_through_python])
def test_install_changes_nothing(function, strict):
    plain = observe(lambda compile: compile(function), "aot_eager")
    safetensorops.install("log", strict=strict)
    assert observe(lambda compile: compile(function), "aot_eager") == plain


def test_a_block_inside_a_graph_changes_nothing():
    def with_block(x):
        with guard("warn", rules={"invalid-size": "off"}):
            return whole(x)

    assert observe(lambda compile: compile(with_block, fullgraph=True)) == observe(lambda compile: compile(whole))


def test_a_graph_break_inside_a_block_costs_what_it_does_in_any_context_manager():
    class Inert:
        def __enter__(self):
            pass

        def __exit__(self, kind, error, traceback):
            pass

    def under(manager):
        def step(x):
            with manager():
                return broken(x)

        return observe(lambda compile: compile(step))

    assert under(guard) == under(Inert)


def test_a_guarded_generator_is_traced_like_a_plain_one():
    def halves(x):
        yield x / 2
        yield x / 4

    def under(decorator):
        generate = decorator(halves)
        return observe(lambda compile: compile(lambda x: sum(generate(x))))

    assert under(guard) == under(unguarded)


@pytest.mark.parametrize("arrange", [around_the_compiled, inside_the_compiled, called_from_the_compiled])
def test_code_between_graphs_is_guarded(arrange):
    @torch.compiler.disable
    def resize(x):
        x.clone().resize_(-1)

    def step(x):
        resize(x + 1)
        return x * 2

    with pytest.raises(safetensorops.UnsafeOperationError, match="invalid-size"):
        observe(lambda compile: arrange(step, guard, compile))


def test_many_guarded_functions_do_not_share_a_recompile_limit():
    def many(compile):
        steps = [compile(guard(eval(f"lambda x: x + {i}"))) for i in range(12)]
        return lambda x: sum(step(x) for step in steps)

    assert observe(many).graphs == 12


def test_first_use_of_the_package_may_be_inside_a_graph():
    ended = script("""
        import safetensorops
        import torch

        def step(x):
            with safetensorops.guard():
                return x + 1

        assert torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
    """)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("variable", ["", pytest.param("warn", marks=pytest.mark.slow)])
def test_function_may_be_decorated_before_torch_is_imported(variable):
    source = """
        import safetensorops

        @safetensorops.guard(strict=True)
        def step(x):
            return x + count_scopes()

        import torch

        count_scopes = torch.compiler.disable(lambda: len(safetensorops._findings.context.open_scopes))
        assert torch.compile(step, backend="eager")(torch.zeros(1)).item() == 1
    """
    ended = script(source, env={"SAFETENSOROPS": variable})
    assert ended.returncode == 0, ended.stderr


@pytest.mark.slow
@pytest.mark.parametrize("arrange", ARRANGEMENTS)
@pytest.mark.parametrize("function", [whole, broken])
def test_inductor_makes_the_same_graphs(function, arrange):
    def under(decorator):
        return observe(lambda compile: arrange(function, decorator, compile), "inductor")

    assert under(guard) == under(unguarded)
