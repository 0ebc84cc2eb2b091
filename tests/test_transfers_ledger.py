"""The ledger: when it lets go, what it may hold, and how it behaves under threads, capture, fork and exit."""

import ctypes
import gc
import os
import sys
import threading
import weakref
from contextlib import nullcontext, suppress
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import safetensorops
from safetensorops import _hooks
from safetensorops._compat import storages, streams
from safetensorops._compat.backends import Traits
from safetensorops._findings import reporting
from safetensorops._guards.devices import order_tracking, stream_order, tracking
from safetensorops._guards.devices.ledger import LEDGER, book
from safetensorops._guards.devices.ledger.records import SIDES
from safetensorops._runtime import engine
from tests import simdev
from tests.isolation import ROOT, isolated, script
from tests.simdev import device as sim
from tests.simdev import rigs
from tests.simdev.child import on_simulated_device
from tests.simdev.rigs import N, device, fetch, host, on_device, pinned, send, settle

native = pytest.mark.skipif(not _hooks.backend().is_native, reason="it needs the native core")
MIB = 1 << 20


def sent_temporaries(count, elements=N):
    """Queue copies of sources that the program drops, and return a function that counts those still alive."""
    memories = []
    for _ in range(count):
        source = torch.full((elements,), 7.0)
        memories.append(StorageWeakRef(source.untyped_storage()))
        send(source)
    return lambda: sum(not memory.expired() for memory in memories)


def stream():
    return torch.accelerator.current_stream()


def after_progress(call):
    return lambda: (sim.run(), call())


def wait_through_another_stream():
    other = torch.Stream(device())
    other.wait_stream(stream())
    other.synchronize()


RELEASES = {
    "device": lambda: torch.accelerator.synchronize(),
    "stream": lambda: stream().synchronize(),
    "another stream": wait_through_another_stream,
    "event": lambda: stream().record_event().synchronize(),
    "query": after_progress(lambda: stream().query()),
    "readback": lambda: torch.empty(1, device=device()).cpu(),
    "empty_cache": after_progress(lambda: torch.accelerator.empty_cache()),
    "drain": safetensorops.drain,
}


@native
@pytest.mark.parametrize("way", RELEASES)
@on_simulated_device
def test_memory_is_released_even_in_a_warm_loop_without_the_collector(way):
    for _ in range(100):
        RELEASES[way]()
    safetensorops.install()
    gc.disable()
    for count in range(1, 100, 7):
        alive = sent_temporaries(count)
        assert alive() == count
        RELEASES[way]()
        assert alive() == 0
    settle()


@native
@on_simulated_device
def test_an_event_releases_the_copies_before_it_and_no_others():
    safetensorops.install()
    earlier = sent_temporaries(10)
    event = stream().record_event()
    later = sent_temporaries(10)
    event.synchronize()
    assert (earlier(), later(), sim.pending()) == (0, 10, 10)


@pytest.mark.core
@on_simulated_device
def test_later_copies_release_earlier_ones_with_few_events():
    safetensorops.install()
    counters = []
    for _ in range(2000):
        counters.append(sent_temporaries(1))
        sim.run()
    assert sum(alive() for alive in counters) <= 2 * book.BATCH_COPIES
    assert sim.state.records < 200 and sim.state.events <= book.OWN_EVENTS + 2 and sim.state.waits == 0


@pytest.mark.core
@on_simulated_device
def test_copies_on_ever_new_streams_are_released():
    safetensorops.install()
    counters = []
    for _ in range(100):
        with torch.Stream(device()):
            counters.append(sent_temporaries(1))
        sim.run()
    assert sum(alive() for alive in counters) <= book.OWN_EVENTS + 1


@native
@on_simulated_device
def test_leaving_a_scope_keeps_memory_safe_until_it_can_go():
    with safetensorops.guard():
        alive, source = sent_temporaries(10), host()
        sent = send(source)
    assert (alive(), sim.state.waits) == (10, 0) and not safetensorops.is_installed()
    source.untyped_storage().resize_(0)
    torch.accelerator.synchronize()
    assert alive() == 0 and not engine._lingering
    settle(sent)


@on_simulated_device
def test_drain_after_uninstall_takes_the_last_hooks_away():
    safetensorops.install()
    alive = sent_temporaries(10)
    safetensorops.uninstall()
    assert alive() == 10 and engine._lingering
    safetensorops.drain()
    assert alive() == 0 and not engine._lingering
    settle()


@native
@on_simulated_device
def test_finding_names_the_lines_of_both_the_copy_and_the_read():
    safetensorops.install()
    source = on_device()
    line = sys._getframe().f_lineno
    for _ in range(2):  # the second time, the file is known to be the user's
        result = source.to("cpu", non_blocking=True)
        result.sum()
        finding = safetensorops.findings()[-1]
        assert (finding.cause, finding.line) == (f"{__file__}:{line + 2}", line + 3)
        reporting.forget()
    assert "1024 bytes" in finding.message and finding.operation == "torch.Tensor.sum"


@native
@on_simulated_device
def test_strict_tier_waits_for_one_copy_among_many_and_reports_it():
    safetensorops.install(strict=True)
    source = on_device()
    results = [fetch(source) for _ in range(100)]
    results[49].sum()
    assert sim.pending() == 50 and [finding.rule for finding in safetensorops.findings()] == ["early-read"]


@native
@on_simulated_device
def test_other_rules_do_not_judge_values_that_have_yet_to_arrive():
    safetensorops.install()
    counts = torch.tensor([1000, -997]).copy_(torch.tensor([1, 2]).to(device()), non_blocking=True)
    assert torch.repeat_interleave(counts, output_size=3).tolist() == [0, 1, 1]
    offsets = torch.tensor([0, 900]).copy_(torch.tensor([0, 2]).to(device()), non_blocking=True)
    assert torch.embedding_bag(torch.ones(1, 1), torch.zeros(3, dtype=torch.long), offsets)[0].tolist() == [[2], [1]]


# The cap


@pytest.mark.core
@on_simulated_device
def test_cap_makes_the_host_wait_for_the_oldest_copies_only():
    safetensorops.install()
    LEDGER.set_cap(8 * MIB)
    counters = []
    for _ in range(50):
        counters.append(sent_temporaries(1, MIB // 4))
        assert sum(alive() for alive in counters) <= 9
    assert sim.pending() >= 8
    settle()


@on_simulated_device
def test_memory_that_the_program_still_has_does_not_count():
    safetensorops.install()
    tensors = [torch.ones(MIB // 4) for _ in range(8)]
    storages = [torch.ones(MIB // 4).untyped_storage() for _ in range(8)]
    finalized = [torch.ones(MIB // 4) for _ in range(8)]
    references = list(map(weakref.ref, finalized))
    LEDGER.set_cap(2 * MIB)
    for source in (*tensors, *finalized, *[tensors[0]] * 20):
        send(source)
    for storage in storages:
        storage.to(device=device(), non_blocking=True)
    assert sim.state.waits == 0
    finalized.clear()
    LEDGER.make_room()
    assert sum(reference() is not None for reference in references) == 2


@native
@on_simulated_device
def test_a_source_beyond_the_cap_is_gone_before_the_next_allocation():
    safetensorops.install()
    LEDGER.set_cap(MIB)
    alive = sent_temporaries(1, MIB)
    assert alive() == 1
    torch.empty(MIB)
    assert alive() == 0
    settle()


# Backends


@native
@on_simulated_device
def test_what_a_backend_like_cuda_protects_is_not_held():
    sim.imitate("cuda")
    safetensorops.install()
    assert sent_temporaries(3)() == 0 and sim.state.records == 0

    registered = StorageWeakRef((source := sim.register(host())).untyped_storage())
    send(source)
    del source
    assert not registered.expired(), "it was taken for one of the pageable sources before it"

    dropped, emptied, refilled = pinned(), pinned(), pinned()
    memory = weakref.ref(dropped.untyped_storage())
    sent = [send(dropped), send(emptied), send(sim.register(host()))]
    del dropped
    emptied.untyped_storage().resize_(0)
    for _ in range(20):
        host().zero_()  # one of these takes the dead storage's address
    gathered = pinned()
    send(gathered[::2])
    gathered.zero_()
    assert memory() is None and sim.state.waits == 0

    sent.append(send(refilled))
    refilled.zero_()
    settle(*sent)


@native
@on_simulated_device
def test_no_weak_reference_to_a_storage_where_torch_would_leave_it_dangling():
    safetensorops.install("log", repair=False)
    with mock.patch.object(storages, "OBJECTS_LAST", False):
        send(source := host())
        assert weakref.getweakrefcount(source.untyped_storage()) == 0
        source.zero_()
    assert [finding.rule for finding in safetensorops.findings()] == ["overwritten-in-flight"]


@on_simulated_device
def test_release_without_the_neutral_api_uses_the_backend_module():
    torch.sim.current_stream, torch.sim.Event = torch.accelerator.current_stream, lambda: torch.Event("sim")
    safetensorops.install()
    with mock.patch.object(streams, "_accelerator", lambda: None):
        settle(send(host()))
    assert sim.state.records == 1


@pytest.mark.core
@on_simulated_device
def test_copies_to_the_second_device_make_no_context_on_the_first():
    sim.imitate("cuda")
    safetensorops.install()
    for _ in range(200):
        pinned().to("sim:1", non_blocking=True)
    assert sim.state.records and sim.state.contexts == 0b10
    torch.accelerator.current_stream(1).record_event(torch.Event("sim:1"))
    assert sim.state.contexts == 0b11, "torch.Event would have made one"


@native
@pytest.mark.parametrize("way", ["device", "event", "readback", "drain"])
@on_simulated_device
def test_backend_that_cannot_query_a_stream_releases_as_soon(way):
    sim.imitate("mps")
    safetensorops.install()
    alive, source = sent_temporaries(20), host()
    send(source)
    RELEASES[way]()
    later = sent_temporaries(10)
    source.zero_()
    assert (alive(), later(), sim.pending(), safetensorops.findings()) == (0, 10, 10, [])


@native
@on_simulated_device
def test_backend_like_xpu_holds_the_destinations_of_pageable_downloads():
    sim.imitate("xpu")
    safetensorops.install()
    assert sent_temporaries(3)() == 0 and sim.state.records == 0
    memory = StorageWeakRef(host().copy_(on_device(), non_blocking=True).untyped_storage())
    assert not memory.expired()
    settle()


@native
@on_simulated_device
def test_native_core_enters_a_repeated_copy_as_python_did():
    safetensorops.install()
    on_host, far = pinned(4, 8, 8)[1:].transpose(1, 2), torch.empty(4, 8, 8, device=device())[1:].transpose(1, 2)
    for destination, source in (far, on_host), (on_host, far):
        with mock.patch.object(tracking, "span_of", wraps=tracking.span_of) as in_python:
            for _ in range(2):
                destination.copy_(source, non_blocking=True)
        (queue,) = LEDGER.queues.values()
        assert queue.entries[-1]._replace(tick=0) == queue.entries[-2]._replace(tick=0) and in_python.call_count == 2


@native
@on_simulated_device
def test_copy_that_only_resembles_an_earlier_one_is_judged_afresh():
    sim.imitate("xpu")
    safetensorops.install()
    source = pinned()
    source.to(device(), torch.float32, True, False)
    (queue,) = LEDGER.queues.values()
    source.to(device(), torch.float64, True, False)  # cast on the host
    host().to(device(), torch.float32, True, False)  # staged
    source.to("sim:1", torch.float32, True, False)
    with torch.Stream(device()):
        source.to(device(), torch.float32, True, False)
    source.to(device(), torch.float32, False, True)  # blocking
    assert queue.count == 1 and len(LEDGER.queues) == 3


# Streams


@native
@on_simulated_device
def test_kernels_of_a_job_with_one_stream_are_not_logged_until_it_has_two():
    with mock.patch.object(order_tracking, "LOGGED_ON_ONE_STREAM", 100):
        safetensorops.install()
    result = on_device()
    assert order_tracking.STREAMS.logging
    for _ in range(100):
        result = result * 1
    assert not order_tracking.STREAMS.logging
    with (side := torch.Stream(device())):
        for _ in range(200):
            result = on_device() * 1
    side.synchronize()
    fetched = fetch(result)
    del result
    with side:
        others = [on_device(1.0) for _ in range(4)]
    settle(fetched)
    settle(*others, value=1.0)


@native
@on_simulated_device
def test_kernels_of_a_job_with_one_stream_are_not_followed_until_it_has_two():
    safetensorops.install(strict=True)
    result = on_device(0.0)
    for _ in range(stream_order.FOLLOWED_ON_ONE_STREAM):
        result * 1
    records, result = sim.state.records, result + 7
    assert sim.state.records == records
    with (side := torch.Stream(device())):
        fetched = fetch(result)
    side.synchronize()
    settle(fetched)


@on_simulated_device
def test_backend_whose_events_fail_does_not_pile_up_memory():
    def no_event():
        raise RuntimeError("Backend doesn't support events.")

    safetensorops.install()
    with mock.patch.object(tracking, "backend_of", lambda _: streams.Backend(stream, stream, no_event, Traits())):
        assert sent_temporaries(500)() <= 2 * book.BATCH_COPIES


# Threads and capture


def in_threads(*functions):
    errors = []
    with mock.patch.object(threading, "excepthook", errors.append):
        threads = [threading.Thread(target=function) for function in functions]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert not errors


@native
@on_simulated_device
def test_threads_copy_read_and_synchronise_at_once():
    def work(own_stream):
        with torch.Stream(device()) if own_stream else nullcontext():
            for step in range(400):
                sent = send(host(float(step)))
                host(0.0).copy_(sent, non_blocking=True)
                sim.step(step % 3)
                if step % 50 == 0:
                    assert fetch(sent)[0].item() == step
                if step % 170 == 0:
                    stream().synchronize()

    sys.setswitchinterval(1e-5)
    safetensorops.install()
    in_threads(*[lambda i=i: work(i % 2) for i in range(8)])
    settle()
    torch.accelerator.synchronize()
    assert not (LEDGER.is_busy() or any(side.counts for side in SIDES))


@pytest.mark.core
@on_simulated_device
def test_no_event_call_while_another_thread_captures():
    safetensorops.install()
    source, destination, graph, counters = pinned(), on_device(), torch.accelerator.Graph(), [sent_temporaries(10)]

    def load():
        counters.append(sent_temporaries(300))
        torch.accelerator.empty_cache()
        safetensorops.drain()

    with torch.Stream(device()):
        calls = sim.state.records, sim.state.queries
        graph.capture_begin()
        destination.copy_(source, non_blocking=True)
        source.zero_()
        in_threads(load)
        graph.capture_end()
        assert (sim.state.records, sim.state.queries) == calls
    assert sim.state.illegal_calls == 0
    assert [alive() for alive in counters] == [10, 300] and not safetensorops.findings()
    safetensorops.drain()
    assert [alive() for alive in counters] == [0, 0]
    settle()


@on_simulated_device
def test_capture_that_fails_or_is_abandoned_does_not_stop_releases():
    safetensorops.install()
    graph = torch.accelerator.Graph(capture_error_mode="unknown")
    with pytest.raises(RuntimeError):
        graph.capture_begin()
    assert not LEDGER.captures
    torch.accelerator.Graph().capture_begin()
    assert not LEDGER.captures


@on_simulated_device
def test_capture_begun_in_cpp_is_noticed_or_survived():
    safetensorops.install()
    source, destination, earlier = pinned(), on_device(), sent_temporaries(10)
    with torch.Stream(device()), sim.capture_from_cpp():
        in_threads(lambda: sent_temporaries(200))  # nothing tells this thread of the capture
        sim.state.illegal_calls = 0
        for _ in range(200):
            destination.copy_(source, non_blocking=True)
        assert sim.state.illegal_calls == 0 and earlier() == 10
    torch.accelerator.synchronize()
    assert earlier() == 0
    settle()


# Fork and exit


@pytest.mark.core
@on_simulated_device
def test_forked_child_neither_asks_about_nor_frees_what_it_inherits():
    safetensorops.install()
    alive, result = sent_temporaries(10), fetch(torch.empty(N, device=device()))
    calls = sim.state.records, sim.state.queries, sim.state.waits
    holder = threading.Thread(target=LEDGER._lock.acquire)  # a thread that the child will not have
    holder.start()
    holder.join()
    if (child := os.fork()) == 0:
        is_well = False
        with suppress(BaseException):
            result.sum()
            safetensorops.drain()
            gc.collect()
            is_well = alive() == 10 and calls == (sim.state.records, sim.state.queries, sim.state.waits)
        os._exit(0 if is_well else 1)
    assert os.waitpid(child, 0)[1] == 0


EXIT = """
import atexit, torch
from tests.simdev import device as sim
from tests.simdev import rigs

@atexit.register  # first, so that it runs last
def last_words():
    pending = sim.pending()
    sim.run()
    print(pending, sim.state.dangling)

import safetensorops
sim.start()
with safetensorops.guard():
    for _ in range(10):
        torch.ones(256).to("sim", non_blocking=True)
"""


@simdev.needed
@pytest.mark.parametrize(("ending", "status"), [("", 0), ("raise KeyError", 1), ("raise SystemExit(1)", 1)])
def test_exit_waits_for_no_copy_and_frees_none_of_their_memory(ending, status):
    simdev.build()
    done = script(EXIT + ending, cwd=ROOT)
    assert (done.returncode, done.stdout) == (status, "10 0\n"), done.stderr
    assert ending or not done.stderr


@native
def test_fake_tensors_of_an_absent_device_are_passed_over():
    safetensorops.install(strict=True)
    with torch._subclasses.FakeTensorMode(), mock.patch.object(stream_order, "FOLLOWED_ON_ONE_STREAM", 10**9):
        stream_order._resting.set(False)
        fake = torch.empty(3, device="xpu")
        assert torch.ops.aten.neg.out(fake, out=fake).is_xpu


@pytest.mark.slow
@native
@on_simulated_device
def test_compiled_graph_waits_for_its_inputs():
    increment = torch.compile(lambda values: values.add_(1) * 2)
    increment(torch.zeros(N))
    safetensorops.install()
    assert increment(torch.zeros(N).copy_(on_device(), non_blocking=True)).tolist() == [16] * N
    source = host()
    sent = send(source)
    increment(source)
    settle(sent)
    assert {finding.rule for finding in safetensorops.findings()} == {"overwritten-in-flight"}


def download_under_an_array_that_is_older_than_the_device():
    result = torch.zeros(N)
    array = result.numpy()
    with rigs.using("sim"):
        result.copy_(on_device(), non_blocking=True)
        assert (array == 7).all()


def upload_under_a_capsule_that_is_older_than_the_device():
    source = torch.full((N,), 7.0)
    array = rigs.numpy().from_dlpack(source)
    with rigs.using("sim"):
        sent = send(source)
        ctypes.memset(array.ctypes.data, 0, array.nbytes)
        settle(sent)


@native
@simdev.needed
@pytest.mark.parametrize(
    "program",
    [download_under_an_array_that_is_older_than_the_device, upload_under_a_capsule_that_is_older_than_the_device],
)
def test_strict_tier_remembers_exports_from_before_the_device_started(program):
    simdev.build()
    assert isolated(program).outcome != "ok"
    ending = isolated(program, {"strict": True})
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
