"""Hooks and rules made for one test, and a call of every kind of site."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from safetensorops import _hooks
from safetensorops._checking.rule import Rule
from safetensorops._hooks.handlers import Handler, Hook, Outcome, Stage, find_target
from safetensorops._hooks.triggers import ALWAYS
from safetensorops._operators.selectors import ANY_ARGUMENT, EVERYTHING, Selector
from safetensorops._runtime import activation, engine

needs_native = pytest.mark.skipif(not _hooks.backend().is_native, reason="it tests the native core")


class Site(NamedTuple):
    path: str
    call: Callable
    """Calls it once, given a vector of four floats."""

    def __str__(self):
        return self.path


def _assign_data(t):
    t.data = t


def _assign_item(t):
    t[0] = 1.0


SITES = [
    Site("torch.Tensor.to", lambda t: t.to("cpu", non_blocking=True)),  # a method with keywords
    Site("torch.Tensor.numel", lambda t: t.numel()),  # without arguments
    Site("torch.Tensor.apply_", lambda t: t.apply_(float)),  # with one
    Site("torch.Tensor.data", _assign_data),
    Site("torch.Tensor.__getitem__", lambda t: t[1:]),
    Site("torch.Tensor.__setitem__", _assign_item),
    Site("torch.neg", lambda t: torch.neg(t, out=t)),  # a builtin that takes a tuple
    Site("torch.overrides.has_torch_function_unary", lambda t: torch.overrides.has_torch_function_unary(t)),  # METH_O
    Site("torch._C._has_torch_function_variadic", lambda t: torch._C._has_torch_function_variadic(t, t)),  # a vector
    Site("torch._C._is_alias_of", lambda t: torch._C._is_alias_of(t, t)),  # pybind11
]
by_site = pytest.mark.parametrize("site", SITES, ids=str)


class PassingOn(TorchFunctionMode):
    """Shows each call to the hooks a second time, as any mode does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def handler(callback, stage=Stage.BEFORE, *, when=ALWAYS, outcome=Outcome.ANY):
    return Handler(when, callback, stage, outcome)


def anywhere(names):
    return EVERYTHING if ANY_ARGUMENT in names else Selector.of(set(), set(names))


@contextmanager
def hooked(path, *handlers):
    placed = [each._replace(trigger=each.trigger.placed(anywhere)) for each in handlers]
    plan = _hooks.Plan(lambda _: Hook(placed, Selector.of(set(), {"out"})))
    plan.add(find_target(path), None)
    _hooks.activate(plan)
    try:
        yield
    finally:
        _hooks.activate(None)


@contextmanager
def counted(path, **options):
    """Gives the list of the positional arguments of each call."""
    calls = []
    with hooked(path, handler(lambda args, kwargs: calls.append(args), **options)):
        yield calls


def new_rule(name, **options):
    return Rule(name, summary="A test.", explanation="A test.", remedy="mend it", **options)


@contextmanager
def only_rules(*rules):
    """Put these rules in place of the package's own."""
    named = {rule.name: rule for rule in rules}
    tiers = {rule.name: rule.strict for rule in rules}
    with mock.patch.dict(engine.RULES, named, clear=True), mock.patch.dict(engine.TIERS, tiers, clear=True):
        _forget_rules()
        try:
            yield
        finally:
            activation.uninstall()
            _forget_rules()


def _forget_rules():
    engine.forget_plans()
    activation._resolve.cache_clear()


def unsafe_call():
    """A call that rule invalid-size objects to, and that is harmless where it is let through."""
    try:
        torch.empty(0).resize_(-1)
    except RuntimeError as error:
        if hasattr(error, "finding"):
            raise


def is_refused():
    try:
        unsafe_call()
    except RuntimeError:
        return True
    return False
