"""NumPy or DLPack is at the host's end of a copy."""

import ctypes
from functools import partial

import torch

from tests import standin
from tests.simdev import cases
from tests.simdev.cases.ordering import EARLY, OVERWRITTEN, arrived, arriving, refilled
from tests.simdev.rigs import N, did_not_wait, numpy, on_device, pinned, resident, resizable, send, settle, stream
from tests.standin.runtime import making

EXPORTED = "exported-in-flight"
DEVICE_TO_HOST = 2
LARGE = 1 << 19  # elements: too many for a snapshot in the default tier

repaired, noticed, lookalike = (
    partial(kind, needs_numpy=True) for kind in (cases.repaired, cases.noticed, cases.lookalike)
)


@repaired(EARLY)
def download_read_through_numpy():
    arrived(arriving().numpy().copy())
    arrived(numpy().array(arriving()))


@repaired(EARLY)
def download_named_and_then_read():
    scores = arriving().numpy()
    arrived(scores[3:].tolist())
    torch.accelerator.synchronize()


@repaired(EARLY)
def download_read_through_dlpack():
    arrived(numpy().from_dlpack(arriving()).copy())


@repaired(EARLY)
def start_of_a_longer_buffer_read():
    buffer = pinned(4 * N).zero_()
    buffer[:N].copy_(on_device(), non_blocking=True)
    arrived(buffer.numpy()[:N].tolist())


@repaired(OVERWRITTEN)
def source_written_through_a_new_array():
    def assign(source):
        source.numpy()[:] = 0

    def name_and_assign(source):
        array = source.numpy()
        array[5] = 0

    for write in (assign, name_and_assign, lambda source: source.numpy().fill(0)):
        refilled(write)
    refilled(lambda source: numpy().copyto(source.numpy(), 0))


@repaired(OVERWRITTEN, is_silent=True)
def source_written_through_an_earlier_array():
    source = pinned()
    array, destinations = source.numpy(), [on_device(0.0), on_device(0.0)]
    sent = send(source)
    destinations[0].copy_(source, non_blocking=True)
    torch._foreach_copy_(destinations[1:], [source], non_blocking=True)
    array.fill(0)
    did_not_wait()
    stream().synchronize()
    settle(sent, *destinations)


@repaired(OVERWRITTEN, is_silent=True)
def staging_buffer_refilled_for_each_step():
    staging = pinned(2 * N)
    array, sent = staging.numpy(), []
    for step in range(3):
        array[:N] = step
        sent.append(send(staging[:N]))
    for step, tensor in enumerate(sent):
        settle(tensor, value=step)


@repaired(OVERWRITTEN, on="sim cuda", is_silent=True)
def registered_buffer_refilled():
    source = resizable()
    array = source.numpy()
    sent = send(source)
    array.fill(0)
    stream().synchronize()
    settle(sent)


@repaired(OVERWRITTEN, on="sim mps", is_silent=True)
def borrowed_source_refilled():
    array = numpy().full(N, 7, "float32")
    on_device()
    sent = send(torch.from_numpy(array))
    array.fill(0)
    stream().synchronize()
    settle(sent)


def large_buffer_refilled():
    source = pinned(LARGE)
    array = source.numpy()
    sent = send(source)
    array.fill(0)
    stream().synchronize()
    settle(sent)


@noticed(OVERWRITTEN)
def large_buffer_refilled_by_default():
    large_buffer_refilled()


@repaired(EXPORTED, is_silent=True, is_only_prevented=True)
def large_buffer_refilled_in_the_strict_tier():
    large_buffer_refilled()


@repaired(EXPORTED)
def source_handed_to_a_function_that_writes():
    refilled(lambda source: numpy().put(source.numpy(), 5, 0))


@repaired(EXPORTED, is_silent=True)
def download_read_through_an_older_array():
    result = pinned().zero_()
    array = result.numpy()
    result.copy_(on_device(), non_blocking=True)
    arrived(array.copy())


@lookalike(EARLY, EXPORTED, strict_waits=True)
def array_taken_before_the_synchronise():
    array = arriving().numpy()
    did_not_wait()
    torch.accelerator.synchronize()
    arrived(array)


@lookalike(EARLY, EXPORTED, strict_waits=True)
def other_half_of_a_destination_read_through_numpy():
    halves = pinned(2, N)
    halves[1].copy_(on_device(), non_blocking=True)
    arrived([halves[0].numpy().copy(), halves.numpy()[0].copy(), halves.numpy()[:1].copy()])
    did_not_wait()


@lookalike(OVERWRITTEN, EXPORTED, strict_waits=True)
def source_read_through_numpy_in_flight():
    labels = pinned()
    sent = send(labels)
    assert labels.numpy().sum() == 7 * N
    did_not_wait()
    settle(sent)


@lookalike(OVERWRITTEN, EXPORTED, strict_waits=True)
def buffer_with_an_array_relays_device_data():
    buffer = pinned().zero_()
    array = buffer.numpy()
    returned = send(buffer.copy_(on_device(), non_blocking=True))
    did_not_wait()
    settle(returned)
    arrived(array)


@lookalike(OVERWRITTEN, EXPORTED, on="cuda")
def buffer_filled_through_its_pointer_is_sent_on():
    buffer, source, runtime = pinned().zero_(), resident(), ctypes.CDLL(None if standin.IS_LOADED else cuda_runtime())
    buffer.numpy()
    pointers = ctypes.c_void_p(buffer.data_ptr()), ctypes.c_void_p(source.data_ptr())
    runtime.cudaMemcpyAsync(*pointers, ctypes.c_size_t(buffer.nbytes), DEVICE_TO_HOST, None)
    settle(send(buffer))


def cuda_runtime():
    return f"libcudart.so.{torch.version.cuda.partition('.')[0]}"


@lookalike(OVERWRITTEN, EXPORTED)
def array_of_each_result_taken_after_its_wait():
    buffer, source = pinned(), on_device()
    with making(host_waits=3):
        for _ in range(3):
            buffer.copy_(source, non_blocking=True)
            stream().synchronize()
            arrived(buffer.numpy().copy())


@lookalike(OVERWRITTEN, EXPORTED, on="sim cuda xpu")
def double_buffering_through_arrays_keeps_its_overlap():
    for length in (N, LARGE):
        buffers, sent = [(pinned(length), torch.Event(stream().device)) for _ in range(2)], []
        arrays = [buffer.numpy() for buffer, _ in buffers]
        with making(host_waits=4, kernels=0):
            for step in range(6):
                buffer, left = buffers[step % 2]
                if step >= 2:
                    left.synchronize()
                arrays[step % 2][:] = step
                sent.append(send(buffer))
                left.record()
        for step, tensor in enumerate(sent):
            settle(tensor, value=step)
