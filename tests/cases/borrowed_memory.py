"""Memory that belongs to a buffer, an array or a file."""

import array
import io
import mmap
import os
import tempfile
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from tests.cases import BIG, SOME, all_ones, holds, lookalike, refused, repaired


def message():
    return bytearray(np.ones(SOME, "float32").tobytes())


def read_only_map():
    with tempfile.TemporaryDirectory() as folder:
        np.save(os.path.join(folder, "x.npy"), np.ones(SOME))
        return np.load(os.path.join(folder, "x.npy"), mmap_mode="r")


@repaired("borrowed-memory")
def buffer_assigned_to_data_is_cleared():
    weight, source = nn.Parameter(torch.zeros(SOME)), message()
    weight.data = torch.frombuffer(source, dtype=torch.float32)
    with suppress(BufferError):
        source.clear()
    all_ones(weight)


@repaired("borrowed-memory")
def array_assigned_to_data_is_resized():
    weight, source = nn.Parameter(torch.zeros(SOME)), np.ones(SOME + 1, "float32")
    weight.data = torch.from_numpy(source[1:]).view(-1)
    with suppress(ValueError):
        source.resize(4 * BIG, refcheck=False)
    all_ones(weight)


@refused("borrowed-memory")
def map_is_closed():
    with mmap.mmap(-1, SOME) as memory:
        t = torch.frombuffer(memory, dtype=torch.uint8).fill_(1)
    all_ones(t)


@refused("borrowed-memory")
def buffer_moves_as_it_grows():
    source = array.array("f", [1] * SOME)
    t = torch.asarray(source, dtype=torch.float32)
    source.frombytes(bytes(64 << 20))
    all_ones(t)


@repaired("borrowed-memory-pinned")
def array_is_resized_in_place():
    source = np.ones(SOME)
    t = torch.as_tensor(source)
    with suppress(ValueError):
        source.resize(4 * BIG, refcheck=False)
    all_ones(t)


@repaired("borrowed-memory-pinned")
def map_under_a_dlpack_import_is_closed():
    memory = mmap.mmap(-1, SOME)
    t = torch.from_dlpack(np.ndarray(SOME, "uint8", memory)).fill_(1)
    with suppress(BufferError):
        memory.close()
    all_ones(t)


@refused("read-only-mapping")
def map_is_normalised_in_place():
    t = torch.from_numpy(read_only_map())
    t /= 2


@refused("read-only-mapping")
def element_of_a_map_is_assigned():
    torch.as_tensor(read_only_map()[4:])[0] = 2


@refused("read-only-mapping")
def map_is_given_as_out():
    torch.zeros(8, out=torch.frombuffer(mmap.mmap(-1, 32, access=mmap.ACCESS_READ), dtype=torch.float32))


@refused("read-only-buffer")
def bytes_are_changed():
    constant = bytes([1] * 8)
    torch.frombuffer(constant, dtype=torch.uint8).zero_()
    assert sum(constant) == 8


@refused("negative-stride-import")
def reversed_array():
    torch.from_dlpack(np.arange(4.0)[::-1])


@refused("negative-stride-import")
def capsule_of_a_mirrored_image():
    torch.asarray(np.ones((3, 4))[:, ::-1].__dlpack__())


@lookalike("borrowed-memory", "borrowed-memory-pinned")
def memory_is_shared_both_ways():
    source = bytearray(8)
    t = torch.frombuffer(source, dtype=torch.uint8)
    torch.from_dlpack(torch.from_numpy(t.numpy())).add_(1)
    source[0] = 7
    assert t.tolist() == list(source) == [7] + [1] * 7


@lookalike("borrowed-memory", "borrowed-memory-pinned")
def source_is_closed_once_the_tensor_is_gone():
    weight = nn.Parameter(torch.zeros(4))
    with mmap.mmap(-1, 16) as memory:
        kept = torch.frombuffer(memory, dtype=torch.float32).clone()
    source = np.ones(4)
    copied = torch.as_tensor(source, dtype=torch.float32)
    source.resize(SOME, refcheck=False)
    weight.data = copied
    assert kept.sum() + weight.sum() == 4


@lookalike("borrowed-memory", strict_refuses=True)
def source_is_closed_while_an_unused_tensor_lingers():
    with mmap.mmap(-1, 16) as memory:
        raw = torch.frombuffer(memory, dtype=torch.uint8)
        kept = raw.clone()
    assert kept.sum() == 0 and raw.shape == (16,)


@lookalike("read-only-mapping", "read-only-buffer")
def read_only_memory_is_only_read():
    for t in (torch.frombuffer(bytes([1] * SOME), dtype=torch.uint8), torch.from_numpy(read_only_map())):
        assert t.float().div_(2).sum() == SOME / 2 and t.unsqueeze_(0).numpy().shape == (1, SOME)
        assert torch.zeros(SOME).add_(t[0]).copy_(t[0]).sum() == SOME
        torch.save(t, io.BytesIO())


@lookalike("negative-stride-import")
def negative_stride_on_an_axis_of_one():
    holds(torch.from_dlpack(np.arange(3.0)[None][::-1]), [[0, 1, 2]])
