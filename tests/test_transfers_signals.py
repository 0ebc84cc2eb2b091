"""A signal handler raises at one point after another in the guards of copies. Nothing may be lost or left undone."""

import inspect
import itertools
import signal
import sys
import threading

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import safetensorops
from safetensorops import _hooks
from safetensorops._guards import devices
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._guards.devices.ledger.records import SIDES
from tests.simdev import device as sim
from tests.simdev.child import on_simulated_device
from tests.simdev.rigs import N, device, fetch, send, stream

OURS = (devices.__path__[0], *(f"{safetensorops.__path__[0]}/_compat/{name}" for name in ("streams", "backends")))


class Shutdown(RuntimeError):
    """Of the very type that the guards tolerate from a device."""


def handler(number, frame):
    raise Shutdown


def interrupted(step, point):
    """Whether the step got as far. Python runs handlers as a function begins and as a call returns."""
    points, is_reached = itertools.count(), []

    def profile(frame, event, _):
        # A generator is also entered in order to be closed, and then runs nothing.
        is_point = event == "c_return" or (event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR)
        if is_point and frame.f_code.co_filename.startswith(OURS) and next(points) == point:
            is_reached.append(True)
            handler(signal.SIGUSR1, frame)

    sys.setprofile(profile)
    try:
        step()
    except Shutdown:
        return True
    finally:
        sys.setprofile(None)
    assert not is_reached, f"the exception was lost at point {point}"
    return False


def use_on(side, batch):
    home = stream()
    try:
        torch.accelerator.set_stream(side)
        batch * 1
    finally:
        torch.accelerator.set_stream(home)


STEPS = {
    "copies": lambda source, batch, side: [send(source) for _ in range(70)],
    "a copy that Python judges": lambda source, batch, side: send(source[::2]),
    "a refill": lambda source, batch, side: source.fill_(7),
    "an early read": lambda source, batch, side: source.copy_(batch, non_blocking=True).sum(),
    "a wait": lambda source, batch, side: stream().record_event().synchronize(),
    "a use on another stream": lambda source, batch, side: use_on(side, batch),
    "a drain": lambda *_: safetensorops.drain(),
}


def is_free(lock):
    answers = []
    thread = threading.Thread(target=lambda: answers.append(lock.acquire(timeout=5) and not lock.release()))
    thread.start()
    thread.join()
    return answers[0]


@pytest.mark.skipif(not _hooks.backend().is_native, reason="it needs the native core")
@pytest.mark.parametrize("name", STEPS)
@on_simulated_device
def test_ledger_survives_an_exception_at_every_point(name):
    signal.signal(signal.SIGUSR1, handler)
    safetensorops.install(strict=name == "a use on another stream")
    source, side = torch.full((N,), 7.0), torch.Stream(device())
    for point in itertools.count():
        temporaries = [torch.full((N,), 7.0) for _ in range(6)]
        memories = [StorageWeakRef(each.untyped_storage()) for each in temporaries]
        sent = [*map(send, (*temporaries, source))]
        del temporaries
        sim.step(2)
        if not interrupted(lambda: STEPS[name](source, sent[-1], side), point):  # noqa: B023
            break
        assert fetch(sent[-2]).tolist() == [7] * N
        torch.accelerator.synchronize()
        assert sim.state.dangling == 0 and all(memory.expired() for memory in memories), point
        assert not LEDGER.is_busy() and not any(each.counts for each in SIDES), point
        if sys.version_info < (3, 14):  # whose `with` can be left between acquiring a lock and the block
            assert all(map(is_free, (LEDGER._lock, *LEDGER._waiters.values()))), point
    assert point > 20
