"""Programs that can tell when one of torch's callables is wrapped. Each must see the same with the guards on."""

import copy
import inspect
import io
import pickle
import traceback
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import safetensorops
from safetensorops._hooks.handlers import find_target, raw_attribute
from safetensorops._runtime import engine, plans
from tests.core.support import needs_native

pytestmark = [needs_native, pytest.mark.filterwarnings("ignore")]

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def program_if(condition):
    return program if condition else lambda function: function


scripting = program_if(hasattr(torch.jit, "script"))


def image(side=6):
    return torch.arange(2.0 * side * side).reshape(1, 2, side, side)


def guarded_operations(x):
    """Safe calls, from every family, that get past the triggers and into the checks."""
    buffer = torch.empty(0, dtype=x.dtype).resize_as_(x).copy_(x, non_blocking=True)
    buffer.data = buffer.to(torch.float64, non_blocking=True)
    alias = torch.empty(0, dtype=torch.float64).set_(buffer)
    doubled = torch.add(alias, alias, out=torch.empty(0, dtype=torch.float64))
    doubled[0, 0] = torch.div(torch.tensor(7), torch.tensor(2), rounding_mode="floor")
    borrowed = torch.from_numpy(np.ones(1)) + torch.from_numpy(doubled.numpy())
    pooled = nn.MaxPool2d(2, dilation=2, padding=1)(borrowed.requires_grad_())
    F.cross_entropy(pooled.flatten(1), torch.tensor([1])).backward()
    return borrowed.grad.share_memory_()


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.MaxPool2d(2, 1), nn.LPPool2d(2.0, 2, 1), nn.AdaptiveAvgPool2d(3))

    def forward(self, x):
        x = self.layers(x).to(torch.float64, non_blocking=True)
        return F.max_pool2d(x, 2, dilation=2) + F.avg_pool2d(x, 2) + F.adaptive_max_pool2d(x, 1)


def reborn(value):
    return pickle.loads(pickle.dumps(value))


def outcome_of(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error)


# Modes and subclasses


@program
def function_mode_sees_the_same_calls():
    seen = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, len(args), sorted(kwargs or ())))
            return func(*args, **(kwargs or {}))

    with Recording():
        guarded_operations(image())
    return seen


@program
def dispatch_mode_sees_the_same_operators():
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Recording():
        guarded_operations(image())
    return seen


@program
def subclass_sees_the_same_calls():
    seen = []

    class Recording(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    x = image().as_subclass(Recording)
    x.data = x.resize_(100).set_(x[:4]).to("cpu", non_blocking=True).data
    return seen, type(torch.neg(x, out=x)) is Recording, type(x.numpy())


@program
def no_mode_is_left_active():
    guarded_operations(image())
    return torch.overrides.has_torch_function((image(),)), torch._C._len_torch_dispatch_stack()


@program
def lazy_module_is_moved_and_materialised():
    layer = nn.LazyConv2d(1, 1).to("cpu", torch.float64, non_blocking=True)
    return layer(image().double()).tolist(), type(layer)


@program
def meta_and_fake_tensors():
    from torch._subclasses import FakeTensorMode

    shapes = []
    for context in (torch.device("meta"), FakeTensorMode()):
        with context:
            shapes.append(Pools()(torch.empty(0).resize_(1, 2, 6, 6)).shape)
    return shapes


# Tracers and compilers


@program
def fx_finds_the_same_targets():
    return [node.target for node in torch.fx.symbolic_trace(Pools()).graph.nodes]


@program
def make_fx_records_the_same_graph():
    from torch.fx.experimental.proxy_tensor import make_fx

    return [make_fx(Pools().layers, tracing_mode=mode)(image()).code for mode in ("real", "fake", "symbolic")]


@program_if(hasattr(torch, "export"))
def export_records_the_same_graph():
    return [torch.export.export(Pools(), (image(),), strict=strict).graph_module.code for strict in (True, False)]


@scripting
def script_compiles_and_saves():
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(Pools()), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return [node.kind() for node in loaded.inlined_graph.nodes()], loaded(image()).tolist()


@scripting
def trace_is_silent_and_general():
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(Pools(), image())
    return [node.kind() for node in traced.inlined_graph.nodes()], traced(image(9)).tolist()


@program
def function_transforms():
    def edit(x):
        return torch.zeros_like(x).copy_(x, non_blocking=True).resize_(3)

    def pool(x):
        return F.max_pool2d(x, 2, padding=1, dilation=2).sum()

    return torch.func.functionalize(edit)(image()).tolist(), torch.vmap(torch.func.grad(pool))(image()).tolist()


# State


@program
def values_versions_and_random_state():
    x = image()
    result = guarded_operations(x)
    return result.tolist(), result._version, x._version, torch.get_rng_state().tolist()


@program
def tensors_stay_plain_and_swappable():
    a, b = image().resize_(100)[:4].clone(), torch.ones(2)
    a.data = a.to("cpu", non_blocking=True)
    if hasattr(torch.utils, "swap_tensors"):
        torch.utils.swap_tensors(a, b)
    return type(a), vars(a), a.tolist(), b.tolist()


@program
def models_copy_and_save():
    model, file = nn.Sequential(Pools(), nn.Linear(1, 1)), io.BytesIO()
    torch.save(model, file)
    return repr(copy.deepcopy(model)), b"safetensorops" in file.getvalue(), b"wrapt" in file.getvalue()


@program
def warning_names_the_callers_line():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.neg(torch.ones(3), out=torch.ones(2))
    return [(warning.category, warning.filename, warning.lineno) for warning in seen]


@program
def torchs_own_error_has_no_further_frames():
    try:
        torch.ones(2).copy_(torch.ones(3), non_blocking=True)
    except RuntimeError as error:
        return type(error), str(error), len(traceback.extract_tb(error.__traceback__))


# Every hooked callable


def targets():
    plan = plans.Plan(engine.members(frozenset(engine.RULES)))
    return [*filter(None, (find_target(route.path) for route in plan.routes)), *plan.callables]


def callables():
    found = [getattr(target.owner, target.attribute) for target in targets()]
    return [value.__func__ if type(value).__name__ == "instancemethod" else value for value in found]  # pybind11's


@program
def native_callables_keep_identity_and_hash():
    stored = [raw_attribute(target.owner, target.attribute) for target in targets() if target.native is not None]
    return [(id(value), hash(getattr(value, "__func__", value))) for value in stored]  # pybind11 wraps its methods


@program
def callables_keep_their_looks():
    kinds = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
    return [
        (
            [getattr(function, name, None) for name in ("__name__", "__doc__")],
            # Hooked where dynamo imported it, it names that module, so that cloudpickle finds it. See docs/limits.md.
            getattr(function, "__name__", None) == "aot_module_simplified" or getattr(function, "__module__", None),
            [isinstance(function, kind) for kind in kinds],
            isinstance(function, types.FunctionType) and inspect.signature(function),
        )
        for function in callables()
    ]


@program
def callables_pickle_and_copy():
    def survives(function):
        return outcome_of(lambda: reborn(function) == function), outcome_of(lambda: copy.deepcopy(function) == function)

    return [(target.path, survives(function)) for target, function in zip(targets(), callables(), strict=True)]


@program
def override_tables_know_the_callables():
    table = torch.overrides.get_testing_overrides()
    return [(function in table, outcome_of(torch.overrides.resolve_name, function)) for function in callables()]


@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
@pytest.mark.parametrize("observe", PROGRAMS, ids=lambda function: function.__name__)
def test_program_cannot_tell(observe, strict):
    torch.manual_seed(0)
    plain = observe()
    torch.manual_seed(0)
    safetensorops.install(strict=strict)
    assert observe() == plain
    assert not safetensorops.findings()
