"""out= on a tensor that cannot, or must not, be resized."""

import numpy as np
import torch

from tests.cases import BIG, SOME, all_ones, holds, lookalike, refused, rejected, repaired

CAN_FREEZE = hasattr(torch.UntypedStorage, "resizable")


@repaired("failed-resize")
def size_that_wraps_round_to_the_lowest():
    counts, edges = torch.empty(0), torch.empty(0)
    rejected(lambda: torch.histogram(torch.ones(5), 2**63 - 1, out=(counts, edges)))
    assert counts.shape == edges.shape == (0,)


@repaired("failed-resize")
def growth_after_a_numpy_call():
    out = torch.zeros(4)
    out.numpy()
    rejected(lambda: torch.add(torch.ones(BIG), 1, out=out))
    holds(out, [0] * 4)


@repaired("failed-resize")
def growth_of_the_second_of_a_tuple():
    values, indices = torch.empty(0), torch.from_numpy(np.arange(3))
    rejected(lambda: torch.sort(torch.ones(BIG), out=(values, indices)))
    holds(indices, [0, 1, 2])


@repaired("failed-resize")
def growth_in_linalg_with_many_dimensions():
    out = torch.from_numpy(np.zeros((1,) * 7, "float32"))
    rejected(lambda: torch.linalg.vector_norm(torch.ones(BIG, 1), dim=1, out=out))
    holds(out, torch.zeros((1,) * 7))


@refused("shared-growth", needs=CAN_FREEZE)
def growth_of_shared_memory():
    out = torch.zeros(4).share_memory_()
    try:
        torch.cat([torch.ones(SOME)] * 2, out=out)
    finally:
        holds(out, [0] * 4)


@refused("live-export", needs=CAN_FREEZE)
def growth_under_a_dlpack_export():
    out = torch.ones(SOME)
    view = np.from_dlpack(out)
    torch.zeros(BIG, out=out)
    all_ones(view)


@refused("out-spill")
def row_grows_over_the_next_rows():
    table = torch.zeros(3, 2)
    torch.add(torch.ones(2, 2), 1, out=table[0])
    holds(table[1:], torch.zeros(2, 2))


@refused("out-spill")
def column_becomes_contiguous():
    table = torch.zeros(3, 3)
    torch.sum(torch.ones(3, 2), 1, keepdim=True, out=table[:, 0])
    holds(table[:, 1:], torch.zeros(3, 2))


@refused("out-spill-early")
def neighbours_are_intact_after_the_refusal():
    table = torch.zeros(3, 2)
    try:
        torch.max(torch.ones(4, 5), 1, out=(table[0], torch.empty(0, dtype=torch.long)))
    finally:
        holds(table, torch.zeros(3, 2))


@lookalike("out-spill", "out-spill-early")
def views_and_inputs_of_the_right_shape():
    table = torch.zeros(2, 2)
    torch.add(torch.ones(2), 1, out=table[0])
    torch.sum(torch.ones(2, 5), 1, out=table[:, 1])
    assert torch.add(table, 1, out=table) is table
    holds(table, [[3, 6], [1, 6]])


@lookalike("out-spill", "out-spill-early", "failed-resize")
def workspace_of_changing_size():
    out = torch.empty(0)
    for n in (100, 3, 50):
        holds(torch.add(torch.ones(n), 1, out=out.resize_(0)), [2] * n)
    for n in (2, 70, 1000):
        holds(torch.add(torch.ones(n), 1, out=out), [2] * n)


@lookalike("out-spill", "out-spill-early")
def row_that_only_gains_an_axis():
    table = torch.zeros(3, 2)
    torch.ones(1, 2, out=table[1])
    holds(table, [[0, 0], [1, 1], [0, 0]])


@lookalike("shared-growth", "live-export", needs=CAN_FREEZE)
def shared_and_exported_memory_of_the_right_size():
    shared, exported = torch.zeros(2, 3).share_memory_(), torch.zeros(2, 3)
    view = np.from_dlpack(exported)
    for out in (shared, exported):
        torch.stack([torch.ones(3)] * 2, out=out)
        assert out.untyped_storage().resizable()
    assert view.sum() == shared.sum() == 6
    del view
    torch.ones(SOME, out=exported.resize_(0))


@lookalike("out-spill", "out-spill-early")
def factories_fill_a_block_of_as_many_elements():
    for fill in (
        lambda out: torch.linspace(1, 6, 6, out=out),
        lambda out: torch.logspace(0, 5, 6, out=out),
        lambda out: torch.arange(6, out=out),
        lambda out: torch.range(1, 6, out=out),
        lambda out: torch.ops.aten.arange.start_out(0, 6, out=out),
    ):
        grid = torch.zeros(3, 4)
        assert fill(grid[:, :2]).shape == (3, 2) and not grid[:, 2:].any()
