"""Every state of memory, crossed with every way to reach it; and no way is missing from the table."""

import copy
import io
import mmap
import os
import pickle
import tempfile
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import safetensorops
from safetensorops._hooks.handlers import find_target
from safetensorops._memory.access import TOUCH, Kind
from safetensorops._memory.entry_points import TABLE
from safetensorops._runtime import engine  # noqa: F401  # which loads the routes
from tests import natives
from tests.core.support import needs_native
from tests.isolation import isolated
from tests.ranks import on_two_ranks
from tests.release import IS_THE_TESTED_RELEASE

pytestmark = [needs_native, pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases have other callables")]

READ, WRITE, MOVE, EXPORT, POINTER = Kind.READ, Kind.WRITE, Kind.MOVE, Kind.EXPORT, Kind.POINTER
SIZE = 8192
C10D = torch._C._distributed_c10d


def test_every_native_callable_has_a_schema_or_an_entry_or_is_harmless():
    lines = Path(__file__).with_name("harmless_natives.txt").read_text(encoding="utf-8").splitlines()
    harmless = {word for line in lines if not line.startswith("#") for word in line.split()}
    families = [pattern for pattern in harmless if pattern.endswith(".*")]
    entered = {id(target.native) for target in filter(None, map(find_target, TABLE))}
    unlisted = {path for path, native in natives.without_a_schema().items() if id(native) not in entered}
    unlisted = {path for path in unlisted if not any(fnmatchcase(path, family) for family in families)}
    assert sorted(unlisted - harmless) == []
    assert len(unlisted) > 400


class Way(NamedTuple):
    kinds: Kind
    call: object
    takes_tensor: bool = True
    is_runnable: bool = True
    """False if the call cannot be made here, so that it is tried only where the guards must stop it."""


def on_storage(kinds, call, **options):
    return Way(kinds, lambda x: call(x.untyped_storage()), takes_tensor=False, **options)


def spare():
    return torch.ones(SIZE // 4)


def into_a_file(storage):
    with tempfile.TemporaryFile() as file:
        storage._write_file(file, True, True, 1)


def from_a_file(storage):
    with tempfile.TemporaryFile(buffering=0) as file:
        spare().untyped_storage()._write_file(file, True, True, 1)
        file.seek(0)
        storage._set_from_file(file, 0, True, 1)


def only_refused(kinds, call):
    return Way(kinds, call, is_runnable=False)


STORAGE, BASE, RPC = "torch.UntypedStorage.", "torch._C.StorageBase.", "torch._C._distributed_rpc."
WAYS = {
    "an operator that reads": Way(READ, lambda x: x + 1),
    "an operator that writes": Way(WRITE, lambda x: x.fill_(1)),
    "an operator's out=": Way(WRITE, lambda x: torch.neg(spare(), out=x)),
    "torch.ops": Way(READ | WRITE, lambda x: torch.ops.aten.mul_.Scalar(x, 2)),
    "a list": Way(READ | WRITE, lambda x: torch._foreach_neg_([spare(), x])),
    "an assignment": Way(WRITE, lambda x: x.__setitem__(-1, 1)),
    "a view": Way(POINTER, lambda x: x.detach()),
    "torch.Tensor.numpy": Way(EXPORT, lambda x: x.numpy()),
    "torch._C._to_dlpack": Way(EXPORT, torch.to_dlpack),
    "torch._C._to_dlpack_versioned": Way(EXPORT, lambda x: x.__dlpack__(max_version=(1, 0))),
    "torch.Tensor.__deepcopy__": Way(READ, copy.deepcopy),
    "torch.Tensor._reduce_ex_internal": Way(READ, pickle.dumps),
    "torch.Tensor.data_ptr": Way(POINTER, lambda x: x.data_ptr()),
    "torch.Tensor.const_data_ptr": Way(POINTER, lambda x: x.const_data_ptr()),
    "torch.Tensor.new": Way(POINTER, lambda x: spare().new(x)),
    "torch.Generator.set_state": only_refused(READ, lambda x: torch.Generator().set_state(x)),
    "torch.Generator.__setstate__": only_refused(READ, lambda x: torch.Generator().__setstate__((1, None, x))),
    "torch._C._nested.nested_tensor": Way(READ, lambda x: torch.nested.nested_tensor([x])),
    "torch._C._functorch.dump_tensor": only_refused(READ, lambda x: torch._C._functorch.dump_tensor(x)),
    RPC + "_invoke_rpc_python_udf": only_refused(
        READ, lambda x: torch._C._distributed_rpc._invoke_rpc_python_udf(0, 0, [x])
    ),
    RPC + "_invoke_remote_python_udf": only_refused(
        READ, lambda x: torch._C._distributed_rpc._invoke_remote_python_udf(0, 0, [x])
    ),
    f"{C10D.__name__}.GradBucket.set_buffer": only_refused(READ, lambda x: C10D.GradBucket.set_buffer(None, x)),
    f"{C10D.__name__}._broadcast_coalesced": only_refused(READ, lambda x: C10D._broadcast_coalesced(None, [x], 1)),
    f"{C10D.__name__}._SymmetricMemory.memset32": only_refused(
        WRITE, lambda x: C10D._SymmetricMemory.memset32(x, 0, 0)
    ),
    f"{C10D.__name__}._SymmetricMemory.stream_write_value32": only_refused(
        WRITE, lambda x: C10D._SymmetricMemory.stream_write_value32(x, 0, 0)
    ),
    "safetensors.torch:_to_ndarray": Way(READ, lambda x: safetensors.torch.save({"x": x})),
    "safetensors.torch:_tobytes": Way(READ, lambda x: safetensors.torch.save({"x": x})),
    "torch._C.PyTorchFileWriter.write_record": on_storage(READ, lambda s: torch.save(s, io.BytesIO())),
    STORAGE + "data_ptr": on_storage(POINTER, lambda s: s.data_ptr()),
    STORAGE + "is_shared": on_storage(POINTER, lambda s: s.is_shared()),
    STORAGE + "_get_filename": on_storage(POINTER, lambda s: s.filename),
    STORAGE + "copy_": on_storage(WRITE, lambda s: s.copy_(spare().untyped_storage())),
    "a storage's clone": on_storage(READ, lambda s: s.clone()),
    STORAGE + "fill_": on_storage(WRITE, lambda s: s.fill_(0)),
    STORAGE + "_set_from_file": on_storage(WRITE, from_a_file),
    STORAGE + "_write_file": on_storage(READ, into_a_file),
    STORAGE + "_share_cuda_": on_storage(EXPORT, lambda s: s._share_cuda_(), is_runnable=False),
    STORAGE + "_swap_data_ptr_": on_storage(
        MOVE, lambda s: s._swap_data_ptr_(spare().untyped_storage()), is_runnable=False
    ),
    STORAGE + "_resize_with_addr_": on_storage(MOVE, lambda s: s._resize_with_addr_(1, 1), is_runnable=False),
    STORAGE + "resize_": on_storage(MOVE, lambda s: s.resize_(2 * SIZE)),
    "a tensor's resize_": Way(MOVE, lambda x: x.resize_(SIZE)),
    BASE + "__getitem__": on_storage(READ, lambda s: s[5]),
    BASE + "__setitem__": on_storage(WRITE, lambda s: s.__setitem__(5, 1)),
    BASE + "_byteswap": on_storage(READ | WRITE, lambda s: s.byteswap(torch.float32)),
    BASE + "_share_fd_cpu_": on_storage(READ | MOVE, lambda s: s.share_memory_()),
    BASE + "_share_filename_cpu_": on_storage(READ | MOVE, lambda s: s._share_filename_cpu_(), is_runnable=False),
}


def test_every_entry_has_an_example():
    assert sorted(TABLE.keys() - WAYS.keys()) == []


def new_file(stack):
    path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "data")
    spare().numpy().tofile(path)
    return path


def freed(stack):
    (x := spare()).untyped_storage().resize_(0)
    return x


def closed(stack):
    with mmap.mmap(-1, SIZE) as memory:
        return torch.frombuffer(memory, dtype=torch.float32)


def protected(stack):
    """Its array reaches the map through an object that is no array."""
    array = np.memmap(new_file(stack), "float32", "r")
    return torch.from_numpy(np.lib.stride_tricks.as_strided(array, array.shape, array.strides))


def mapped_from_a_truncated_file(stack):
    x = torch.from_numpy(np.memmap(path := new_file(stack), "float32", "r+"))
    os.truncate(path, 0)
    return x


def in_flight(stack):
    """The peer's message comes when this rank asks for it."""
    work = dist.irecv(x := spare(), 0)
    stack.callback(lambda: (dist.send(torch.ones(1), 0), work.wait()))
    return x


def lent(stack):
    stack.enter_context(safetensorops.read_only(x := spare()))
    return x


def unwritten(stack):
    return nn.Linear(1, SIZE // 4, device="meta").to_empty(device="cpu").bias.detach()


class State(NamedTuple):
    make: object
    rule: str
    forbids: Kind
    only_tensors: bool = False
    """The storage by itself is sound."""


STATES = [
    State(freed, "freed-storage", TOUCH, only_tensors=True),
    State(closed, "borrowed-memory", TOUCH),
    State(protected, "read-only-mapping", WRITE),
    State(mapped_from_a_truncated_file, "mapped-checkpoint", TOUCH),
    State(in_flight, "collective-in-flight", READ | WRITE | MOVE),
    State(lent, "read-only", WRITE | MOVE),
]


def refusal_of(make, way):
    with ExitStack() as stack:
        x = make(stack)
        try:
            way.call(x)
        except safetensorops.UnsafeOperationError as error:
            return error.finding.rule
        except (RuntimeError, IndexError, ValueError):  # as when borrowed memory is resized
            pass
    return None


def cross(state):
    safetensorops.install(strict=state.make is in_flight)  # where it raises, and so stops the race
    wrong = {}
    for name, way in WAYS.items():
        is_forbidden = bool(way.kinds & state.forbids) and (way.takes_tensor or not state.only_tensors)
        rule = refusal_of(state.make, way) if is_forbidden or way.is_runnable else None
        if rule != (state.rule if is_forbidden else None):
            wrong[name] = rule
    assert wrong == {}, wrong


def cross_beside_a_peer(state):
    def program(rank):
        if rank == 1:
            cross(state)
            return dist.send(torch.zeros(1), 0)
        while dist.recv(more := torch.zeros(1), 1) and more:
            dist.send(spare(), 1)
        return None

    on_two_ranks(program)


@pytest.mark.parametrize("state", STATES, ids=lambda state: state.make.__name__)
def test_state_is_guarded_at_exactly_the_entry_points_that_it_forbids(state):
    ending = isolated(partial(cross_beside_a_peer if state.make is in_flight else cross, state))
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


def cross_unwritten():
    """Copying and exporting garbage are allowed. A write ends the suspicion, as does a pointer that may lead to one."""
    wrong = []
    for name, way in WAYS.items():
        if way.is_runnable and (way.kinds is WRITE or way.kinds is POINTER) and name != "an assignment":
            with safetensorops.guard() as findings, suppress(RuntimeError):
                way.call(x := unwritten(None))
                x.sum()
            wrong += [name] * (bool(findings) != (name == "a view"))
    assert wrong == [], wrong


def test_unwritten_memory_is_written_through_every_entry_point_that_writes():
    ending = isolated(cross_unwritten)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
