"""Random correct calls around each rule that can rewrite one are as on plain torch, in all that can be seen."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten

import safetensorops
from tests import aliasing
from tests.core.support import needs_native
from tests.isolation import isolated, script
from tests.ranks import on_two_ranks
from tests.release import IS_THE_TESTED_RELEASE

pytestmark = [needs_native, pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other kernels mind other layouts")]

LAYOUTS = (aliasing.separate, *aliasing.LAYOUTS)


class Image(torch.Tensor):
    pass


def into_a_strided_output(chance):
    operator = chance.choice(
        [
            partial(torch.logcumsumexp, dim=1),
            partial(torch._C._nn.glu, dim=1),
            partial(torch.renorm, p=2, dim=0, maxnorm=1.0),
            partial(torch._C._nn.adaptive_avg_pool2d, output_size=[3, 2]),
            partial(torch._C._nn.upsample_nearest2d, output_size=[9, 8]),
            partial(torch._C._nn.upsample_bilinear2d, output_size=[9, 8], align_corners=False),
            partial(torch._C._nn.reflection_pad2d, padding=[1, 1, 1, 1]),
            partial(torch.softmax, dim=2),
            partial(F.gelu, approximate="tanh"),
        ]
    )
    source = chance.choice(LAYOUTS)(torch.randn(2, 6, 5, 4))
    return lambda source, out: operator(source, out=out), [source, chance.choice(LAYOUTS)(operator(source))]


def into_an_output_that_is_resized(chance):
    operator = chance.choice([partial(torch.narrow_copy, dim=0, start=1, length=2), F.gelu, torch.tril])
    return lambda source, out: operator(source, out=out), [
        torch.randn(3, 3, 4, 4),
        torch.zeros(2, 2, 3, 2).permute(1, 3, 0, 2),
    ]


def beside_or_onto_an_operand(chance):
    function = chance.choice(
        [
            lambda x: x[0].add_(x[1]),
            lambda x: x[..., :2].mul_(x[..., 2:]),
            lambda x: x.mul_(x),
            lambda x: torch.cumsum(x, 1, out=x),
            lambda x: torch.logcumsumexp(x, 1, out=x),
            lambda x: torch.renorm(x, 2, 0, 1.0, out=x),
            lambda x: torch._foreach_add_([x[1], x[2]], [x[0], x[1]]),
            lambda x: torch._foreach_copy_([x[0], x[1]], [x[1], x[0]]),
            lambda x: x.__setitem__(slice(None), x[0]),
            lambda x: x[..., :3].__setitem__(torch.tensor([0]), x[2:, ..., :3]),
        ]
    )
    return function, [chance.choice(LAYOUTS[1:3])(torch.randn(3, 4, 5, 4))]


def within_its_storage(chance):
    size = chance.randrange(1, 40)
    function = chance.choice(
        [
            lambda x: x.resize_(size).fill_(1),
            lambda x: x.resize_(0).resize_(size).zero_(),
            lambda x: x.set_(x.untyped_storage(), 1, (size % 19,), (1,)),
            lambda x: torch.ones(size, out=x.resize_(0)),
            lambda x: torch.from_dlpack(x).add_(1),
            lambda x: x.share_memory_().mul_(2),
        ]
    )
    return function, [torch.randn(20)]


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def traced(function, *arguments):
    return make_fx(lambda *given: function(*given))(*arguments).code


def as_subclass(function, first, *others):
    return function(first.as_subclass(Image), *others)


WAYS = (lambda function, *arguments: function(*arguments), on_another_thread, traced, as_subclass)


def described(value, operands):
    if not isinstance(value, torch.Tensor):
        return value
    same = [(value is each, value.data_ptr() == each.data_ptr()) for each in operands]
    return type(value), value.shape, value.stride(), value._version, value.contiguous().numpy().tobytes(), same


def all_that_can_be_seen(make, seed, scope):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    function, operands = make(chance)
    with warnings.catch_warnings(record=True) as warned, scope:
        warnings.simplefilter("always")
        try:
            result = chance.choice(WAYS)(function, *operands)
        except RuntimeError as error:
            result = str(error)
    values = [described(each, operands) for each in tree_flatten([result, operands])[0]]
    return values, [(str(each.message), each.filename) for each in warned]


@pytest.mark.parametrize(
    "make", [into_a_strided_output, into_an_output_that_is_resized, beside_or_onto_an_operand, within_its_storage]
)
def test_correct_calls_are_as_on_plain_torch(make):
    traced(torch.neg, torch.ones(1))  # its first use warns of imports
    plain = [all_that_can_be_seen(make, seed, nullcontext()) for seed in range(80)]
    safetensorops.install()
    assert [seed for seed in range(80) if all_that_can_be_seen(make, seed, nullcontext()) != plain[seed]] == []
    assert safetensorops.findings() == []


def random_collectives(rank):
    """The ranks agree on one dense layout, but for a root whose own part of a scatter is of no use to it."""
    chance, seen = random.Random(0), []
    for step in range(40):
        torch.manual_seed(2 * step + rank)
        layout = chance.choice(
            [aliasing.separate, aliasing.transposed, aliasing.channels_last, aliasing.reversed_order]
        )
        x, *parts = (layout(torch.randn(2, 3, 4, 2)) for _ in range(3))
        call, is_async = chance.choice(["broadcast", "all_reduce", "scatter", "careless root", "gather"]), step % 2 == 1
        if call == "careless root":
            x, parts = layout(x.contiguous()) if rank == 0 else x.contiguous(), aliasing.separate(parts)
        work = {
            "broadcast": partial(dist.broadcast, x, 0),
            "all_reduce": partial(dist.all_reduce, x),
            "gather": partial(dist.all_gather, parts, x),
        }.get(call, partial(dist.scatter, x, parts if rank == 0 else None))(async_op=is_async)
        if is_async:
            work.wait()
        seen.append([described(each, ()) for each in (x, *parts)[call == "careless root" and rank == 0 :]])
    return seen


def collectives_agree():
    def program(rank):
        plain = random_collectives(rank)
        with safetensorops.guard():
            assert random_collectives(rank) == plain

    on_two_ranks(program)


def test_correct_collectives_are_as_on_plain_torch():
    ending = isolated(collectives_agree)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(column, async_op=True)",
        "torch.ops._c10d_functional.all_reduce_(column, 'sum', dist.group.WORLD.group_name)",
    ],
)
def test_process_exits_with_a_repaired_collective_unwaited(call, tmp_path):
    ended = script(f"""
        import os, sys, time, torch, torch.distributed as dist, safetensorops

        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        if not (peer := os.fork()):
            safetensorops.install()
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=1, world_size=2)
            column = torch.ones(4, 2)[:, 0]
            work = {call}
            sys.exit(7 if safetensorops.findings() else 1)
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=2)
        time.sleep(0.25)
        try:
            dist.all_reduce(torch.ones(4))
        finally:
            print(os.waitstatus_to_exitcode(os.waitpid(peer, 0)[1]), flush=True)
            os._exit(0)
    """)
    assert ended.stdout.strip() == "7", ended.stderr
