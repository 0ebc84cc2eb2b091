"""resize_, resize_as_ and set_."""

import copy
import io

import numpy as np
import torch

from tests.cases import BIG, SOME, free, holds, lookalike, refused, rejected, repaired


@repaired("failed-resize")
def growth_of_borrowed_memory():
    t = torch.from_numpy(np.arange(4.0))
    rejected(lambda: t.resize_(BIG))
    holds(t, [0, 1, 2, 3])


@repaired("failed-resize")
def growth_of_a_strided_view_by_template():
    t = torch.from_numpy(np.arange(8.0))[1::2]
    rejected(lambda: t.resize_as_(torch.empty(BIG, dtype=t.dtype)))
    holds(t, [1, 3, 5, 7])
    assert t._version == 0


@repaired("failed-resize")
def growth_beyond_all_memory():
    t = torch.arange(4.0)
    rejected(lambda: t.resize_(1 << 58))
    holds(t, [0, 1, 2, 3])


@repaired("failed-resize")
def set_onto_a_short_storage():
    t = torch.arange(4.0)
    short = torch.from_numpy(np.ones(4, "float32")).untyped_storage()
    rejected(lambda: t.set_(short, 0, (BIG,), (1,)))
    holds(t, [0, 1, 2, 3])


@repaired("failed-resize")
def same_shape_after_the_storage_was_freed():
    t = torch.ones(SOME)
    free(t)
    holds(t.resize_(SOME).fill_(2), [2] * SOME)


@repaired("failed-resize")
def expanded_tensor_restrided_by_a_memory_format():
    t = torch.ones(1).expand(BIG)
    t.resize_(BIG, memory_format=torch.contiguous_format)
    assert t.untyped_storage().nbytes() >= 4 * BIG


@refused("failed-resize")
def borrowed_tensor_restrided_by_a_memory_format():
    t = torch.from_numpy(np.ones(1)).expand(BIG)
    t.resize_(BIG, memory_format=torch.contiguous_format)
    assert t.untyped_storage().nbytes() >= 8 * BIG


@refused("invalid-size")
def minus_one_as_in_view():
    t = torch.arange(4.0)
    try:
        t.resize_(-1, 2)
    finally:
        holds(t, [0, 1, 2, 3])


@refused("invalid-size")
def size_that_overflows():
    t = torch.arange(4.0)
    try:
        t.resize_(1 << 31, 1 << 31)
    finally:
        holds(t, [0, 1, 2, 3])


@repaired("failed-resize")
def broadcast_by_addbmm_in_place():
    t = torch.from_numpy(np.ones((1, 1), "float32"))
    rejected(lambda: t.addbmm_(torch.ones(1, 50, 2), torch.ones(1, 2, 50)))
    holds(t, [[1]])


@refused("shared-growth")
def shared_tensor_broadcast_by_addbmm_in_place():
    torch.ones(1, 1).share_memory_().addbmm_(torch.ones(1, 50, 2), torch.ones(1, 2, 50))


@lookalike("failed-resize", "shared-growth")
def addbmm_in_place_with_room_enough():
    for t in (torch.ones(1, 1), torch.ones(3, 3).share_memory_()):
        holds(t.addbmm_(torch.ones(1, 3, 2), torch.ones(1, 2, 3)), [[3] * 3] * 3)


@refused("shared-growth")
def growth_of_a_shared_tensor():
    torch.ones(4).share_memory_().resize_(SOME)


@refused("shared-growth")
def growth_to_a_size_that_is_itself_a_tensor():
    torch.ones(4).share_memory_().resize_(torch.ones(SOME).count_nonzero())


@refused("shared-growth")
def growth_of_an_empty_shared_tensor_by_template():
    torch.empty(0).share_memory_().resize_as_(torch.ones(SOME))


@refused("shared-growth")
def set_beyond_a_shared_storage():
    torch.empty(0).set_(torch.ones(4).share_memory_().untyped_storage(), 0, (SOME,))


@refused("shared-growth")
def shared_storage_reallocated():
    torch.ones(4).share_memory_().untyped_storage().resize_(8)


@refused("shared-growth", needs=hasattr(torch.UntypedStorage, "resizable"))
def shared_storage_freed_and_regrown():
    t = torch.ones(4).share_memory_()
    free(t)
    t.untyped_storage().resize_(16)


@lookalike("failed-resize", "invalid-size")
def resize_keeps_contents_and_views():
    t = torch.arange(6.0)
    head = t[:2]
    holds(t.resize_(2).resize_(np.int64(2), 3), [[0, 1, 2], [3, 4, 5]])
    t.resize_(size=[5000])[0] = 9
    holds(head, [9, 1])
    assert t.resize_(0, 1 << 40).numel() == 0 and t.resize_(()).dim() == 0


@lookalike("shared-growth", "failed-resize")
def resize_within_fixed_memory():
    source = np.zeros(6, "float32")
    borrowed, shared = torch.from_numpy(source), torch.zeros(6).share_memory_()
    for t in (borrowed, shared):
        t.resize_(2).resize_(3, 2).resize_as_(torch.empty(6)).fill_(1)
    assert source.sum() == 6 and shared.is_shared()


@lookalike("failed-resize", "invalid-size")
def loading_and_copying_call_set():
    base, file = torch.arange(6.0), io.BytesIO()
    torch.save([base[2:], base.expand(2, 6)], file)
    tail, wide = copy.deepcopy(torch.load(io.BytesIO(file.getvalue())))
    assert tail.tolist() == [2, 3, 4, 5] and wide.stride() == (0, 1)
    assert torch.empty(0, dtype=torch.uint8).set_(base.untyped_storage()).numel() == 24
    assert base.set_().numel() == 0


@lookalike("failed-resize", "invalid-size")
def tensors_without_ordinary_storage():
    assert torch.empty(2, device="meta").resize_(1 << 40).numel() == 1 << 40
    assert torch.eye(2).to_sparse_csr().resize_(3, 3).to_dense().sum() == 2
    grown = torch.func.functionalize(lambda x: x.clone().resize_(3, 3).fill_(1))(torch.ones(2, 2))
    holds(grown, torch.ones(3, 3))
