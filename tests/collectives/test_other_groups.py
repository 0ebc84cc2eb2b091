"""Process groups that are not gloo's get their operands as they were given."""

import pytest
import torch
import torch.distributed as dist

from tests.cases import holds
from tests.collectives import memory
from tests.core.support import needs_native
from tests.isolation import isolated

pytestmark = needs_native


def on_the_fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    on_meta = [torch.ones(3, device="meta")] if torch.__version__ >= "2.13" else []
    for tensor in (torch.ones(3, 2)[:, 0], memory.read_only(lambda flat: flat[:6:2]), *on_meta):
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).wait()
        dist.reduce(tensor, 0)
        dist.all_gather([torch.empty_like(tensor) for _ in range(4)], tensor)


def on_a_python_group():
    class Doubling(dist.ProcessGroup):
        def allreduce(self, tensors, options):
            seen.extend(tensors)
            tensors[0].mul_(2)

    seen, table = [], torch.ones(3, 2)
    column = table[:, 0]
    dist.all_reduce(column, group=Doubling(0, 2))
    holds(table, [[2, 1]] * 3)
    assert seen[0] is column
    with pytest.raises(RuntimeError, match="No backend"):
        dist.broadcast(column, group_src=0, group=Doubling(1, 2))


needs_unregistered_groups = pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch takes no such group")


@pytest.mark.parametrize(
    "program", [on_the_fake_group, pytest.param(on_a_python_group, marks=needs_unregistered_groups)]
)
def test_no_rule_notices(program):
    ending = isolated(program, {"strict": True})
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail
