"""The guards cost a correct program no signal, no state of torch's, no memory and no pickle."""

import gc
import inspect
import io
import logging
import mmap
import pickle
import random
import signal
import sys
import tempfile
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cloudpickle
import greenlet
import numpy as np
import pytest
import torch
from torch import nn

import safetensorops
from safetensorops import UnsafeOperationError, _hooks, guard, install
from safetensorops._compat import private, storages
from safetensorops._hooks import wrapped
from safetensorops._runtime import engine
from tests.core.support import needs_native, unsafe_call
from tests.isolation import isolated


def state_of_torch():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._is_torch_function_enabled(),
        str(torch._C._dispatch_tls_local_exclude_set()),
        _hooks.operation_checked(),
    )


# Signals

ARRAY, SHARED, EXPORTED = np.ones(4), torch.ones(4), torch.ones(4)


def free_and_regrow():
    storage = (tensor := torch.ones(4)).untyped_storage()
    storage.resize_(0), tensor.view(2, 2), storage.resize_(16), tensor.zero_()


def grow_under_a_graph():
    weight = nn.Parameter(torch.ones(1, 2))
    loss = (weight * 2).sum()
    weight.data = torch.ones(3, 2)
    weight.data = torch.ones(1, 2)
    loss.backward()


def fail_to_resize():
    try:
        torch.from_numpy(ARRAY).resize_(99)
    except RuntimeError as error:
        if "resizable" not in str(error):
            raise


def write_into_an_export():
    capsule = torch.utils.dlpack.to_dlpack(EXPORTED)
    torch.add(SHARED, 1, out=EXPORTED)
    del capsule


def assign_a_buffer():
    torch.ones(1).data = torch.frombuffer(memoryview(bytearray(8)), dtype=torch.float32)


def under_a_scope():
    with guard("log"):
        SHARED + 1


GUARDED_CALLS = {
    "arrays": lambda: (torch.from_numpy(ARRAY) * 2).numpy(),
    "dlpack": lambda: torch.from_dlpack(ARRAY),
    "buffer": assign_a_buffer,
    "export": write_into_an_export,
    "freed": free_and_regrow,
    "failed resize": fail_to_resize,
    "autograd": grow_under_a_graph,
    "new signature": lambda: torch.max_pool1d(torch.ones(1, 1, 4), 2, random.randrange(2, 10**6)),
    "values": lambda: torch.sparse_coo_tensor(torch.tensor([[0, 1]]), torch.ones(2), (3,)),
    "layer": lambda: nn.MaxPool2d(2),
    "prediction": lambda: torch.add(SHARED, 1, out=torch.ones(random.randrange(5, 10**4))[:3]),
    "scope": under_a_scope,
}
ERRORS = (TimeoutError, RuntimeError, TypeError, ValueError, OSError, KeyboardInterrupt, SystemExit)


def interrupt(name, strict):
    """A timer cannot be aimed, so a tracer counts our calls and then sends a real signal."""
    install("log", strict=strict)
    logging.disable()
    work, choices, unraisable = GUARDED_CALLS[name], random.Random(name), []
    sys.unraisablehook = unraisable.append
    work(), work()
    before, left, raised = state_of_torch(), 0, None
    was_resizable = storages.is_resizable(torch.ones(1).untyped_storage())  # some releases do not tell

    def handler(number, frame):
        raise raised

    def trace(frame, *_):
        nonlocal left
        if not frame.f_globals.get("__name__", "").startswith("safetensorops"):
            return
        # Python runs handlers as a function starts, but not as a generator is closed, which looks the same here.
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and (left := left - 1) == 0:
            sys.settrace(None)
            signal.raise_signal(signal.SIGUSR1)
        return

    def run(until):
        nonlocal left
        left = until
        try:
            sys.settrace(trace)
            work()
        finally:
            sys.settrace(None)

    signal.signal(signal.SIGUSR1, handler)
    run(-1)
    points = range(1, -left)
    stays_in_c = name == "arrays" and (not strict or engine.why_inactive("borrowed-memory-pinned"))
    assert points or stays_in_c, "no Python of ours ran, so there is nothing to interrupt"
    for point in choices.sample(points, min(len(points), 150)):
        raised = choices.choice(ERRORS)("from a handler")
        try:
            run(point)
        except BaseException as error:
            assert error is raised
        else:
            assert left > 0, f"{raised!r} was lost at point {point}"
        assert (state_of_torch(), unraisable) == (before, []), f"at point {point}"
        assert storages.is_resizable(EXPORTED.untyped_storage()) == was_resizable
    work()


@needs_native
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", GUARDED_CALLS)
def test_exception_of_a_signal_handler_arrives_and_leaves_torch_as_it_was(name, strict):
    if name == "export" and (reason := engine.why_inactive("live-export")):
        pytest.skip(reason)
    ending = isolated(partial(interrupt, name, strict))
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


def interrupt_by_timer():
    install("log", strict=True)
    logging.disable()
    # Given an array, torch's from_dlpack would itself swallow a TypeError, and try other arguments.
    calls = {**GUARDED_CALLS, "dlpack": lambda: torch.from_dlpack(ARRAY.__dlpack__())}
    choices, works, before = random.Random(0), [*calls.values()][:7], state_of_torch()
    for work in works:
        work()

    def handler(*_):
        raise raised

    def repeat_past_the_timer(work):
        """A function, since in Python 3.13.0 a signal at a loop's jump can escape the `with` around the loop."""
        signal.setitimer(signal.ITIMER_REAL, choices.uniform(1e-4, 1e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            work()
        for _ in range(50):
            work()

    signal.signal(signal.SIGALRM, handler)
    for work in works * 40:
        raised = choices.choice(ERRORS)("from a handler")
        with pytest.raises(BaseException) as caught:
            repeat_past_the_timer(work)
        assert caught.value is raised and state_of_torch() == before


@needs_native
def test_real_timer_is_never_lost():
    ending = isolated(interrupt_by_timer)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


@pytest.mark.core
def test_weak_reference_to_a_storage_ends_without_python():
    tensor, frames = torch.ones(4), []
    reference = storages.WeakReference(tensor.untyped_storage())
    assert not reference.expired() and storages.strong_reference(reference).data_ptr() == tensor.data_ptr()
    del tensor
    assert reference.expired()
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    del reference
    sys.setprofile(None)
    assert frames == []


def signal_handler_in_use():
    former = signal.signal(signal.SIGUSR1, handler := lambda *_: None)
    install()
    signal.signal(signal.SIGUSR1, former)
    return handler


def map_that_a_tensor_has_borrowed_from():
    install()
    with tempfile.TemporaryFile() as file:
        file.truncate(64)
        torch.frombuffer(memory := mmap.mmap(file.fileno(), 64), dtype=torch.uint8)
    return memory


@needs_native
@pytest.mark.parametrize("make", [signal_handler_in_use, map_that_a_tensor_has_borrowed_from])
def test_death_of_a_noted_object_runs_no_python(make):
    mortal, frames = make(), []
    assert weakref.getweakrefcount(mortal)
    reference = weakref.ref(mortal)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    del mortal
    sys.setprofile(None)
    assert (reference(), frames) == (None, [])


@needs_native
def test_hooked_python_method_binds_as_a_plain_one():
    layer = nn.Linear(2, 2)
    install(strict=True)
    assert type(layer.load_state_dict) is type(layer.forward)
    assert not layer.load_state_dict(layer.state_dict()).missing_keys


# Other people's code


def listen_by_log(listener, monkeypatch):
    handler = logging.Handler()
    handler.emit = lambda _: listener()
    monkeypatch.setattr(logging.getLogger("safetensorops"), "handlers", [handler])
    return "log"


def listen_by_warning(listener, monkeypatch):
    warnings.simplefilter("always")
    monkeypatch.setattr(warnings, "showwarning", lambda *_: listener())
    return "warn"


@pytest.mark.core
@pytest.mark.parametrize("listen", [listen_by_log, listen_by_warning])
def test_listeners_find_torch_as_the_program_left_it(listen, monkeypatch):
    """So does a greenlet that they yield to."""
    seen, other = [], greenlet.greenlet(lambda: seen.append(state_of_torch()))
    install("log")  # it may announce rules that are off
    with guard(listen(lambda: other.dead or (seen.append(state_of_torch()), other.switch()), monkeypatch)):
        unsafe_call()
    assert seen == [state_of_torch()] * 2


@pytest.mark.core
def test_subscriber_to_a_refusal_does_too():
    seen = []
    unsubscribe = safetensorops.subscribe(lambda _: seen.append(state_of_torch()))
    with guard(), pytest.raises(UnsafeOperationError):
        unsafe_call()
    unsubscribe()
    assert seen == [state_of_torch()]


# Memory

by_tier = pytest.mark.parametrize("strict", [False, True])


@by_tier
@pytest.mark.parametrize("borrow", [torch.from_numpy, torch.as_tensor, torch.asarray, torch.from_dlpack])
def test_sharing_lets_go_of_the_lender(borrow, strict):
    array, weight = np.ones(1000, "float32"), torch.ones(1)
    alive = weakref.ref(array)
    with guard(strict=strict):
        weight.data = borrow(array)
        weight.share_memory_()
    del array
    assert alive() is None and weight.sum() == 1000


@by_tier
@pytest.mark.parametrize("lend", [lambda memory: memory, memoryview])
def test_pin_ends_with_the_move(lend, strict):
    weight, memory = torch.ones(1), mmap.mmap(-1, 4096)
    with guard(strict=strict):
        weight.data = torch.frombuffer(lend(memory), dtype=torch.float32)
        weight.share_memory_()
        memory.close()
        assert weight.sum() == 0


class Producer:
    """Like JAX's bfloat16, it offers DLPack but refuses the buffer protocol."""

    def __init__(self):
        self.array = np.ones(8)
        self.tensor = torch.from_dlpack(self)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __buffer__(self, flags):
        raise BufferError("no such format")


@by_tier
def test_producer_that_holds_its_tensor_is_collected(strict):
    with guard(strict=strict):
        producer = Producer()
        torch.ones(8).double().data = producer.tensor.add_(1)
    alive = weakref.ref(producer)
    del producer
    gc.collect()
    assert alive() is None


def test_buffer_that_refuses_its_export_is_no_bug(monkeypatch):
    from safetensorops._guards.memory import lenders

    def refuse(_):
        raise BufferError("no such format")

    monkeypatch.setattr(lenders, "memoryview", refuse, raising=False)  # before 3.12 a class cannot refuse by itself
    assert (lenders.is_read_only(Producer), lenders.pin(Producer), lenders.present_extent(Producer)) == (
        False,
        None,
        None,
    )


@needs_native
def test_borrowing_makes_no_object():
    rows = list(np.ones((2000, 4)))
    with guard():
        torch.from_numpy(rows[0])
        gc.collect()
        before = len(gc.get_objects())
        tensors = [torch.from_numpy(row) for row in rows]
        assert len(gc.get_objects()) - before < len(tensors) + 100


# Pickles


@pytest.mark.core
@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_whatever_is_wrapped_can_be_pickled(pickler):
    taken_earlier = torch.save
    with guard(strict=True):
        paths = [patch.target.path for patch in wrapped._active if callable(private.find(patch.target.path))]
        for function in (*map(private.find, paths), taken_earlier):
            assert callable(pickle.loads(pickler.dumps(function)))
        pickle.loads(pickler.dumps(torch.save))(torch.ones(1), io.BytesIO())
    assert paths


# Threads


@pytest.mark.skipif(torch.__version__ < "2.4", reason="no fused optimizers on the CPU")
@by_tier
def test_training_may_move_between_threads(strict):
    layer = nn.Linear(4, 4)
    optimizer, view = torch.optim.SGD(layer.parameters(), lr=0.1, fused=True), layer.weight.view(-1)

    def step():
        optimizer.zero_grad()
        layer(torch.ones(2, 4, requires_grad=True)).sum().backward()
        optimizer.step()
        layer.weight.data = layer.weight.data * 0.5

    with guard("log", strict=strict) as found:
        for _ in range(3):
            step(), step()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(step).result()
    assert not found and len(view) == 16


def switch_beside_a_tensor():
    def program():
        tensor = torch.ones(1)
        install(strict=True)
        safetensorops.uninstall()
        return weakref.ref(tensor)

    program()  # the first imports may make cycles of their own
    gc.disable()
    assert program()() is None


def test_switching_keeps_no_frame_of_its_caller():
    assert (ending := isolated(switch_beside_a_tensor)).outcome == "ok", ending.detail
