"""Calls are bound by torch's schemas, and what they read and write comes from there."""

import importlib
from collections import defaultdict

import numpy as np
import pytest
import torch

from safetensorops._checking import handlers
from safetensorops._checking.guards import EVERY_OPERATOR, Operator
from safetensorops._compat import private
from safetensorops._hooks.handlers import find_target
from safetensorops._operators import bindings, corrections, routes, schemas
from safetensorops._operators.binding import Binder
from safetensorops._runtime import engine, operators
from tests.isolation import python
from tests.release import IS_THE_TESTED_RELEASE

ROUTES = {route.path.removeprefix("torch."): route for route in operators.python_routes()}
A, B, C, D = (torch.ones(2, 2) for _ in range(4))
INDEX = torch.tensor([0])


def bind(path, *args, **kwargs):
    return Binder(ROUTES[path]).bind(args, kwargs)


def identities(tensors):
    return sorted(map(id, tensors))


@pytest.mark.parametrize(
    ("call", "overload", "expected"),
    [
        (lambda: bind("sum", A, axis=np.int32(1), keepdims=True), "dim_IntList", {"dim": (1,), "keepdim": True}),
        (lambda: bind("add", x1=A, x2=B), "Tensor", {"self": A, "other": B, "alpha": 1}),
        (lambda: bind("Tensor.add_", A, 2, B), "Tensor", {"other": B, "alpha": 2}),
        (lambda: bind("addmm", 2, A, 3, B, C), "", {"beta": 2, "alpha": 3, "mat2": C}),
        (lambda: bind("Tensor.resize_", A, 2, torch.tensor(3)), "", {"size": (2, 3)}),
        (lambda: bind("max_pool2d", A, 3), "", {"kernel_size": (3, 3), "stride": (), "dilation": (1, 1)}),
        (lambda: bind("Tensor.where", A, B, C), "self", {"self": A, "condition": B}),
        (lambda: bind("max", A, 1, out=(B, C)), "dim_max", {"max": B, "max_values": C}),
        (lambda: bind("Tensor.half", A), "", {"dtype": torch.float16}),
        (lambda: bind("Tensor.to", A, B, True), "", {"other": B, "non_blocking": True, "copy": False}),
        (lambda: bind("Tensor.copy_", A, other=B), "", {"src": B}),
    ],
)
def test_spellings_are_bound_to_the_schemas_names(call, overload, expected):
    bound = call()
    assert bound.schema.overload == overload
    assert all(
        bound[name] is value if torch.is_tensor(value) else bound[name] == value for name, value in expected.items()
    )


def test_calls_that_torch_would_reject_are_not_bound():
    assert [bind("add", A), bind("add", A, B, alhpa=2), bind("max", A, 1, out=(B,)), bind("sum", A, "x", 1.5, 3)] == [
        None
    ] * 4


def test_replacements_go_where_the_arguments_came_from():
    assert bind("Tensor.resize_", A, 2, 3).replacing(size=(6,)) == ((A, (6,)), {})
    assert bind("sum", A, axis=1).replacing(dim=0, keepdim=True) == ((A,), {"axis": 0, "keepdim": True})
    args, kwargs = bind("max", input=A, dim=1, out=(B, C)).replacing(self=D, max_values=A)
    assert not args and kwargs["input"] is D and identities(kwargs["out"]) == identities([B, A])


@pytest.mark.parametrize(
    ("call", "reads", "writes"),
    [
        (lambda: bind("Tensor.add_", A, B), [A, B], [A]),
        (lambda: bind("Tensor.copy_", A, B), [B], [A]),
        (lambda: bind("mm", A, B, out=C), [A, B], [C]),
        (lambda: bind("_foreach_mul_", [A, B], [C, D]), [A, B, C, D], [A, B]),
        (lambda: bind("Tensor.view_as", A, B), [], []),
        (lambda: bind("zeros_like", A), [], []),
        (lambda: bind("Tensor.t_", A), [], []),
        (lambda: bind("Tensor.is_same_size", A, B), [], []),
        (lambda: bind("Tensor.__bool__", A), [A], []),
        (lambda: bind("Tensor.float", A), [], []),
        (lambda: bind("Tensor.type_as", A, INDEX), [A], []),
        (lambda: bind("Tensor.__getitem__", A, (slice(1), None)), [], []),
        (lambda: bind("Tensor.__getitem__", A, (slice(1), INDEX)), [A, INDEX], []),
        (lambda: bind("Tensor.mul", A, torch.ones(0, 2, 2)), [], []),
        (lambda: bind("batch_norm", A, None, None, B, C, True, 0.1, 0.1, False), [A, B, C], [B, C]),
        (lambda: bind("batch_norm", A, None, None, B, C, False, 0.1, 0.1, False), [A, B, C], []),
    ],
)
def test_reads_and_writes(call, reads, writes):
    assert (identities(call().reads), identities(call().writes)) == (identities(reads), identities(writes))


def test_every_route_has_readable_schemas():
    without = [path for path, route in ROUTES.items() if not Binder(route).schemas]
    assert "from_numpy" in without and len(without) < 60, without


def schemas_by_any_route(operator):
    by_hand = [schema for route in ROUTES.values() if route.operator == operator for schema in route.schemas()]
    return schemas.schemas_of(operator) + by_hand


def find_importing(path):
    if ":" in path:
        importlib.import_module(path.partition(":")[0])
    return find_target(path)


OWNERS = {owner for rule in engine.RULES.values() for owner in (rule, *rule.needs)}
GUARDS = [(owner, guard) for owner in OWNERS for guard in owner.guards]


@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases lack some")
def test_every_target_resolves():
    """An absent target is skipped in silence, so a slip in a name would switch a guard off."""
    absent = [
        f"{rule.name}: {target}"
        for rule, guard in GUARDS
        for target in guard.targets
        if target is not EVERY_OPERATOR and str(target) not in private.OPTIONAL_TARGETS
        if not (find_importing(target) if isinstance(target, str) else schemas_by_any_route(target.name))
    ]
    assert absent == []


@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases lack some")
def test_every_check_and_trigger_fits_its_operators():
    """A parameter with a default may be absent from some schemas, but one that all lack is a slip."""
    asked, offered = defaultdict(set), defaultdict(list)
    for _, guard in GUARDS:
        for operator in guard.targets:
            is_named = isinstance(operator, Operator) and operator is not EVERY_OPERATOR
            if is_named and (found := schemas_by_any_route(operator.name)):
                handlers.require_fit(guard, operator, found)
                if not handlers.takes_raw_args(guard):
                    key = (
                        guard.function.__module__,
                        guard.function.__name__,
                    )  # contracts share one
                    values = getattr(guard, "reads_values", ())
                    values = () if isinstance(values, bool) else values
                    asked[key].update(handlers.parameters_of(guard.function).names, values)
                    asked[key].update(name.rpartition(".")[2] for name in guard.when.names)
                    offered[key] += found
    unknown = {
        f"{key[1]}({name})"
        for key, names in asked.items()
        for name in names - bindings.EXTRA_KEYWORDS
        if all(handlers.parameters_of(bind).lacking_in(schema, [name]) for schema in offered[key])
    }
    assert len(asked) > 30 and unknown <= {"supply_after_set(former)"}


@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases lack some")
def test_corrections_name_real_operators():
    tables = [
        value for name, value in vars(corrections).items() if name.isupper() and isinstance(value, (dict, frozenset))
    ]
    names = {
        name for table in tables for name in table if isinstance(name, str) and name.startswith(("aten::", "c10d::"))
    }
    names -= {"aten::align_as", "aten::align_tensors", "aten::rename_"}  # named tensors, which older releases have
    assert len(names) > 100 and sorted(name for name in names if not schemas_by_any_route(name)) == []


def test_operator_objects_are_named():
    names = map(routes.name_of, (torch.ops.aten.add, torch.ops.aten.add.out, torch.ops.aten.sum.default, torch.add))
    assert list(names) == ["aten::add", "aten::add.out", "aten::sum.default", None]


@pytest.mark.slow
def test_every_call_that_torchs_samples_make_is_bound():
    ended = python("-m", "tests.opinfo", "--samples=3", "--bind", seconds=3000)
    assert ended.returncode == 0, ended.stdout + ended.stderr
