"""What leases cost: calls beside lent memory, and training on two gloo ranks. `python -m benchmarks.lent`."""

import statistics
import timeit
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import safetensorops
from benchmarks import steps
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import DEFAULT, PLAIN, installed
from benchmarks.timing import fastest_call, median_ratio, median_time, sample_times
from tests.ranks import on_two_ranks

ROUNDS = 60


def calls_beside_a_lease():
    lent, rest = torch.ones(32).chunk(2)

    @contextmanager
    def lending():
        with installed(), safetensorops.read_only(lent):
            yield

    calls = {"A read of lent memory": lambda: lent + lent, "A write to the rest of its storage": lambda: rest.mul_(1)}
    timers = {
        name: lambda call=call: min(timeit.repeat(call, repeat=5, number=100)) / 100 for name, call in calls.items()
    }
    for name, by in sample_times({PLAIN: nullcontext, DEFAULT: lending}, timers, seconds=4).items():
        yield name, duration(median_time(by[PLAIN])), ratio(median_ratio(by[DEFAULT], by[PLAIN]))


def data_parallel():
    model, inputs, labels = steps.transformer()
    return torch.nn.parallel.DistributedDataParallel(model), inputs, labels


def sharded():
    (model, inputs, labels), mesh = steps.transformer(), dist.init_device_mesh("cpu", (2,))
    for part in (*model[1:3], model):
        fully_shard(part, mesh=mesh)
    return model, inputs, labels


def asynchronous_sum():
    dist.all_reduce(torch.zeros(16), async_op=True).wait()


def on_each_rank(_):
    """The ranks must keep in step, so the rounds are counted and not timed."""
    work = {
        "A DDP step on two ranks": steps.step_of(data_parallel, lr=1e-6),
        "An FSDP2 step on two ranks": steps.step_of(sharded, lr=1e-6),
        "An asynchronous `all_reduce` and its wait": asynchronous_sum,
    }
    rows = []
    for name, step in work.items():
        times = {nullcontext: [], installed: []}
        for round in range(ROUNDS):
            for setup in list(times)[:: 1 if round % 2 else -1]:
                with setup():
                    times[setup].append(fastest_call(step, 4)())
        ratios = [guarded / plain for plain, guarded in zip(*times.values(), strict=True)]
        rows.append((name, duration(statistics.median(times[nullcontext])), ratio(statistics.median(ratios))))
    return rows


def main():
    torch.set_num_threads(1)
    print(table(("Work", PLAIN, DEFAULT), [*calls_beside_a_lease(), *on_two_ranks(on_each_rank)[1]]))
    assert not safetensorops.findings()


if __name__ == "__main__":
    main()
