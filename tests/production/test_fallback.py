"""What the wrapt backend could break. These hold for the native one too, so they run on both."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch._dynamo
from torch import nn
from torch.overrides import TorchFunctionMode

import safetensorops
from safetensorops import UnsafeOperationError
from safetensorops._hooks import wrapped
from safetensorops._hooks.handlers import Handler, Hook, find_target
from safetensorops._hooks.triggers import ALWAYS

pytestmark = pytest.mark.core

NAMES = ("to", "copy_", "resize_", "set_", "data")


class Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        return function(*args, **(kwargs or {}))


def test_tensors_methods_keep_their_identity_and_uninstall_leaves_nothing():
    methods, namespace = [getattr(torch.Tensor, name) for name in NAMES], dict(vars(torch.Tensor))
    safetensorops.install()
    assert all(getattr(torch.Tensor, name) is method for name, method in zip(NAMES, methods, strict=True))
    safetensorops.uninstall()
    assert dict(vars(torch.Tensor)) == namespace


def test_lazy_module_moves_and_materialises():
    safetensorops.install()
    layer = nn.LazyLinear(2).to(torch.float64).to("cpu", non_blocking=True)
    assert layer(torch.ones(1, 3, dtype=torch.float64)).shape == (1, 2)


def test_mode_sees_torchs_own_method_and_a_finding_counts_once():
    resize, tensor = torch.Tensor.resize_, torch.zeros(4)
    safetensorops.install("log")
    with Recorder() as recorder, pytest.raises(RuntimeError):
        tensor.resize_(-1, 2)
    assert len(recorder.functions) == 1 and recorder.functions[0] is resize
    assert {finding.count for finding in safetensorops.findings()} == {1}


def test_subclass_is_guarded_through_super():
    class Resizing(torch.Tensor):
        def resize_(self, *sizes):
            return super().resize_(*sizes)

    safetensorops.install()
    with pytest.raises(UnsafeOperationError):
        torch.zeros(4).as_subclass(Resizing).resize_(-1, 2)


def test_hooked_callables_can_be_pickled_and_copied():
    safetensorops.install()
    for function in (torch.Tensor.resize_, torch.save, nn.MaxPool2d(2).__init__, torch.zeros(2).resize_):
        for again in (pickle.loads(pickle.dumps(function)), copy.copy(function), copy.deepcopy(function)):
            assert again.__name__ == function.__name__
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save


def test_guard_is_back_after_a_mock():
    safetensorops.install()
    with mock.patch.object(torch.Tensor, "resize_", return_value="mocked"):
        assert torch.zeros(4).resize_(-1, 2) == "mocked"
    with pytest.raises(UnsafeOperationError):
        torch.zeros(4).resize_(-1, 2)


def test_compiler_makes_one_graph():
    def forward(x):
        y = torch.empty_like(x).copy_(x, non_blocking=True)
        return torch.Tensor.to(y, torch.float64).to("cpu", non_blocking=True) + x.data

    graphs = []
    safetensorops.install()
    compiled = torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert [compiled(torch.ones(2)).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert len(graphs) == 1


def test_call_between_graphs_is_guarded():
    def forward(x):
        y = x + 1
        torch._dynamo.graph_break()
        return outside_the_graph(y) * 2

    outside_the_graph = torch._dynamo.disable(lambda y: y.resize_(-1, 2))
    safetensorops.install()
    with pytest.raises(UnsafeOperationError):
        torch.compile(forward, backend="eager")(torch.ones(2))


class Greeter:
    def __init__(self, name="first"):
        self.name = name

    def greet(self, greeting):
        return f"{greeting} {self.name}"

    @classmethod
    def shout(cls, greeting):
        return greeting.upper()


@pytest.mark.parametrize(
    ("method", "replace", "expected"),
    [
        ("greet", lambda args: (Greeter("second"), "bye"), "bye second"),
        ("greet", lambda args: (args[0], "bye"), "bye first"),
        ("shout", lambda args: (args[0], "bye"), "BYE"),
    ],
)
def test_handler_replaces_arguments_and_hears_the_result(method, replace, expected):
    results = []

    def before(args, kwargs):
        return replace(args), kwargs, lambda result, error: results.append(result)

    target = find_target(f"{__name__}.Greeter.{method}")
    wrapped.activate([(target, Hook([Handler(ALWAYS, before)]))])
    try:
        assert getattr(Greeter(), method)("hello") == expected
    finally:
        wrapped.activate([])
    assert results == [expected]
