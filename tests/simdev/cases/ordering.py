"""The host reads a copy's destination, or writes to either of its ends, too early."""

import copy
import io
import pickle

import torch

from tests.simdev import device as sim
from tests.simdev.cases import lookalike, repaired
from tests.simdev.rigs import N, device, did_not_wait, fetch, hold_back, host, on_device, pinned, send, settle

EARLY, OVERWRITTEN = "early-read", "overwritten-in-flight"


def arriving():
    return fetch(on_device())


def arrived(values):
    items = values if isinstance(values, list) else [values]
    assert all((torch.as_tensor(item) == 7).all() for item in items), "it was read before the data arrived"


def reloaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@repaired(EARLY)
def item():
    arrived(arriving()[3].item())


@repaired(EARLY)
def conversion_to_a_number():
    arrived([float(arriving()[0]), int(arriving()[0])])


@repaired(EARLY)
def tolist():
    arrived(arriving().tolist())


@repaired(EARLY)
def printing():
    assert "7., 7." in str(arriving()) and f"{arriving()[0]:.1f}" == "7.0"


@repaired(EARLY)
def operators_and_functions():
    arrived([0 + arriving(), torch.relu(input=arriving()), torch.cat([arriving()]), arriving().double()])


@repaired(EARLY)
def indexing_with_a_list():
    arrived(arriving()[[1, 2]])


@repaired(EARLY)
def cast_with_the_flag():
    arrived(arriving().to(torch.float64, non_blocking=True))


@repaired(EARLY)
def copied_on_the_host():
    destinations = [torch.empty(N), torch.empty(N), torch.empty(N)]
    destinations[0].copy_(arriving(), non_blocking=True)
    torch._foreach_copy_(destinations[1:2], [arriving()])
    destinations[2][:] = arriving()
    arrived(destinations)


@repaired(EARLY)
def saved():
    arrived([reloaded(arriving()), reloaded(arriving(), _use_new_zipfile_serialization=False)])


@repaired(EARLY)
def pickled_or_deep_copied():
    arrived([pickle.loads(pickle.dumps(arriving())), copy.deepcopy(arriving())])


@repaired(EARLY)
def destination_read_through_an_earlier_view():
    destination = host(0.0)
    view = destination[8:]
    destination.copy_(on_device(), non_blocking=True)
    arrived(view.max())


@repaired(EARLY, on="sim")
def read_waits_for_its_own_copy_alone():
    source = on_device()
    first, _ = fetch(source), fetch(source)
    arrived(first.tolist())
    assert sim.pending() == 1


@repaired(EARLY, on="sim")
def wrong_stream_synchronised():
    source = on_device()
    with torch.Stream(device()):
        fetched = fetch(source)
    torch.accelerator.current_stream().synchronize()
    arrived(fetched.tolist())


@repaired(EARLY)
def last_of_many_results_read():
    source = on_device()
    arrived([fetch(source) for _ in range(20)][-1].tolist())


@repaired(EARLY)
def read_through_torch_ops():
    arrived([torch.ops.aten.clone.default(arriving()), torch.ops.aten.mul(arriving(), 1)])


def custom_operator(schema, kernel):
    name = schema.partition("(")[0]
    library = torch.library.Library("simdev", "FRAGMENT")
    library.define(schema)
    library.impl(name, kernel, "CPU")
    return library, getattr(torch.ops.simdev, name)


@repaired(EARLY, needs_numpy=True)
def read_by_a_custom_operator():
    _library, duplicate = custom_operator("duplicate(Tensor x) -> Tensor", lambda x: torch.from_numpy(x.numpy().copy()))
    arrived(duplicate(arriving()))


def join_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


@repaired(EARLY)
def read_by_a_collective():
    join_group()
    gathered = [torch.empty(N)]
    torch.distributed.all_gather(gathered, arriving())
    arrived(gathered)


@repaired(EARLY, on="cuda xpu mps")
def cast_on_the_host_on_its_way_back():
    settle(arriving().to(device(), torch.int32))


@repaired(EARLY, on="cuda xpu mps")
def gathered_on_the_host_on_its_way_back():
    settle(send(arriving()[::2]), on_device(0.0).copy_(arriving()[:1], non_blocking=True))


@repaired(EARLY, on="xpu")
def pageable_destination_staged_on_its_way_back():
    settle(send(torch.zeros(N).copy_(on_device(), non_blocking=True)))


def refilled(write):
    source = pinned()
    sent = send(source)
    write(source)
    settle(sent)


@repaired(OVERWRITTEN)
def staging_buffer_refilled():
    refilled(lambda source: source.copy_(torch.zeros(N), non_blocking=True))


@repaired(OVERWRITTEN)
def source_updated_in_place():
    refilled(lambda source: source.mul_(2))
    refilled(lambda source: torch.relu_(input=source.neg_()))
    refilled(lambda source: source.data.zero_())


@repaired(OVERWRITTEN)
def source_assigned_to():
    refilled(lambda source: source.__setitem__(5, 0))
    refilled(lambda source: source.__setitem__([5, 6], 0))


@repaired(OVERWRITTEN)
def source_given_as_out():
    refilled(lambda source: torch.add(torch.ones(N), 1, out=source))


@repaired(OVERWRITTEN)
def source_written_by_foreach():
    refilled(lambda source: torch._foreach_add_([source], 1))
    refilled(lambda source: torch._foreach_copy_([source], [torch.zeros(N)]))


@repaired(OVERWRITTEN)
def source_storage_written():
    refilled(lambda source: source.untyped_storage().fill_(0))
    refilled(lambda source: source.untyped_storage().copy_(torch.zeros(N).untyped_storage()))


@repaired(OVERWRITTEN)
def source_written_through_torch_ops():
    refilled(torch.ops.aten.zero_.default)
    refilled(lambda source: torch.ops.aten.neg.out(torch.ones(N), out=source))


@repaired(OVERWRITTEN, needs_numpy=True)
def source_written_by_a_custom_operator():
    _library, wipe = custom_operator("wipe(Tensor(a!) x) -> ()", lambda x: x.numpy().fill(0))
    refilled(wipe)


@repaired(OVERWRITTEN)
def source_written_by_a_collective():
    join_group()
    refilled(lambda source: torch.distributed.all_gather([source], torch.zeros(N)))


@repaired(OVERWRITTEN, on="sim cuda", needs_kernels=True)
def source_of_a_cast_refilled():
    source = pinned()
    sent = source.to(device(), torch.int32, non_blocking=True)
    source.zero_()
    settle(sent)


@repaired(OVERWRITTEN, on="sim")
def one_of_many_columns_refilled():
    buffer = pinned(4, 100)
    sent = [send(column) for column in buffer.t()]
    buffer[1:3, 2].zero_()
    assert sim.pending() == 97
    settle(*sent)


@repaired(OVERWRITTEN)
def write_to_a_destination_is_lost():
    destination = pinned().copy_(on_device(1.0), non_blocking=True)
    settle(destination.fill_(7))


@lookalike(EARLY)
def metadata_and_views_of_a_result():
    fetched = arriving()
    kept = [fetched.view(16, 16).t(), fetched[2:], fetched.detach(), fetched.float(), fetched.contiguous()]
    kept += [fetched.cpu(), fetched.to("cpu"), fetched.reshape(2, -1), *fetched.split(64)]
    assert len(fetched) == fetched.numel() == torch.zeros_like(fetched).size(0)
    did_not_wait()
    settle(*kept)


@lookalike(EARLY, OVERWRITTEN)
def round_trips_on_one_stream():
    buffer, source, destination = pinned(), on_device(), on_device(0.0)
    returned = send(fetch(source))
    for _ in range(3):
        buffer.copy_(source, non_blocking=True)
        destination.copy_(buffer, non_blocking=True)
    did_not_wait()
    settle(returned, destination)


@lookalike(EARLY, OVERWRITTEN)
def blocking_copies_follow_on_the_same_stream():
    source, other = pinned(), on_device(1.0)
    returned = arriving().to(device())
    rebuilt = torch.tensor(arriving(), device=device())
    sent = send(source)
    source.copy_(other)
    settle(returned, rebuilt, sent)


@lookalike(EARLY)
def other_half_of_a_destination_read():
    halves = pinned(2, N)
    halves[1].copy_(on_device(), non_blocking=True)
    assert halves[0].sum() == halves[[0]].sum() == 7 * N
    did_not_wait()


@lookalike(OVERWRITTEN)
def source_read_in_flight():
    source = pinned()
    sent = send(source)
    assert (source + 1).sum().item() == 8 * N
    did_not_wait()
    settle(sent)


@lookalike(OVERWRITTEN)
def double_buffering_in_any_layout():
    for halves in (pinned(2, N), pinned(N, 2).t(), pinned(16, 2, 16).transpose(0, 1)):
        hold_back()
        sent = send(halves[0])
        halves[1].fill_(1)
        halves[1] = 2
        torch.neg(halves[1], out=halves[1])
        halves.index_fill_(0, torch.tensor([1]), 3)
        did_not_wait()
        settle(sent)


@lookalike(OVERWRITTEN)
def buffer_filled_and_sent_column_by_column():
    buffer, sent = pinned(4, 100), []
    for column in buffer.t():
        sent.append(send(column.fill_(3)))
    did_not_wait()
    settle(*sent, value=3)


@lookalike(OVERWRITTEN, on="sim")
def ring_of_buffers_reused_after_their_events():
    ring, sent = [(pinned(), torch.Event(device())) for _ in range(12)], []
    for step in range(100):
        buffer, left = ring[step % len(ring)]
        left.synchronize()
        sent.append(send(buffer.fill_(step)))
        left.record()
    assert (sim.pending(), sim.state.waits) == (len(ring), 100 - len(ring))
    for step, tensor in enumerate(sent):
        settle(tensor, value=step)


@lookalike(OVERWRITTEN)
def buffer_reused_after_a_call_that_blocks():
    loss, total = on_device(), torch.empty(N)
    for block in (
        lambda: loss[0].item(),
        lambda: loss.to("cpu"),
        lambda: total.copy_(loss),
        lambda: total.to(device()),
        lambda: torch.tensor([1.0], device=device()),
        lambda: loss.nonzero(),
    ):
        buffer, other = pinned(), pinned()
        sent = [send(other) for _ in range(10)] + [send(buffer)]
        block()
        sent.append(send(pinned()))
        buffer.zero_()
        did_not_wait()
        settle(*sent)


@lookalike(OVERWRITTEN, on="cuda xpu mps")
def source_refilled_after_the_host_has_gathered_it():
    source = pinned()
    sent = send(source[::2])
    source.zero_()
    did_not_wait()
    settle(sent)


@lookalike(OVERWRITTEN, on="xpu cuda")
def pageable_source_refilled_after_it_was_staged():
    source, destination = torch.full((N,), 7.0), on_device(0.0)
    destination.copy_(source, non_blocking=True)
    source.zero_()
    settle(destination)


@lookalike(EARLY, on="sim cuda", needs_kernels=True)
def cast_on_the_device_on_its_way_back():
    returned = arriving().to(device(), torch.int32, non_blocking=True)
    did_not_wait()
    settle(returned)
