"""Programs for both ranks of a guarded pair. Each asserts what it needs, and says how many repairs it takes."""

import gc
import sys
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import safetensorops
from tests.cases import holds
from tests.collectives import memory
from tests.collectives.calls import Listening, backend, boxed, boxed_sum, c10d, group, in_graphs, name

PROGRAMS = {}


def repairs(count):
    def register(program):
        PROGRAMS[program.__name__] = program, count
        return program

    return register


def ones():
    return torch.ones(3, 2)


def has_first_column_summed(table):
    holds(table, [[2.0, 1.0]] * 3)


def start_late(rank, start):
    """Rank 0 is sure to return from `start` before the collective can end."""
    signal = torch.zeros(1)
    if rank == 1:
        dist.recv(signal, 0)
    work = start()
    if rank == 0:
        dist.send(signal, 1)
    return work


def reducing(rank, table):
    return start_late(rank, lambda: dist.all_reduce(table[:, 0], async_op=True))


def scattering(rank, table):
    return start_late(rank, lambda: dist.reduce_scatter(table[:, 0], [torch.ones(3)] * 2, async_op=True))


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@repairs(1)
def work_is_waited_for_twice(rank):
    work = reducing(rank, table := ones())
    assert isinstance(work, dist.Work) and work.wait(timeout=timedelta(seconds=20)) is True
    has_first_column_summed(table)
    table.zero_()
    work.wait()
    assert not table.any() and work.is_completed()


@repairs(1)
def work_is_polled(rank):
    until(reducing(rank, table := ones()).is_completed)
    has_first_column_summed(table)


@repairs(1)
def future_and_result_hold_the_callers_tensor(rank):
    column = (table := ones())[:, 0]
    work = start_late(rank, lambda: dist.all_reduce(column, async_op=True))
    assert work.get_future().then(lambda done: done.value()[0].tolist()).wait() == [2.0] * 3
    has_first_column_summed(table)
    work.wait()
    assert work.get_future().value()[0] is column and work.result()[0] is column


@repairs(1)
def work_is_dropped_before_a_barrier(rank):
    reducing(rank, table := ones())
    dist.barrier()
    has_first_column_summed(table)


@repairs(1)
def work_without_a_future_is_dropped(rank):
    scattering(rank, table := ones())
    until(lambda: table[:, 0].eq(2).all())
    has_first_column_summed(table)


@repairs(2)
def work_is_boxed(rank):
    for start in (reducing, scattering):
        box = start(rank, table := ones()).boxed()
        gc.collect(0)
        box.wait()
        has_first_column_summed(table)


@repairs(2)
def work_is_registered_for_wait_tensor(rank):
    for start in (reducing, scattering):
        table = ones()
        torch._C._distributed_c10d._register_work(table, start(rank, table))
        has_first_column_summed(in_graphs.wait_tensor(table))


@repairs(2)
def work_is_awaited_by_a_graph(rank):
    from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx

    before = torch._C._distributed_c10d._get_work_registry_size()
    with allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce((table := ones())[:, 0], async_op=True)
        has_first_column_summed(in_graphs.wait_tensor(table))
        dist.all_reduce(table[:, 1])
    assert torch._C._distributed_c10d._get_work_registry_size() == before


@repairs(1)
def work_outlives_the_guards(rank):
    work = reducing(rank, table := ones())
    with safetensorops.guard("off"):
        work.wait()
    has_first_column_summed(table)


@repairs(2)
def operators_return_the_callers_tensor(rank):
    first, second = ones().T
    (returned,), work = c10d.allreduce_([first], boxed(), boxed_sum(), None)
    work.wait()
    assert returned is first and in_graphs.wait_tensor(in_graphs.all_reduce_(second, "sum", name())) is second


@repairs(2)
def columns_travel_at_once(rank):
    table = ones()
    for work in [dist.all_reduce(column, async_op=True) for column in table.T]:
        work.wait()
    holds(table, [[2.0, 2.0]] * 3)


@repairs(1)
def memory_is_released_without_the_collector(rank):
    gc.disable()
    try:
        column = ones()[:, 0]
        dist.all_reduce(column)
        column = weakref.ref(column)
        until(lambda: column() is None)
    finally:
        gc.enable()


@repairs(1)
def parameter_keeps_its_version(rank):
    weight = torch.nn.Parameter(ones())
    loss = weight.square().sum()
    dist.all_reduce(weight[:, 0])
    loss.backward()
    has_first_column_summed(weight)


@repairs(2)
def inference_tensor_inside_and_outside_its_mode(rank):
    with torch.inference_mode():
        dist.all_reduce((table := ones())[:, 0])
    dist.all_reduce(table[:, 1])
    holds(table, [[2.0, 2.0]] * 3)


@repairs(4)
def other_dtypes(rank):
    for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.complex64):
        table = torch.full((3, 2), 1 - rank, dtype=dtype)
        dist.broadcast(table[:, 0], 0)
        holds(table, [[1, 1 - rank]] * 3)


@repairs(1)
def mean_with_a_nan(rank):
    table = torch.tensor([[rank, 7], [torch.nan, 7]])
    dist.all_reduce(table[:, 0], dist.ReduceOp.AVG)
    holds(table.nan_to_num(9), [[0.5, 7], [9, 7]])


@repairs(1)
def under_a_dispatch_mode(rank):
    column = (table := ones())[:, 0]
    with Listening() as mode:
        dist.all_reduce(column)
    has_first_column_summed(table)
    assert [operator for operator, _ in mode.calls] == ["c10d.allreduce_.default"]


@repairs(1)
def in_a_subgroup_whose_ranks_are_reversed(rank):
    reversed_group = dist.new_group([1, 0], sort_ranks=False)
    table = memory.read_only(lambda flat: flat[:6].view(3, 2)) if rank == 1 else ones()
    dist.broadcast(table[:, 0], src=1, group=reversed_group)
    holds(table, [[0, 1 - rank]] * 3)


@repairs(1)
def tensors_of_one_reduction_differ_in_layout(rank):
    values = torch.arange(6.0).view(2, 3)
    tensors = [values.clone(), values.T.contiguous().T]
    backend().allreduce(tensors).wait()
    holds(torch.stack(tensors), [(4 * values).tolist()] * 2)


@repairs(0)
def scatter_gives_each_rank_its_own_layout(rank):
    values = torch.arange(6.0).view(2, 3)
    parts = [values, values.T.contiguous().T]
    output = torch.empty_like(parts[rank])
    dist.scatter(output, parts if rank == 0 else None)
    holds(output, values)
    dist.reduce_scatter(output, parts)
    holds(output, 2 * values)


@repairs(0)
def gathers_and_scatters_in_place(rank):
    whole = torch.full((4,), float(rank))
    dist.all_gather_into_tensor(whole, whole.chunk(2)[rank])
    dist.reduce_scatter_tensor(whole.chunk(2)[rank], whole)
    holds(whole.chunk(2)[rank], [2 * rank] * 2)


@repairs(0)
def synchronous_flat_collectives_run_no_python_of_ours(rank):
    def step():
        dist.all_reduce(flat)
        dist.broadcast(flat, 0)
        dist.all_gather_into_tensor(flat, shard)
        dist.reduce_scatter_tensor(shard, flat)

    flat, shard, files = torch.ones(4), torch.ones(2), set()
    step()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    step()
    sys.setprofile(None)
    assert any(file.name == "distributed_c10d.py" for file in files)
    assert [file for file in files if Path(safetensorops.__file__).parent in file.parents] == []


@repairs(0)
def lone_rank_touches_nothing(rank):
    alone = [dist.new_group([each]) for each in range(2)][rank]
    column = memory.read_only(lambda flat: flat[::2])
    dist.all_reduce(column, group=alone)
    dist.broadcast(column, rank, group=alone)
    dist.reduce(column, rank, group=alone)
    with pytest.raises(safetensorops.UnsafeOperationError, match="read-only-mapping"):
        dist.all_reduce(column, dist.ReduceOp.AVG, group=alone)


@repairs(0)
def outsider_of_a_group_does_nothing(rank):
    of_the_other = [dist.new_group([each]) for each in range(2)][1 - rank]
    dist.all_reduce(memory.freed(lambda flat: flat[::2]), group=of_the_other)


@repairs(1)
def expanded_tensor_cannot_hold_what_arrives(rank):
    backing = torch.zeros(3)
    if rank == 0:
        dist.broadcast(torch.arange(6.0)[::2], 0)
        return
    with pytest.raises(safetensorops.UnsafeOperationError, match="differing values"):
        dist.broadcast(backing[:1].expand(3), 0)
    assert not backing.any()


@repairs(1)
def failure_is_torchs_own(rank):
    table = ones()
    with pytest.raises(RuntimeError, match=r"Cannot use ReduceOp\.BAND"):
        dist.all_reduce(table[:, 0], dist.ReduceOp.BAND)
    holds(table, ones())


@repairs(0)
def precondition_sees_one_form_on_every_route(rank):
    seen = []

    @safetensorops.precondition("c10d::allreduce_", rule="team/no-halves", remedy="reduce in float32")
    def no_halves(tensors, process_group, reduce_op):
        seen.append((type(tensors), process_group.size(), type(reduce_op), reduce_op == dist.ReduceOp.MAX))
        return "a sum in float16" if tensors[0].dtype is torch.float16 else None

    most = dist.ReduceOp.MAX
    for call, is_max in [
        (lambda tensor: dist.all_reduce(tensor, most, async_op=True), True),
        (lambda tensor: group().allreduce(tensor, op=most), True),
        (lambda tensor: group().allreduce([tensor]), False),
        (lambda tensor: backend().allreduce([tensor], most), True),
        (lambda tensor: c10d.allreduce_([tensor], boxed(), boxed_sum(), None)[1], False),
    ]:
        for strict in (False, True):
            with safetensorops.guard(strict=strict):
                seen.clear()
                call(torch.ones(2)).wait()
                assert set(seen) == {(list, 2, dist.ReduceOp, is_max)}
                with pytest.raises(safetensorops.UnsafeOperationError, match="team/no-halves"):
                    call(torch.ones(2).half())
        with safetensorops.guard("log", strict=True) as findings:
            call(torch.ones(2).half()).wait()
        assert [each.count for each in findings] == [1]
