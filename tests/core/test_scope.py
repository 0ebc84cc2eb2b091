"""`guard` as a block and as a decorator."""

import asyncio
import contextvars
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import safetensorops
from safetensorops import UnsafeOperationError, UnsafeOperationWarning, guard, is_installed
from tests.core.support import is_refused, unsafe_call
from tests.isolation import script

pytestmark = pytest.mark.core

SUPPRESSING = {"rules": {"invalid-size": "off"}}


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.Context().run, function).result()


def counts(found):
    return [finding.count for finding in found if finding.rule == "invalid-size"]


@guard
def decorated(x: int, *, y=2):
    """Its docstring."""
    return x, y, is_refused()


class Trainer:
    @guard
    def method(self):
        return is_refused()

    @guard
    @classmethod
    def class_method(cls):
        return cls is Trainer and is_refused()

    @guard()
    @staticmethod
    def static_method():
        return is_refused()


# Blocks


def test_block_guards_until_it_ends_even_by_an_exception():
    with pytest.raises(UnsafeOperationError), guard():
        assert is_installed()
        unsafe_call()
    assert not is_installed() and not is_refused()


def test_making_a_guard_switches_nothing_on():
    guard(), guard(print)
    assert not is_installed()


def test_decorating_does_not_import_torch():
    ended = script("""
        import sys, safetensorops
        step = safetensorops.guard("warn")(lambda: "torch" in sys.modules and safetensorops.is_installed())
        assert "torch" not in sys.modules
        assert step()
    """)
    assert ended.returncode == 0, ended.stderr


def test_found_holds_the_findings_of_the_block_and_of_blocks_within():
    with guard("log") as outer:
        unsafe_call()
        with guard() as inner:
            unsafe_call()
            in_another_thread(unsafe_call)
        with guard() as clean:
            pass
    assert (counts(outer), counts(inner), clean) == ([3], [2], [])


def test_warn_warns_at_the_users_line():
    with pytest.warns(UnsafeOperationWarning) as seen, guard("warn"):
        unsafe_call()
    assert seen[0].filename == unsafe_call.__code__.co_filename


def test_nested_block_inherits_and_overrides():
    with guard(**SUPPRESSING):
        with guard("raise"):
            assert not is_refused()
            with guard(rules={"invalid-size": "raise"}):
                assert is_refused()
        assert not is_refused()


@pytest.mark.parametrize("suppression", [SUPPRESSING, {"policy": "off"}])
def test_suppression_holds_for_its_own_thread(suppression):
    with guard(), guard(**suppression):
        assert not is_refused()
        assert in_another_thread(is_refused)
    safetensorops.install()
    with guard(**suppression):
        assert not is_refused()
        assert in_another_thread(is_refused)


def test_other_threads_are_covered_by_a_block_inside_one_that_is_off():
    with guard("off"), guard("raise"):
        assert in_another_thread(is_refused)


def test_install_and_uninstall_inside_a_block():
    with guard():
        safetensorops.install("log")
        assert not is_refused()
        safetensorops.uninstall()
        assert is_refused()
        safetensorops.install()
    assert is_refused()


def test_one_guard_can_be_entered_again_and_from_other_threads():
    shared = guard()

    def enter():
        with shared as found:
            is_refused()
        return counts(found)

    with shared as found:
        assert enter() == in_another_thread(enter) == [1]
        assert is_installed()
    assert counts(found) == [1]


def test_blocks_may_end_out_of_order_and_in_another_context():
    first, second = guard("log"), guard("raise")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert is_refused() and in_another_thread(is_refused)
    in_another_thread(lambda: second.__exit__(None, None, None))
    assert not is_installed()


# Functions and methods


def test_decorated_function_keeps_its_looks_and_pickles():
    assert decorated(1, y=3) == (1, 3, True)
    assert not is_installed()
    assert (decorated.__doc__, str(inspect.signature(decorated))) == ("Its docstring.", "(x: int, *, y=2)")
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_methods():
    assert Trainer().method() and Trainer.class_method() and Trainer().static_method()
    assert pickle.loads(pickle.dumps(Trainer().method))()


def test_function_with_options():
    assert guard(is_refused, **SUPPRESSING)() is False
    assert guard("log")(is_refused)() is False


def test_class_is_rejected():
    with pytest.raises(TypeError, match="functions and methods"):
        guard(Trainer)


# Generators


def test_generator_is_guarded_only_while_it_runs():
    @guard
    def echo():
        received = yield is_refused()
        try:
            yield received
        except KeyError:
            yield is_refused()
        return "done"

    assert inspect.isgeneratorfunction(echo)
    running = echo()
    assert next(running) and not is_installed()
    assert running.send(7) == 7
    assert running.throw(KeyError()) and not is_installed()
    with pytest.raises(StopIteration, match="done"):
        next(running)


def test_generator_cleans_up_under_guard():
    seen = []

    @contextmanager
    @guard
    def manager():
        try:
            yield
        finally:
            seen.append(is_refused())

    with pytest.raises(KeyError), manager():
        raise KeyError
    abandoned = manager()
    abandoned.__enter__()
    del abandoned
    assert seen == [True, True]


def test_generator_follows_whoever_resumes_it():
    @guard
    def probes():
        while True:
            yield is_refused()

    running = probes()
    with guard(**SUPPRESSING):
        assert not next(running)
    with guard() as found:
        assert next(running)
    assert counts(found) == [1]


def test_block_inside_a_guarded_generator_does_not_leak_to_the_caller():
    @guard
    def probes():
        with guard(**SUPPRESSING):
            yield is_refused()
            yield is_refused()
        yield is_refused()

    safetensorops.install()
    assert [(inside, is_refused()) for inside in probes()] == [(False, True), (False, True), (True, True)]


def test_generator_keeps_no_batch_alive(without_gc):
    @guard
    def batches(given):
        del given
        yield torch.ones(1)
        yield torch.ones(1)

    tensors = [torch.ones(1), torch.ones(1)]
    running = batches(tensors[0])
    tensors += [next(running), running.send(tensors[1])]
    references = list(map(weakref.ref, tensors))
    tensors.clear()
    assert [reference() for reference in references] == [None] * 4


# Coroutines


def test_tasks_keep_their_own_options():
    async def probe():
        await asyncio.sleep(0)
        return is_refused()

    async def both():
        return await asyncio.gather(guard(**SUPPRESSING)(probe)(), guard(probe)())

    assert inspect.iscoroutinefunction(guard(probe))
    assert asyncio.run(both()) == [False, True]


def test_task_that_outlives_a_suppression_is_guarded_again():
    async def probe():
        return is_refused()

    @guard
    async def main():
        with guard(**SUPPRESSING):
            task = asyncio.create_task(probe())
        return await task

    assert asyncio.run(main())


def test_cancelled_coroutine_closes_its_scope():
    async def main():
        task = asyncio.create_task(guard(asyncio.sleep)(60))
        await asyncio.sleep(0)
        assert is_installed()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert not is_installed()


def test_async_generator():
    @guard
    async def echo():
        await asyncio.sleep(0)
        received = yield is_refused()
        try:
            yield received
        except KeyError:
            yield is_refused()

    async def main():
        running = echo()
        assert await anext(running) and not is_installed()
        return await running.asend(7), await running.athrow(KeyError()), await anext(running, "ended")

    assert inspect.isasyncgenfunction(echo)
    assert asyncio.run(main()) == (7, True, "ended")


def test_unfinished_async_generator_is_closed_once_at_shutdown(caplog):
    seen = []

    @guard
    async def endless():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            seen.append(is_refused())

    running = endless()

    async def main():
        await anext(running)

    asyncio.run(main())
    assert seen == [True]
    assert not caplog.records
