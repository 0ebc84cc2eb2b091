"""A copy on one stream against the kernels of another. A dense `clone()` or `copy_` on the device is a kernel here."""

import torch

from tests.simdev.cases import lookalike, repaired
from tests.simdev.cases.streams import EARLY, WITH_STREAMS, prefetched, run_ahead
from tests.simdev.rigs import (
    N,
    device,
    did_not_wait,
    fetch,
    hold_back,
    new_stream,
    on_device,
    pinned,
    resident,
    send,
    settle,
    stream,
)
from tests.standin.runtime import making

FREED = "freed-in-flight"


def offloaded(tensor):
    """On a new stream that waits for nothing, and then runs ahead of the others."""
    saved = torch.zeros(tensor.shape).pin_memory()
    with (side := new_stream()):
        saved.copy_(tensor, non_blocking=True)
    did_not_wait()
    run_ahead(saved, on=side)


def cache(blocks=4, value=0.0):
    return torch.full((blocks, N), value).to(device())


@repaired(EARLY, on=WITH_STREAMS)
def offload_starts_before_its_source_is_computed():
    offloaded(on_device())


@repaired(EARLY, on=WITH_STREAMS)
def offload_of_a_block_that_is_still_written():
    writes = [
        lambda blocks, new: blocks[2].copy_(new),
        lambda blocks, new: blocks.__setitem__(2, new),
        lambda blocks, new: torch.ops.aten.copy_.default(blocks[2], new),
    ]
    for write in writes:
        blocks = cache()
        write(blocks, on_device())
        offloaded(blocks[2])


@repaired(EARLY, on=WITH_STREAMS)
def blocking_download_on_a_side_stream():
    result = on_device()
    with new_stream():
        settle(result.cpu())


@repaired(EARLY, on=WITH_STREAMS)
def offload_waits_for_an_event_from_before_the_kernel():
    side, ready = new_stream(), stream().record_event()
    result = on_device()
    side.wait_event(ready)
    with side:
        saved = fetch(result)
    run_ahead(saved, on=side)


@repaired(EARLY, on=WITH_STREAMS)
def reload_overwrites_a_block_that_is_still_read():
    block, source = resident(), pinned().zero_()
    attended = block.clone()
    with (side := new_stream()):
        block.copy_(source, non_blocking=True)
    run_ahead(attended, on=side)


@repaired(EARLY, on=WITH_STREAMS)
def upload_overtakes_the_kernel_that_clears_its_buffer():
    source, buffer = pinned(), on_device(0.0)
    with (side := new_stream()):
        buffer.copy_(source, non_blocking=True)
    run_ahead(buffer, on=side)


@repaired(EARLY, on="sim")
def upload_into_memory_that_its_last_owner_is_still_read_from():
    source, old = pinned().fill_(1), resident()
    result = old.clone()
    del old
    buffer = torch.empty(N, device=device())
    with (side := new_stream()):
        buffer.copy_(source, non_blocking=True)
    run_ahead(result, on=side)


def prefetch_twice(upload, after_wait=lambda batch, side: None):
    side, results = new_stream(), []
    for source in (pinned(), pinned().fill_(1)):
        with side:
            batch = upload(source)
        stream().wait_stream(side)
        after_wait(batch, side)
        results.append(batch.clone())
        del batch
    run_ahead(results[0], on=side)


def into_empty(source):
    return torch.empty(N, device=device()).copy_(source, non_blocking=True)


@repaired(EARLY, on=WITH_STREAMS)
def prefetched_batch_reused_while_it_is_read():
    prefetch_twice(send)


@repaired(EARLY, on=WITH_STREAMS)
def batch_prefetched_into_empty_memory_reused():
    prefetch_twice(into_empty)


@repaired(EARLY, on=WITH_STREAMS)
def prefetched_batch_recorded_for_the_wrong_stream():
    prefetch_twice(send, lambda batch, side: batch.record_stream(side))


@repaired(EARLY, on=WITH_STREAMS)
def prefetched_batch_reused_after_backward():
    weight = resident(1.0).requires_grad_()
    prefetch_twice(send, lambda *_: weight.view(N).backward(weight.detach()))


def offload_and_free(free):
    tensors, saved, side = [resident()], pinned().zero_(), new_stream()
    side.wait_stream(stream())
    with side:
        hold_back()
        saved.copy_(tensors[0], non_blocking=True)
    free(tensors)
    others = [on_device(1.0) for _ in range(600)]
    run_ahead(saved)
    del others


@repaired(FREED, on=WITH_STREAMS, needs_core=True)
def source_freed_under_its_offload():
    offload_and_free(list.clear)


@repaired(FREED, on=WITH_STREAMS, needs_core=True)
def storage_emptied_under_its_offload():
    offload_and_free(lambda tensors: tensors[0].untyped_storage().resize_(0))


@lookalike(EARLY, on=WITH_STREAMS)
def prefetchers_that_protect_their_batches():
    for upload in (send, into_empty):
        with making(stream_waits=2):
            prefetch_twice(upload, lambda batch, _: batch.record_stream(stream()))


@lookalike(EARLY, on=WITH_STREAMS)
def prefetcher_that_waits_for_its_consumer():
    side, results, source = new_stream(), [], pinned()
    with making(stream_waits=8, host_waits=0):
        for _ in range(4):
            side.wait_stream(stream())
            with side:
                batch = send(source)
            stream().wait_stream(side)
            results.append(batch.clone())
            del batch
    run_ahead(*results, on=side)


@lookalike(EARLY, on=WITH_STREAMS)
def block_comes_back_once_the_allocator_has_seen_its_reader_finish():
    side, batch = prefetched()
    stream().wait_stream(side)
    batch.record_stream(stream())
    result = batch.clone()
    del batch
    with side:
        again = [into_empty(pinned().fill_(1)) for _ in range(3)]
    run_ahead(result, on=side)
    settle(*again, value=1.0)


@lookalike(EARLY, on=WITH_STREAMS)
def every_way_to_order_an_offload():
    mask, side = torch.ones(N, dtype=torch.bool).to(device()), new_stream()
    orders = [
        lambda _: side.wait_stream(stream()),
        lambda _: side.wait_event(stream().record_event()),
        lambda _: stream().record_event().synchronize(),
        lambda _: stream().synchronize(),
        lambda _: torch.accelerator.synchronize(),
        lambda result: result[0].item(),
        lambda result: result.cpu(),
        lambda result: (
            torch.zeros(N).copy_(result, non_blocking=True).sum() if device().type == "cuda" else result.cpu()
        ),
        lambda result: result.nonzero(),
        lambda result: result[mask],
        lambda result: result[[0, 1]] if device().type == "cuda" else result.cpu(),
        lambda _: torch.ones(1).to(device()),
        lambda _: torch.tensor([1.0], device=device()),
    ]
    for order in orders:
        result, saved = on_device(), pinned().zero_()
        order(result)
        on_device(0.0)  # so that the main stream is busy again
        with side, making(stream_waits=0):
            saved.copy_(result, non_blocking=True)
        run_ahead(saved, on=side)


@lookalike(EARLY, on=WITH_STREAMS)
def offload_of_weights_that_are_only_read():
    weights = resident()
    hold_back()
    weights.clone()
    with making(stream_waits=0):
        offloaded(weights)


@lookalike(EARLY, on=WITH_STREAMS, strict_waits=True)  # to read the index
def other_blocks_of_a_cache_are_written_meanwhile():
    blocks, rows = cache(value=7.0), torch.zeros(1, dtype=torch.long).to(device())
    new = on_device(0.0)
    blocks[0].copy_(new)
    blocks[1] = new
    blocks[2:, : N // 2].zero_()
    blocks.index_copy_(0, rows, new[None])
    with making(stream_waits=0):
        offloaded(blocks[2, N // 2 :])


@lookalike(EARLY, on=WITH_STREAMS)
def views_and_casts_that_do_nothing_are_no_kernels():
    block, source = resident(0.0), pinned()
    _ = block.view(16, 16), block[3:], block.float(), block.contiguous(), torch.zeros_like(block), block.reshape(-1)
    with (side := new_stream()), making(stream_waits=0):
        block.copy_(source, non_blocking=True)
    run_ahead(block, on=side)


@lookalike(FREED, on="cuda", needs_core=True)
def offloaders_take_no_more_memory():
    def by_event(activation, side):
        stream().wait_event(side.record_event())

    def by_record_stream(activation, side):
        activation.record_stream(side)
        side.synchronize()

    source, side = torch.ones(1 << 20).to(device()), new_stream()
    for protect in (by_event, by_record_stream):
        for saved in [pinned(1 << 20) for _ in range(6)]:
            before = torch.cuda.memory_stats()["active_bytes.all.current"]
            activation = source.clone()
            side.wait_stream(stream())
            with side:
                saved.copy_(activation, non_blocking=True)
            protect(activation, side)
            del activation
            assert protect is by_record_stream or torch.cuda.memory_stats()["active_bytes.all.current"] == before
            assert torch.cuda.memory_allocated() <= before
