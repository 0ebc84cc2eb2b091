"""One stream uses memory without waiting for the work that another has queued on it."""

import torch

from tests.simdev import device as sim
from tests.simdev.cases import lookalike, repaired
from tests.simdev.rigs import (
    N,
    device,
    did_not_wait,
    fetch,
    hold_back,
    new_stream,
    pinned,
    resident,
    send,
    settle,
    stream,
)

COPY, KERNEL, EARLY = "unordered-copy", "unordered-kernel", "early-copy"
WITH_STREAMS = "sim cuda xpu"


def prefetched():
    with (side := new_stream()):
        return side, send(pinned())


def run_ahead(*tensors, on=None, value=7.0):
    """Let one stream run before the others, and then check the values."""
    (on or stream()).synchronize()
    settle(*tensors, value=value)


def has_nothing_to_wait_for(side):
    stream().synchronize()
    assert not side.query(), "the side stream was waited for"


@repaired(COPY, on=WITH_STREAMS)
def prefetcher_does_not_wait():
    _, batch = prefetched()
    result = batch.clone()
    did_not_wait()
    run_ahead(result)


@repaired(COPY, on=WITH_STREAMS, needs_kernels=True)
def batch_used_on_other_routes():
    uses = [torch.ops.aten.add.Scalar, lambda batch, _: torch.cat([batch[:8]]), lambda batch, _: batch.to(torch.int32)]
    for use in uses:
        run_ahead(use(prefetched()[1], 0))


@repaired(COPY, on=WITH_STREAMS)
def batch_read_back_by_the_host():
    assert prefetched()[1][3].item() == 7


@repaired(COPY, on=WITH_STREAMS)
def default_stream_uploads_before_the_first_switch():
    batch = send(pinned())
    with (side := new_stream()):
        result = batch.clone()
    run_ahead(result, on=side)


@repaired(COPY, on=WITH_STREAMS)
def event_recorded_before_the_copy():
    with (side := new_stream()):
        ready = side.record_event()
        batch = send(pinned())
    stream().wait_event(ready)
    run_ahead(batch.clone())


@repaired(COPY, on=WITH_STREAMS)
def wrong_stream_waits():
    side, batch = prefetched()
    side.wait_stream(stream())
    run_ahead(batch.clone())


@repaired(COPY, on=WITH_STREAMS)
def buffer_refilled_after_the_wait():
    side, batch = prefetched()
    stream().wait_stream(side)
    side.synchronize()
    with side:
        batch.copy_(pinned().fill_(8), non_blocking=True)
    run_ahead(batch.clone(), value=8)


@repaired(COPY, on=WITH_STREAMS)
def source_of_an_offload_overwritten():
    activation, zeros = resident(), resident(0.0)
    with new_stream():
        hold_back()
        saved = fetch(activation)
    activation.copy_(zeros)
    run_ahead(saved)


@repaired(COPY, on=WITH_STREAMS)
def offloaded_tensor_brought_back_on_another_stream():
    activation = resident()
    with new_stream():
        saved = pinned().zero_().copy_(activation, non_blocking=True)
    run_ahead(send(saved))


@repaired(COPY, on=WITH_STREAMS)
def copy_within_the_device():
    source, destination = resident(), resident(0.0)
    with new_stream():
        hold_back()
        destination.copy_(source, non_blocking=True)
    run_ahead(destination.clone())


@repaired(COPY, on="sim cuda xpu", devices=2)
def relayed_through_the_host_to_a_second_device():
    activation = resident()
    saved = pinned().zero_().copy_(activation, non_blocking=True)
    relayed = saved.to(f"{device().type}:1", non_blocking=True)
    run_ahead(relayed, on=torch.accelerator.current_stream(1))


@repaired(COPY, on="sim")
def consumer_waits_for_its_own_batch_alone():
    with (side := new_stream()):
        first, _ = send(pinned()), send(pinned())
    result = first * 1
    has_nothing_to_wait_for(side)
    settle(result)


@repaired(COPY, on="sim")
def prefetcher_of_a_training_loop():
    weight = resident(1.0).requires_grad_()
    loss = (weight * 2).sum()
    _, batch = prefetched()
    loss.backward()
    resident(0.0).zero_()
    sim.stall()  # so that the consumer is not idle, which would prove the fault by itself
    run_ahead(batch.clone())


@repaired(KERNEL, on=WITH_STREAMS)
def result_of_a_side_stream_used_at_once():
    source, result = resident(), resident(0.0)
    with new_stream():
        hold_back()
        result.copy_(source)
    run_ahead(result.view(16, 16).clone())


@repaired(KERNEL, on=WITH_STREAMS, is_silent=True, is_only_prevented=True)
def result_of_a_side_stream_reused_while_it_is_read():
    source, other = resident(), resident(1.0)
    with (side := new_stream()):
        doubled = source.clone()
    side.synchronize()
    hold_back()
    result = doubled.clone()
    del doubled
    with side:
        other.clone()
    run_ahead(result, on=side)


@lookalike(COPY, KERNEL, EARLY, on=WITH_STREAMS)
def every_way_to_wait():
    def by_event(side):
        (ready := torch.Event(device())).record(side)
        ready.wait()

    def through_a_third_stream(side):
        (middle := new_stream()).wait_stream(side)
        stream().wait_event(middle.record_event())

    def on_the_host(side):
        side.record_event().synchronize()

    for wait in (stream().wait_stream, by_event, through_a_third_stream, on_the_host, torch.Stream.synchronize):
        side, batch = prefetched()
        wait(side)
        run_ahead(batch.clone())


@lookalike(COPY, KERNEL, EARLY, on="sim")
def correct_pipeline_gets_no_wait_of_ours():
    side, results = new_stream(), []
    for _ in range(100):
        with side:
            batch = send(pinned())
        stream().wait_stream(side)
        batch.record_stream(stream())
        results.append(batch.clone())
    assert (sim.state.waits, sim.state.stream_waits) == (0, 100)
    run_ahead(*results, on=side)


@lookalike(COPY, KERNEL, EARLY, on=WITH_STREAMS)
def other_half_of_a_double_buffer_is_used():
    halves = torch.full((2, N), 7.0).to(device())
    with (side := new_stream()):
        halves[1].copy_(pinned(), non_blocking=True)
    results = [halves[0].clone(), halves[0].mul_(1), halves.view(2, 16, 16)[0].clone()]
    has_nothing_to_wait_for(side)
    settle(*results)


@lookalike(COPY, KERNEL, EARLY, on="sim")
def other_rows_of_a_cache_are_looked_up():
    cache, rows = torch.full((2, N), 7.0).to(device()), torch.tensor([0]).to(device())
    with (side := new_stream()):
        cache[1].copy_(pinned(), non_blocking=True)
    results = [cache.index_select(0, rows), torch.embedding(cache, rows)]
    has_nothing_to_wait_for(side)
    settle(*results)


@lookalike(COPY, KERNEL, EARLY, on=WITH_STREAMS)
def source_of_an_offload_is_read_meanwhile():
    activation = resident()
    with (side := new_stream()):
        hold_back()
        saved = fetch(activation)
    result = activation.clone()
    has_nothing_to_wait_for(side)
    settle(saved, result)


@lookalike(COPY, KERNEL, EARLY, on="sim")
def order_made_by_autograd():
    weight = resident(1.0).requires_grad_()
    with (side := new_stream()):
        doubled = weight * 2
    stream().wait_stream(side)
    with side:
        batch = send(pinned())
    doubled.backward(torch.empty(N, device=device()))
    run_ahead(batch.clone())


@lookalike(COPY, KERNEL, EARLY, on="sim")
def order_made_by_a_collective():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    side, batch = prefetched()
    with side:
        torch.distributed.all_reduce(torch.ones(1))
    sim.order_from_cpp(stream(), side)  # as the wait of a collective on the device does
    run_ahead(batch.clone())


@lookalike(COPY, KERNEL, EARLY, on=WITH_STREAMS, devices=2)
def order_made_by_a_copy_between_devices():
    other, flag = f"{device().type}:1", resident()
    with new_stream():
        batch = send(pinned())
        there = flag.to(other)
    there.to(device())
    run_ahead(batch.clone())


@lookalike(COPY, KERNEL, EARLY, on="sim")
def wait_inside_a_scope_that_has_the_rules_off():
    import safetensorops

    side, batch = prefetched()
    with safetensorops.guard(rules=dict.fromkeys((COPY, KERNEL, EARLY), "off")):
        stream().wait_stream(side)
    run_ahead(batch.clone())
