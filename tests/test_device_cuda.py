"""What the guards assume of CUDA, and what they do differently there. All runs on the stand-in, and some on a GPU."""

import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import safetensorops
from safetensorops._compat import streams
from safetensorops._guards.devices.ledger import LEDGER
from tests import cuda_programs
from tests.isolation import ROOT, isolated, script
from tests.simdev import rigs
from tests.simdev.cases import run_on
from tests.simdev.cases.graphs import captured, input_rebound
from tests.simdev.rigs import N, on_device, pinned, resident, settle
from tests.standin import runtime

on_a_gpu = pytest.mark.skipif(not rigs.is_present("cuda"), reason="there is no cuda device")
on_either = pytest.mark.parametrize(
    "rig", [pytest.param("standin", marks=runtime.needed), pytest.param("cuda", marks=on_a_gpu)]
)


def rules_found(function, rig="standin", **options):
    ending = run_on(rig, function, options)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
    return [finding.rule for finding in ending.findings]


# Assumptions


def copy_pageable_memory():
    ones, target, pageable = resident(), resident(0.0), torch.zeros(N)
    rigs.hold_back()
    assert (pageable.copy_(ones, non_blocking=True) == 7).all(), "the download did not block"
    rigs.hold_back()
    target.copy_(pageable, non_blocking=True)
    pageable.zero_()
    settle(target)


@on_either
def test_pageable_uploads_are_staged_and_downloads_block_on_hardware(rig):
    ending = run_on(rig, copy_pageable_memory)
    assert ending.outcome == "ok", ending.detail


def read_pageable_downloads():
    source = resident()
    for blocks in (True, True, False, False):
        runtime.state().blocks_pageable_downloads = blocks
        assert torch.zeros(N).copy_(source, non_blocking=True).sum() == 7 * N


@runtime.needed
def test_pageable_download_that_does_not_block_is_waited_for_on_the_standin():
    assert run_on("standin", read_pageable_downloads).outcome == "wrong"
    assert rules_found(read_pageable_downloads) == []


def capture_unseen_on_an_older_torch():
    source, target, graph = pinned(), resident(0.0), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    lacks_it = mock.patch.object(
        streams, "hasattr", lambda what, name: name != "is_capturing" and hasattr(what, name), create=True
    )
    with (
        lacks_it,
        mock.patch.object(LEDGER, "begin_capture", lambda graph: False),
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        target.copy_(source, non_blocking=True)
        graph.capture_begin()
        for _ in range(100):
            target.copy_(source, non_blocking=True)
        graph.capture_end()
    settle(target)


@runtime.needed
def test_capture_is_noticed_without_stream_is_capturing_on_the_standin():
    assert rules_found(capture_unseen_on_an_older_torch) == []


def copy_to_the_second_device_from_a_thread():
    torch.cuda.set_device(1)
    source = torch.ones(N).to("cuda:1")
    results = [source.to("cpu", non_blocking=True) for _ in range(3)]
    for read in (results[0].sum, torch.cuda.current_stream().synchronize):
        (thread := threading.Thread(target=read)).start()
        thread.join()
    assert not LEDGER.is_busy() and runtime.state().contexts == 0b10


@runtime.needed
def test_thread_that_set_no_device_gets_no_context_on_the_standin():
    ending = isolated(copy_to_the_second_device_from_a_thread, {}, caps_memory=False)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


EXIT = """
import atexit, sys, time, torch
atexit.register(lambda: print(time.monotonic() - start, waits()))  # first, so that it runs last
import safetensorops
from tests import standin
from tests.standin import runtime

waits = lambda: runtime.state().host_waits if standin.IS_LOADED else 0
safetensorops.install()
batch = torch.ones(256).pin_memory()
torch.cuda._sleep(10**10)
batch.cuda(non_blocking=True)
start = time.monotonic()
sys.exit(1)
"""


@on_either
def test_failing_rank_does_not_wait_for_its_stream_on_hardware(rig):
    done = script(EXIT, cwd=ROOT)
    seconds, waits = done.stdout.split()
    assert (done.returncode, waits) == (1, "0") and (rig == "standin" or float(seconds) < 2), done.stderr


# Steps that need no Python


def upload_and_wait():
    sources, stream = [pinned(), pinned()], torch.cuda.current_stream()

    def step():
        sent = [source.cuda(non_blocking=True) for source in sources]
        assert LEDGER.is_busy()
        stream.synchronize()
        assert not LEDGER.is_busy()
        return sent

    step(), step()
    with mock.patch.object(LEDGER, "_record_event", None), mock.patch.object(LEDGER, "_poll", None):
        with runtime.making(event_records=20, queries=10):
            sent = [step() for _ in range(10)]
        sent.append([sources[0].cuda(non_blocking=True)])
    sources[0].zero_()
    settle(*(tensor for pair in sent for tensor in pair))


@runtime.needed
def test_events_of_a_short_step_are_handled_in_c_and_still_prove_a_fault_on_the_standin():
    assert rules_found(upload_and_wait) == ["overwritten-in-flight"]


# Side streams


def offload_what_an_index_wrote():
    cache, rows, side = resident().view(4, -1), torch.zeros(1, dtype=torch.long).cuda(), torch.cuda.Stream()
    cache[rows] = cache[:1].clone()
    with torch.cuda.stream(side):
        with runtime.making(stream_waits=0):
            cache[2].to("cpu", non_blocking=True)
        with runtime.making(stream_waits=1, host_waits=0):
            cache.to("cpu", non_blocking=True)


def offload_after_the_log_has_rested():
    from safetensorops._guards.devices.order_tracking import LOGGED_ON_ONE_STREAM, STREAMS

    source = resident()
    for _ in range(LOGGED_ON_ONE_STREAM):
        source.clone()
    torch.cuda.current_stream()
    assert not STREAMS.logging
    side, result = torch.cuda.Stream(), on_device()
    with torch.cuda.stream(side):
        saved = result.to("cpu", non_blocking=True)
    side.synchronize()
    settle(saved)


@runtime.needed
@pytest.mark.parametrize("function", [offload_what_an_index_wrote, offload_after_the_log_has_rested])
def test_early_copy_is_found_on_the_standin(function):
    assert rules_found(function) == ["early-copy"]


# Graphs


@runtime.needed
def test_stale_graph_is_refused_in_the_strict_tier_on_the_standin():
    assert run_on("standin", input_rebound, {"strict": True}).refused_by == "stale-graph"


@runtime.needed
def test_host_end_lives_as_long_as_its_graph_or_is_reported_on_the_standin():
    ending = run_on("standin", drop_the_host_end, {"repair": False})
    assert (ending.outcome, [finding.rule for finding in ending.findings]) == ("wrong", ["stale-graph"])
    assert rules_found(drop_the_host_end) == []


def drop_the_host_end():
    sources, result = [rigs.resizable()], resident(0.0)
    storage = weakref.ref(sources[0].untyped_storage())
    graph, _ = captured(lambda: result.copy_(sources.pop(), non_blocking=True))
    graph.replay()
    assert storage() is not None
    torch.cuda.synchronize()
    del graph
    assert storage() is None


# Other rules


def use_a_sharded_layer_that_was_never_initialised():
    from torch.distributed.fsdp import fully_shard

    fully_shard(nn.Linear(64, 64, device="meta"), mesh=cuda_programs.mesh()).to_empty(device="cuda")(resident()[:64])


@on_either
def test_uninitialised_sharded_layer_is_found_on_hardware(rig):
    ending = run_on(rig, use_a_sharded_layer_that_was_never_initialised, {})
    assert [finding.rule for finding in ending.findings] == ["unwritten-parameter"], ending.detail


def switch_a_rule_off_around_backward():
    leaf = resident().requires_grad_()
    leaf.register_hook(lambda _: nn.MaxPool2d(0) and None)
    with safetensorops.guard(rules={"pool-arguments": "off"}):
        leaf.sum().backward()
    with pytest.raises(safetensorops.UnsafeOperationError):
        leaf.sum().backward()


@on_either
def test_scope_reaches_the_thread_of_backward_on_hardware(rig):
    assert rules_found(switch_a_rule_off_around_backward, rig) == ["pool-arguments"]
