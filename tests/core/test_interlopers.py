"""Other people's code that cuts into a check finds torch as the program has it."""

import bdb
import gc
import signal
import sys
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import safetensorops
from safetensorops import _hooks
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._runtime import engine
from tests.core.support import new_rule, only_rules

pytestmark = pytest.mark.skipif(not _hooks.backend().is_native, reason="needs the native core")


class Functions(TorchFunctionMode):
    seen = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen += 1
        return function(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    seen = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen += 1
        return function(*args, **kwargs or {})


def state():
    with Functions() as functions, Operators() as operators:
        torch.ones(1)
    return functions.seen > 0, operators.seen > 0, torch.is_grad_enabled()


class Handler:
    def __init__(self, states):
        self.states = states

    def __call__(self, *_):
        self.states.append(state())

    def method(self, *_):
        self.states.append(state())


def states_around(interrupt, states, prepare=lambda: None):
    rule = new_rule("cut-into")

    @rule.before("torch.abs")
    def check(*_):
        with no_modes_no_grad():
            interrupt()
            states.append(state())

    with only_rules(rule):
        safetensorops.install()
        prepare()
        torch.abs(torch.ones(1))
    return states


@pytest.mark.parametrize("is_set_first", [True, False])
@pytest.mark.parametrize(
    "make",
    [Handler, lambda s: Handler(s).method, lambda s: lambda *_: s.append(state()), lambda s: partial(Handler(s), 0)],
    ids=["object", "method", "function", "partial"],
)
def test_signal_handler_finds_the_switches_lifted(make, is_set_first):
    handler, former = make(states := []), signal.getsignal(signal.SIGUSR1)
    prepare = partial(signal.signal, signal.SIGUSR1, handler)
    try:
        if is_set_first:
            prepare()
        states_around(partial(signal.raise_signal, signal.SIGUSR1), states, *[prepare] * (not is_set_first))
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert states == [(True, True, True), (False, False, False)]


def test_finalizer_finds_the_switches_lifted(without_gc):
    states, callbacks = [], gc.callbacks.copy()

    class Garbage:
        def __del__(self):
            states.append(state())

    def litter():
        garbage = Garbage()
        garbage.cycle = garbage

    assert states_around(partial(gc.collect, 0), states, litter) == [(True, True, True), (False, False, False)]
    assert gc.callbacks == callbacks


@pytest.mark.parametrize("error", [bdb.BdbQuit, ValueError])
def test_what_a_debugger_raises_in_a_check_reaches_the_program(error):
    def inside():
        pass

    def trace(frame, event, argument):
        if frame.f_code is inside.__code__:
            raise error

    former = sys.gettrace()
    try:
        with pytest.raises(error):
            states_around(inside, [], partial(sys.settrace, trace))
    finally:
        sys.settrace(former)


def test_signal_handler_inside_a_kernel_of_the_strict_tier_has_autograd():
    if reason := engine.why_inactive("cpp-callers"):
        pytest.skip(reason)
    weight, graphs, rule = torch.ones(1, requires_grad=True), [], new_rule("cut-into")

    @rule.requires("aten::_cdist_forward", cache_by_signature=False)
    def check(p):
        signal.raise_signal(signal.SIGUSR1)

    former = signal.signal(signal.SIGUSR1, lambda *_: graphs.append((weight * 2).grad_fn is not None))
    try:
        with only_rules(rule, engine.RULES["cpp-callers"]):
            safetensorops.install(strict=True)
            assert torch.cdist(weight[None], weight[None], p=3).grad_fn is not None
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert graphs == [True]
