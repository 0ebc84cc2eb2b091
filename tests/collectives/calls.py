"""Every spelling of every collective, for two ranks.

Each is a function of an `Operands`, from which it takes its tensors. What it returns is compared too. The root is
rank 0.
"""

from functools import cache

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.utils._python_dispatch import TorchDispatchMode

CALLS = {}
c10d, in_graphs = torch.ops.c10d, torch.ops._c10d_functional
SUM = dist.ReduceOp.SUM


def collective_of(name):
    """A call's name is spelling.collective, or spelling.collective:variant."""
    return name.partition(".")[2].partition(":")[0]


def group():
    return dist.group.WORLD


def backend():
    return group()._get_backend(torch.device("cpu"))


def rooted(x, tensors):
    return tensors() if x.rank == 0 else None


def nested_at_root(x, tensors):
    return [tensors()] if x.rank == 0 else []


def both_ways(x, send, receive):
    """Both ranks start with the same, so that where one raises the other does not wait."""
    steps = [(send, x.input()), (receive, x.output())]
    return steps[::-1] if x.receives_first else steps


def exchange(x, send, receive):
    return [start(tensor, 1 - x.rank) for start, tensor in both_ways(x, send, receive)]


def batched(x):
    steps = both_ways(x, dist.isend, dist.irecv)
    return dist.batch_isend_irecv([dist.P2POp(start, tensor, 1 - x.rank) for start, tensor in steps])


def coalescing(*calls):
    try:
        with dist.distributed_c10d._coalescing_manager():
            for call in calls:
                call()
    finally:
        dist.distributed_c10d._world.pg_coalesce_state.clear()  # after an error, torch would go on coalescing


def declare(spelling, finish, **calls):
    for name, call in calls.items():
        CALLS[f"{spelling}.{name}"] = lambda x, call=call: finish(call(x))


def wait(result):
    for each in result if isinstance(result, list) else [result]:
        if each is not None:
            (each[-1] if isinstance(each, tuple) else each).wait()


def functions(**how):
    return {
        "broadcast": lambda x: dist.broadcast(x.broadcast(), 0, **how),
        "all_reduce": lambda x: dist.all_reduce(x.updated(), **how),
        "all_reduce_coalesced": lambda x: dist.all_reduce_coalesced([x.updated(), x.updated()], **how),
        "reduce": lambda x: dist.reduce(x.reduced(), 0, **how),
        "all_gather": lambda x: dist.all_gather(x.outputs(), x.input(), **how),
        "all_gather_into_tensor": lambda x: dist.all_gather_into_tensor(x.output(2), x.input(), **how),
        "all_gather_coalesced": lambda x: dist.all_gather_coalesced(
            [[each] for each in x.outputs()], [x.input()], **how
        ),
        "gather": lambda x: dist.gather(x.input(), rooted(x, x.outputs), 0, **how),
        "scatter": lambda x: dist.scatter(x.output(), rooted(x, x.inputs), 0, **how),
        "reduce_scatter": lambda x: dist.reduce_scatter(x.output(), x.inputs(), **how),
        "reduce_scatter_tensor": lambda x: dist.reduce_scatter_tensor(x.output(), x.input(2), **how),
        "all_to_all": lambda x: dist.all_to_all(x.outputs(), x.inputs(), **how),
        "all_to_all_single": lambda x: dist.all_to_all_single(x.output(), x.input(), **how),
        "all_to_all_single:uneven": lambda x: dist.all_to_all_single(
            x.output(), x.input(), *[[[1, 3], [3, 1]][x.rank]] * 2, **how
        ),
    }


declare("dist", wait, **functions())
declare("async", wait, **functions(async_op=True))
declare("dist", wait, isend_irecv=lambda x: exchange(x, dist.isend, dist.irecv), batch_isend_irecv=batched)
declare(
    "coalescing",
    wait,
    all_reduce=lambda x: coalescing(*[lambda: dist.all_reduce(x.updated())] * 2),
    all_gather_into_tensor=lambda x: coalescing(*[lambda: dist.all_gather_into_tensor(x.output(2), x.input())] * 2),
    reduce_scatter_tensor=lambda x: coalescing(*[lambda: dist.reduce_scatter_tensor(x.output(), x.input(2))] * 2),
    broadcast=lambda x: coalescing(lambda: dist.broadcast(x.broadcast(), 0)),
)


def methods(of):
    return {
        "broadcast": lambda x: of().broadcast([x.broadcast()]),
        "broadcast:bare": lambda x: of().broadcast(root=0, tensor=x.broadcast()),
        "broadcast:opts": lambda x: of().broadcast(opts=dist.BroadcastOptions(), tensors=(x.broadcast(),)),
        "all_reduce": lambda x: of().allreduce([x.updated()], SUM),
        "all_reduce:bare": lambda x: of().allreduce(tensor=x.updated(), op=SUM),
        "all_reduce:several": lambda x: of().allreduce([x.updated(), x.updated()]),
        "all_reduce_coalesced": lambda x: of().allreduce_coalesced([x.updated(), x.updated()]),
        "reduce": lambda x: of().reduce([x.reduced()]),
        "reduce:bare": lambda x: of().reduce(x.reduced(), op=SUM, root=0),
        "all_gather": lambda x: of().allgather([x.outputs()], [x.input()]),
        "all_gather:bare": lambda x: of().allgather(output_tensors=x.outputs(), input_tensor=x.input()),
        "all_gather_into_tensor": lambda x: of()._allgather_base(input=x.input(), output=x.output(2)),
        "all_gather_coalesced": lambda x: of().allgather_coalesced([[each] for each in x.outputs()], [x.input()]),
        "gather": lambda x: of().gather(nested_at_root(x, x.outputs), [x.input()]),
        "scatter": lambda x: of().scatter([x.output()], nested_at_root(x, x.inputs)),
        "scatter:bare": lambda x: of().scatter(x.output(), rooted(x, x.inputs) or [], 0),
        "reduce_scatter": lambda x: of().reduce_scatter([x.output()], [x.inputs()]),
        "reduce_scatter:bare": lambda x: of().reduce_scatter(x.output(), x.inputs(), op=SUM),
        "reduce_scatter_tensor": lambda x: of()._reduce_scatter_base(outputTensor=x.output(), inputTensor=x.input(2)),
        "all_to_all": lambda x: of().alltoall(x.outputs(), x.inputs()),
        "all_to_all_single": lambda x: of().alltoall_base(x.output(), x.input(), [], []),
        "isend_irecv": lambda x: exchange(
            x, lambda tensor, peer: of().send([tensor], peer, 0), lambda tensor, peer: of().recv([tensor], peer, 0)
        ),
        "isend_irecv:any": lambda x: exchange(
            x, lambda tensor, peer: of().send([tensor], peer, 0), lambda tensor, _: of().recv_anysource([tensor], 0)
        ),
    }


declare("group", wait, **methods(group))
declare("backend", wait, **methods(backend))
declare(
    "backend",
    wait,
    **{
        "all_to_all_single:keywords": lambda x: backend().alltoall_base(
            output_tensor=x.output(), input_tensor=x.input(), output_split_sizes=[], input_split_sizes=[]
        )
    },
)


def boxed():
    return group().boxed()


class Listening(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which spares its import

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((str(operator), args))
        return operator(*args, **kwargs or {})


@cache
def boxed_sum():
    """Python cannot make one, but a mode is handed one."""
    tensor = torch.zeros(1)
    with Listening() as mode:
        dist.all_reduce(tensor)
    return mode.calls[0][1][2]


declare(
    "ops",
    wait,
    broadcast=lambda x: c10d.broadcast_([x.broadcast()], boxed(), 0, 0),
    all_reduce=lambda x: c10d.allreduce_.default([x.updated()], boxed(), boxed_sum(), None),
    all_reduce_coalesced=lambda x: c10d.allreduce_coalesced_([x.updated(), x.updated()], boxed(), boxed_sum()),
    reduce=lambda x: c10d.reduce_([x.reduced()], boxed(), boxed_sum(), root_rank=0, root_tensor=0),
    all_gather=lambda x: c10d.allgather_([x.outputs()], [x.input()], boxed()),
    all_gather_into_tensor=lambda x: c10d._allgather_base_(x.output(2), x.input(), boxed()),
    all_gather_coalesced=lambda x: c10d.allgather_coalesced_([[each] for each in x.outputs()], [x.input()], boxed()),
    gather=lambda x: c10d.gather_(nested_at_root(x, x.outputs), [x.input()], boxed(), 0),
    scatter=lambda x: c10d.scatter_([x.output()], nested_at_root(x, x.inputs), boxed(), 0),
    reduce_scatter=lambda x: c10d.reduce_scatter_([x.output()], [x.inputs()], boxed(), boxed_sum()),
    reduce_scatter_tensor=lambda x: c10d._reduce_scatter_base_(x.output(), x.input(2), boxed(), boxed_sum()),
    all_to_all=lambda x: c10d.alltoall_(x.outputs(), x.inputs(), boxed()),
    all_to_all_single=lambda x: c10d.alltoall_base_(x.output(), x.input(), boxed(), [], []),
    isend_irecv=lambda x: exchange(
        x,
        lambda tensor, peer: c10d.send([tensor], boxed(), peer, 0),
        lambda tensor, peer: c10d.recv_([tensor], boxed(), peer, 0),
    ),
)


def name():
    return group().group_name


def wait_for_tensors(result):
    return [in_graphs.wait_tensor(each).tolist() for each in (result if isinstance(result, list) else [result])]


declare(
    "in_graphs",
    wait_for_tensors,
    broadcast=lambda x: in_graphs.broadcast_(x.broadcast(), 0, name()),
    all_reduce=lambda x: in_graphs.all_reduce_(x.updated(), "sum", name()),
    all_reduce_coalesced=lambda x: in_graphs.all_reduce_coalesced_([x.updated(), x.updated()], "sum", name()),
    all_gather_into_tensor=lambda x: in_graphs.all_gather_into_tensor_out(x.input(), 2, name(), out=x.output(2)),
    reduce_scatter_tensor=lambda x: in_graphs.reduce_scatter_tensor_out(x.input(2), "sum", 2, name(), out=x.output()),
    isend_irecv=lambda x: exchange(
        x,
        lambda tensor, peer: in_graphs.isend(tensor, peer, 0, name()),
        lambda tensor, peer: in_graphs.irecv(tensor, peer, 0, name()),
    ),
    batch_isend_irecv=lambda x: in_graphs.batch_p2p_ops(
        ["isend", "irecv"], [1 - x.rank] * 2, [0, 0], [x.input(), x.output()], name()
    ),
)
declare(
    "functional",
    lambda result: [each.tolist() for each in (result if isinstance(result, list) else [result])],
    broadcast=lambda x: functional.broadcast(x.input(), 0, group()),
    all_reduce=lambda x: functional.all_reduce(x.input(), "sum", group()),
    all_reduce_coalesced=lambda x: functional.all_reduce_coalesced(x.inputs(), "sum", group()),
    all_gather_into_tensor=lambda x: functional.all_gather_tensor(x.input(), 0, group()),
    reduce_scatter_tensor=lambda x: functional.reduce_scatter_tensor(x.input(2), "sum", 0, group()),
    all_to_all_single=lambda x: functional.all_to_all_single(x.input(), None, None, group()),
)


class Operands:
    """Makes one rank's tensors for one call. Subclasses say how."""

    receives_first = False

    def __init__(self, rank):
        self.rank = rank

    def make(self, times, *, is_input, is_written, is_defined=True):
        raise NotImplementedError

    def input(self, times=1):
        return self.make(times, is_input=True, is_written=False)

    def output(self, times=1):
        return self.make(times, is_input=False, is_written=True)

    def inputs(self):
        return [self.input(), self.input()]

    def outputs(self):
        return [self.output(), self.output()]

    def updated(self):
        return self.output()

    def broadcast(self):
        return self.make(1, is_input=False, is_written=self.rank != 0)

    def reduced(self):
        """Away from the root it is left with partial sums."""
        return self.make(1, is_input=False, is_written=True, is_defined=self.rank == 0)
