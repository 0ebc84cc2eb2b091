"""install() and uninstall(): what they change, what they leave, and how they fail."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from safetensorops import _hooks, guard, install, is_installed, uninstall
from safetensorops._hooks import handlers, selftest, wrapped
from tests.core.support import is_refused, needs_native, new_rule, only_rules
from tests.isolation import isolated

pytestmark = pytest.mark.core


def attributes_of_torch():
    """The identity of everything in torch's modules and in their classes."""
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == "torch"]
    classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
    return {(id(owner), name): id(value) for owner in modules + classes for name, value in vars(owner).items()}


def test_second_install_replaces_the_options_and_one_uninstall_ends_it():
    install("log", rules={"shared-growth": "off"})
    assert is_installed() and not is_refused()
    install()
    install()
    assert is_refused()
    uninstall()
    assert not is_installed() and not is_refused()
    uninstall()


def test_uninstall_restores_every_attribute():
    install(strict=True)  # the first may import more of torch
    uninstall()
    before = attributes_of_torch()
    install(strict=True)
    uninstall()
    assert attributes_of_torch() == before


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.fixture
def counting_rule():
    rule, calls = new_rule("counting"), []
    rule.before("torch.nn.Identity.__init__", "torch.Tensor.abs", "torch.abs", runs_on_fallback=True)(
        lambda *_: calls.append(1)
    )
    with only_rules(rule):
        yield calls


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (torch.nn.Identity, "__init__", torch.nn.Identity),
        (torch.Tensor, "abs", lambda: torch.ones(1).abs()),
        (torch, "abs", lambda: torch.abs(torch.ones(1))),
    ],
)
class TestAnotherLibrarysPatch:
    def test_made_before_ours(self, owner, name, call, counting_rule):
        handlers._targets.clear()
        with mock.patch.object(owner, name, passing_on(getattr(owner, name))) as theirs:
            install()
            call()
            uninstall()
            assert vars(owner)[name] is theirs
        handlers._targets.clear()
        assert len(counting_rule) == 1

    def test_made_over_ours(self, owner, name, call, counting_rule):
        if owner is torch.Tensor and not _hooks.backend().is_native:
            pytest.skip("on wrapt, a patch of a Tensor method wraps torch's own and not ours")
        install()
        with mock.patch.object(owner, name, passing_on(getattr(owner, name))) as theirs:
            call()
            uninstall()
            call()
            assert vars(owner)[name] is theirs and len(counting_rule) == 1
        install()
        call()
        assert len(counting_rule) == 2


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("switch_on", [install, lambda: guard().__enter__()])
def test_switching_on_is_all_or_nothing(switch_on, error):
    activate, failures = wrapped.activate, [error]

    def failing_once(hooks):
        activate(hooks)
        if failures:
            raise failures.pop()

    with mock.patch.object(wrapped, "activate", failing_once), pytest.raises(error):
        switch_on()
    assert not is_installed() and not is_refused()


def test_scope_that_ends_in_the_middle_of_a_switch_is_not_lost():
    """As when a signal handler or the collector closes a generator."""
    activate, early = wrapped.activate, guard("off", rules={"shared-growth": "raise"})
    interruptions = [lambda: early.__exit__(None, None, None), guard("raise", strict=True)(lambda: None)]

    def interrupted(hooks):
        while interruptions:
            interruptions.pop()()
        activate(hooks)

    early.__enter__()
    with mock.patch.object(wrapped, "activate", interrupted):
        install()
    assert is_refused()
    uninstall()
    assert not is_installed() and not is_refused()


def test_threads_may_switch_at_once():
    def switch(_):
        install()
        with guard():
            uninstall()
            return is_refused()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(switch, range(100)))
    assert not is_installed() and not is_refused()


@needs_native
def test_self_test_notices_a_hook_that_misses_calls(monkeypatch):
    assert selftest.hook_problem() is None
    monkeypatch.setattr(selftest, "_PATHS", (*selftest._PATHS, "torch.abs"))
    assert "miscounted calls of torch.abs" in selftest.hook_problem()


def _fake_mode():
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode()


def _first_install_inside(make_context):
    state = torch.get_rng_state()
    with make_context():
        install()
    assert _hooks.backend() == (True, True, None)
    assert torch.equal(torch.get_rng_state(), state) and is_refused()


def _first_install_while_tracing():
    traced = torch.jit.trace(guard(lambda x: x + 1), torch.ones(1), check_trace=False)
    assert [node.kind() for node in traced.graph.nodes() if node.kind().startswith("aten")] == ["aten::add"]
    assert _hooks.backend() == (True, True, None)


def _first_install_under_vmap():
    torch.vmap(guard(torch.neg))(torch.ones(2))
    assert _hooks.backend() == (True, True, None)


@needs_native
@pytest.mark.parametrize(
    "program",
    [
        functools.partial(_first_install_inside, torch.inference_mode),
        functools.partial(_first_install_inside, functools.partial(torch.device, "meta")),
        functools.partial(_first_install_inside, _fake_mode),
        _first_install_under_vmap,
        *([_first_install_while_tracing] if hasattr(torch.jit, "trace") else []),
    ],
)
def test_self_test_passes_unseen_wherever_the_first_install_is_made(program):
    ending = isolated(program)
    assert ending.outcome == "ok", ending.detail
