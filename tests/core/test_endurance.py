"""Leaks, switching under load, interruptions and forks. Each has a short run, and a long one under --slow."""

import gc
import os
import signal
import sys
import threading
import tracemalloc
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
from torch import nn

from safetensorops import _hooks, findings, guard, install, is_installed, uninstall
from safetensorops._findings import reporting
from safetensorops._hooks.handlers import Outcome, Stage
from safetensorops._hooks.triggers import given
from safetensorops._runtime import activation
from tests.core.support import by_site, handler, hooked, is_refused, needs_native
from tests.isolation import isolated


def short_and_long(name, short, long):
    return pytest.mark.parametrize(name, [short, pytest.param(long, marks=pytest.mark.slow)])


def succeeds(program, *arguments):
    ending = isolated(partial(program, *arguments), seconds=900)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


# Leaks


def ignore(*_):
    return None


def replace(args, kwargs):
    return (*args, None)[:-1], dict(kwargs), ignore


def refuse(*_):
    return KeyError()


def fail(*_):
    raise KeyError


PATHS_THROUGH_A_HOOK = {
    "unfired": [handler(fail, when=given("absent"))],
    "replacing": [handler(replace), handler(replace), handler(ignore, Stage.AFTER, outcome=Outcome.RESHAPED)],
    "refusing": [handler(replace), handler(ignore, Stage.FAILED), handler(refuse)],
    "raising after_check": [handler(replace), handler(fail, Stage.AFTER)],
}


def assert_no_leak(call, times, watched):
    def repeat(times):
        for _ in range(times):
            try:  # noqa: SIM105  # for speed
                call()
            except (KeyError, RuntimeError):
                pass

    def measure():
        gc.collect(0)
        return tracemalloc.get_traced_memory()[0], *map(sys.getrefcount, watched)

    repeat(100)
    tracemalloc.start()
    try:
        before = measure()
        repeat(times)
        after = measure()
    finally:
        tracemalloc.stop()
    memory, *references = (new - old for new, old in zip(after, before, strict=True))
    assert memory < 20_000  # free lists fill up; the smallest leak in the shortest run would be 80,000
    assert max(map(abs, references)) < 100


@needs_native
@short_and_long("times", 5000, 1_000_000)
@pytest.mark.parametrize("path", PATHS_THROUGH_A_HOOK)
@by_site
def test_hook_leaks_nothing(site, path, times):
    t, handlers = torch.ones(4), PATHS_THROUGH_A_HOOK[path]
    with hooked(site.path, *handlers):
        assert_no_leak(lambda: site.call(t), times, [t, None, True, KeyError, ignore, replace, site.path])


@needs_native
@short_and_long("times", 5000, 1_000_000)
def test_snapshot_leaks_nothing(times):
    t, shapes = torch.ones(4), [(1,) * 40, (1,) * 41]  # too long for the inline room

    def reshape_and_fail():
        shapes.reverse()
        t.resize_(shapes[0])
        t.resize_(shapes[0], memory_format=torch.channels_last)

    handlers = [handler(ignore, stage, outcome=Outcome.RESHAPED) for stage in (Stage.AFTER, Stage.FAILED)]
    with hooked("torch.Tensor.resize_", *handlers):
        assert_no_leak(reshape_and_fail, times, [t, None, *shapes])


def test_leak_detector_detects():
    kept = []
    with pytest.raises(AssertionError):
        assert_no_leak(lambda: kept.append(None), 5000, [None])


# Switching under load


def training_step():
    torch.nn.AdaptiveAvgPool2d(1)
    layer, scratch = nn.Conv2d(1, 1, 1, bias=False), torch.empty(0)
    layer.weight.data = torch.full((1, 1, 1, 1), 2.0)
    x = torch.from_numpy(torch.arange(16.0).numpy()).reshape(1, 1, 4, 4).to("cpu", non_blocking=True)
    pooled = nn.functional.max_pool2d(layer(x), 2)
    pooled.register_hook(lambda grad: torch.mul(grad, 3, out=scratch.resize_(0)))
    pooled[..., 1].sum().backward()
    scratch.set_(torch.zeros(2))[0] = layer.weight.grad.item()
    return scratch.tolist()


@contextmanager
def busy_threads(*works):
    """Repeat each piece of work in a thread of its own until the block ends."""
    stop, errors, rounds = threading.Event(), [], [0] * len(works)

    def repeat(index):
        try:
            while not stop.is_set() or not rounds[index]:
                works[index]()
                rounds[index] += 1
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=repeat, args=(index,)) for index in range(len(works))]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]


def train_correctly():
    assert training_step() == [66, 0]


def toggle_under_load(times):
    torch.set_num_threads(1)
    sys.setswitchinterval(1e-4)
    train_correctly()
    with busy_threads(train_correctly, train_correctly, guard(train_correctly)):
        for round in range(times):
            install(strict=round % 3 == 0)
            uninstall()
    assert not is_installed() and not findings() and not is_refused()
    assert guard(is_refused)()


@short_and_long("times", 100, 10_000)
def test_switching_under_busy_threads_and_a_running_backward(times):
    succeeds(toggle_under_load, times)


def interrupt_repeatedly(times):
    armed = []

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    # In a function, because Python 3.13.0 lets an interrupt at the end of a loop escape the block around it.
    def work_until_interrupted(switches):
        armed.append(True)
        while armed:
            if switches:
                uninstall(), install()
            t.set_(torch.ones(2)).resize_(3), nn.MaxPool2d(2)

    signal.signal(signal.SIGALRM, interrupt)
    t = torch.empty(0)
    install()
    for round in range(times):
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + round % 97), 1e-3)
            work_until_interrupted(switches=round % 2)
        assert _hooks.operation_checked() is None
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert torch._C._is_torch_function_enabled() and torch.is_grad_enabled()
    install()
    train_correctly()
    assert is_refused()
    uninstall()
    assert not is_refused()


@short_and_long("times", 300, 20_000)
def test_ctrl_c_at_any_moment_leaves_torch_working(times):
    succeeds(interrupt_repeatedly, times)


# Forks


def assert_child_is_guarded():
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            install()
            train_correctly()
            status = int(not is_refused())
            uninstall()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def fork_while_locks_are_held():
    torch.set_num_threads(1)
    inside, forked = threading.Event(), threading.Event()

    @guard
    def hold():
        with activation._lock, reporting._lock:
            inside.set()
            forked.wait()

    with busy_threads(hold):
        inside.wait()
        try:
            assert_child_is_guarded()
        finally:
            forked.set()


def test_fork_while_another_thread_holds_our_locks():
    succeeds(fork_while_locks_are_held)


def fork_in_the_middle_of_a_switch():
    torch.set_num_threads(1)
    activate, inside, forked = _hooks.activate, threading.Event(), threading.Event()

    def pausing(plan):
        activate(plan)
        _hooks.activate = activate
        inside.set()
        forked.wait()

    install()
    _hooks.activate = pausing
    with busy_threads(uninstall):
        inside.wait()
        try:
            assert_child_is_guarded()
        finally:
            forked.set()


def test_fork_while_another_thread_is_switching_the_guards_off():
    succeeds(fork_in_the_middle_of_a_switch)


def fork_under_load(times):
    torch.set_num_threads(1)
    sys.setswitchinterval(1e-5)
    train_correctly()
    guard(strict=True)(is_refused)()  # everything is imported: Python's own import locks do not survive a fork
    t = torch.ones(2)
    with busy_threads(guard(is_refused), guard(lambda: t.set_(t.clone()))):
        for _ in range(times):
            assert_child_is_guarded()


@short_and_long("times", 5, 300)
def test_fork_while_other_threads_enter_and_leave_guards(times):
    succeeds(fork_under_load, times)
