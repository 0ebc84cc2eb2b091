"""Memory that is lent: to a transfer between ranks, to a saver, or to a `read_only` block."""

import gc
import io
import os
import tempfile
import threading
import time
from contextlib import contextmanager

import safetensors.torch
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import safetensorops
from tests.cases import holds, lookalike, noticed, refused, repaired
from tests.cases.collectives import on_both_ranks

IN_FLIGHT = "collective-in-flight"
TRANSFERS = IN_FLIGHT, "dropped-message", "repeated-receiver", "ranks-disagree"


def after_the_peer(rank, late=0):
    time.sleep(0.4 * (rank == late))


@repaired(IN_FLIGHT)
@on_both_ranks
def sum_is_scaled_before_the_wait(rank):
    gradients = torch.ones(64)
    after_the_peer(rank)
    work = dist.all_reduce(gradients, async_op=True)
    if rank == 1:
        torch._foreach_mul_([gradients[8:]], 3)
    work.wait()
    if rank == 1:
        holds(gradients[8:], [6] * 56)


@repaired(IN_FLIGHT)
@on_both_ranks
def gathered_parts_are_joined_without_a_handle(rank):
    parts = [torch.zeros(2) for _ in range(2)]
    after_the_peer(rank)
    dist.all_gather(parts, torch.ones(2), async_op=rank == 1)
    holds(torch.cat(parts), [1] * 4)


@noticed(IN_FLIGHT)
@on_both_ranks
def send_buffer_is_refilled_through_its_storage(rank):
    x = torch.zeros(64)
    after_the_peer(rank)
    if rank == 0:
        dist.recv(x, 1)
        return holds(x, [0] * 64)
    work = dist.isend(x, 0)
    x.untyped_storage().fill_(1)
    return work.wait()


@noticed(IN_FLIGHT)
@on_both_ranks
def only_the_send_of_an_exchange_is_awaited(rank):
    arriving = torch.zeros(4)
    if rank == 0:
        dist.recv(arriving, 1)
        after_the_peer(rank)
        return dist.send(torch.ones(4), 1)
    receiving, sending = dist.irecv(arriving, 0), dist.isend(torch.ones(4), 0)
    sending.wait()
    seen = arriving.tolist()
    receiving.wait()
    assert seen == [1] * 4
    return None


@repaired("dropped-message", hangs=True)
@on_both_ranks
def handle_of_a_send_is_dropped(rank):
    after_the_peer(rank)
    if rank == 1:
        dist.isend(torch.ones(8), 0)
    else:
        dist.recv(x := torch.zeros(8), 1)
        holds(x, [1] * 8)


@lookalike(*TRANSFERS)
@on_both_ranks
def transfers_are_awaited_in_every_way(rank):
    def polled(work):
        while not work.is_completed():
            time.sleep(0.001)

    def on_another_thread(work):
        (thread := threading.Thread(target=work.wait)).start()
        thread.join()

    for wait in (
        polled,
        on_another_thread,
        lambda work: work.get_future().wait(),
        lambda work: work.get_future().then(lambda done: done.value()[0].mul_(1)).wait(),
        lambda work: torch.futures.wait_all([work.get_future()]),
        lambda work: dist.barrier(),
    ):
        flat = torch.ones(16)
        time.sleep(0.03 * rank)
        work = dist.all_reduce(flat[:8], async_op=True)
        flat[8:].fill_(2)
        flat.view(4, 4)[3] = 2
        wait(work)
        holds(flat, [2] * 16)


@lookalike(*TRANSFERS)
@on_both_ranks
def answer_proves_that_a_message_has_arrived(rank):
    x, answer = torch.ones(4), torch.zeros(4)
    if rank == 0:
        dist.recv(answer, 1)
        return dist.send(answer + 1, 1)
    work = dist.isend(x, 0)
    x.sum()
    dist.recv(answer, 0)
    x.copy_(answer)
    return work.wait()


@lookalike(*TRANSFERS, needs=torch.__version__ >= "2.1")  # before that, a weak reference to a storage dangles
@on_both_ranks
def operands_are_released_with_their_handle(rank):
    gc.disable()
    for begin in (
        lambda x: dist.all_reduce(x, async_op=True),
        lambda x: (dist.isend if rank else dist.irecv)(x, 1 - rank),
    ):
        storage = StorageWeakRef((x := torch.ones(4)).untyped_storage())
        begin(x).wait()
        del x
        time.sleep(0.1)
        assert storage.expired()


@lookalike(*TRANSFERS)
@on_both_ranks
def data_parallel_training_with_a_hook(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with model.join():
        for _ in range(2 + rank):
            model(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()


@noticed("repeated-receiver")
@on_both_ranks
def one_tensor_receives_all_parts(rank):
    parts = [torch.zeros(1)] * 2 if rank == 1 else [torch.zeros(1), torch.zeros(1)]
    dist.all_gather(parts, torch.tensor([rank + 1.0]))
    holds(torch.cat(parts), [1, 2])


@lookalike(*TRANSFERS)
@on_both_ranks
def ranks_differ_in_what_does_not_matter(rank):
    whole = torch.zeros(2, 4)
    dist.all_gather(list(whole), whole[rank])
    dist.broadcast(torch.zeros(6) if rank else torch.ones(2, 3), 0)
    for length in (2, 3):
        dist.recv(torch.zeros(64, dtype=torch.uint8), 0) if rank else dist.send(torch.ones(length), 1)
    sent, expected = ([1, 2], [5, 2]) if rank else ([2, 5], [2, 1])
    dist.all_to_all_single(torch.empty(sum(expected)), torch.ones(sum(sent)), expected, sent)
    dist.all_gather_object([None, None], "x" * 100 * rank)


@lookalike("ranks-disagree")
@on_both_ranks
def peer_has_no_guards(rank):
    if rank == 0:
        safetensorops.uninstall()
    for length in range(1, 4):
        dist.all_reduce(x := torch.ones(length))
        holds(x, [2] * length)


@refused("ranks-disagree")
@on_both_ranks
def floats_are_broadcast_into_integers(rank):
    dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
    after_the_peer(rank, late=1)
    dist.broadcast(x := torch.zeros(4, dtype=torch.int32) if rank else torch.ones(4), 0)
    holds(x, [1] * 4)


@refused("ranks-disagree")
@on_both_ranks
def message_is_longer_than_its_receiver(rank):
    after_the_peer(rank, late=1)
    dist.recv(torch.ones(2), 0) if rank else dist.send(torch.ones(400), 1)


# Savers


@contextmanager
def halfway_through_saving(state):
    """Gives the file, once the first tensor of 4,000 bytes has been written out and the second has not."""
    is_halfway, may_go_on, writes = threading.Event(), threading.Event(), []

    class SlowDisk(io.BytesIO):
        def write(self, data):
            if writes.count(4000) == 1 and writes[-2] == 4000 and len(data) != 4000 and not is_halfway.is_set():
                is_halfway.set()
                may_go_on.wait(20)
            writes.append(len(data))
            return super().write(data)

    (saver := threading.Thread(target=torch.save, args=(state, file := SlowDisk()))).start()
    try:
        assert is_halfway.wait(20)
        yield file
    finally:
        may_go_on.set()
        saver.join()
        file.seek(0)


@noticed("changed-while-saved")
def step_during_a_background_save():
    first, second = torch.zeros(1000), torch.zeros(1000)
    with halfway_through_saving({"first": first, "second": second}) as file:
        torch._foreach_add_([first, second], 1)
    holds(*torch.load(file).values())


@lookalike("changed-while-saved")
def what_is_saved_already_or_copied_is_changed():
    first, second = torch.zeros(1000), torch.zeros(1000)
    with halfway_through_saving([first, second.clone()]) as file:
        first.add_(1)
        second.add_(first)
    holds(torch.stack(torch.load(file)), torch.zeros(2, 1000))
    with tempfile.TemporaryDirectory() as folder:
        saver = threading.Thread(target=safetensors.torch.save_file, args=({"w": second}, os.path.join(folder, "w")))
        saver.start()
        saver.join()
    second.add_(1)


@refused("changed-after-queued")
def step_after_the_state_was_queued():
    queue, weights = mp.SimpleQueue(), torch.zeros(4)
    queue.put({"w": weights})
    weights.data += 1
    holds(queue.get()["w"], [0] * 4)


@lookalike("changed-after-queued")
def sharing_that_was_asked_for():
    queue, before, after = mp.SimpleQueue(), torch.zeros(4).share_memory_(), torch.zeros(4)
    queue.put([before, after])
    after.share_memory_()
    torch._foreach_add_([before, after], 1)
    holds(torch.stack(queue.get()), torch.ones(2, 4))


# read_only


@contextmanager
def read_only_if_guarded(*given):
    """The block would switch its rule on by itself, and the unguarded run must show what plain torch does."""
    with safetensorops.read_only(*given * safetensorops.is_installed()):
        yield


@refused("read-only")
def running_total_is_the_first_loss():
    first = torch.tensor(2.0)
    with read_only_if_guarded(first):
        total = first
        total += 1
    holds(first, 2)


@refused("read-only")
def teacher_is_left_in_training_mode():
    teacher = nn.BatchNorm1d(2, momentum=1.0)
    with read_only_if_guarded(teacher):
        teacher(torch.full((3, 2), 5.0))
    holds(teacher.running_mean, [0, 0])


@lookalike("read-only")
def frozen_layers_are_trained_through():
    flat, model = torch.ones(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    with read_only_if_guarded(model[0], flat[:, 0]):
        model.float()(flat).sum().backward()
        torch.optim.Adam(model[1].parameters()).step()
        flat[:, 1:] += flat[:, :1]
        flat[torch.tensor([0]), torch.tensor([1])] = 0
    flat.zero_()


@noticed("changed-while-saved", latent=True)
def steps_while_safetensors_saves():
    weights = torch.zeros(1 << 24)
    with tempfile.TemporaryDirectory() as folder:
        saver = threading.Thread(target=safetensors.torch.save_file, args=({"w": weights}, os.path.join(folder, "w")))
        saver.start()
        while saver.is_alive():
            weights[:1].add_(1)
