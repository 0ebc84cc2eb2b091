"""NumPy views and DLPack exports of memory that then moves."""

import gc
import tempfile
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import to_dlpack

from tests.cases import BIG, SOME, all_ones, free, holds, lookalike, refused, repaired


@repaired("live-export")
def numpy_view_when_shared():
    t = torch.ones(SOME)
    view = t.numpy()[:]
    assert t.share_memory_().is_shared()
    all_ones(view)
    all_ones(t)


@repaired("live-export")
def dlpack_export_when_pickled_for_a_queue():
    t = torch.ones(SOME)
    view = np.from_dlpack(t)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tempfile, "tempdir", folder):
        ForkingPickler.dumps(t)
    all_ones(view)


@repaired("live-export")
def dlpack_export_when_data_is_assigned():
    t = torch.ones(SOME)
    view = torch.from_dlpack(t)
    t.data = torch.zeros(3)
    all_ones(view)


@repaired("live-export")
def capsule_when_set():
    t = torch.ones(SOME)
    capsule = to_dlpack(t)
    t.set_()
    all_ones(torch.from_dlpack(capsule))


@refused("live-export")
def dlpack_export_when_a_view_grows():
    t = torch.ones(SOME)
    view = np.from_dlpack(t)
    t[1:].resize_(BIG)
    all_ones(view)


@refused("live-export")
def dlpack_export_when_the_storage_is_freed():
    t = torch.ones(SOME)
    view = torch.from_dlpack(t)
    free(t)
    all_ones(view)


@refused("functional-numpy")
def numpy_under_functionalization():
    result = torch.func.functionalize(lambda x: torch.tensor((x + 1).numpy().copy()))(torch.ones(SOME))
    holds(result, [2] * SOME)


@lookalike("live-export")
def exports_that_are_gone_hold_nothing():
    gc.disable()
    a, b = torch.ones(4), torch.ones(4)
    assert a.numpy().sum() == np.from_dlpack(b).sum() == 4
    to_dlpack(b)
    assert a.share_memory_().is_shared() and b.resize_(SOME).numel() == SOME
    memory = StorageWeakRef(b.untyped_storage())
    del b
    assert memory.expired()


@lookalike("live-export")
def exports_share_memory_both_ways():
    t = torch.zeros(6)
    view = torch.from_dlpack(t)
    t.resize_(2, 3).add_(1)
    view.add_(1)
    assert t.sum() == view.sum() == 12


@lookalike("functional-numpy")
def numpy_of_an_outer_tensor_under_functionalization():
    outer = torch.ones(2)
    holds(torch.func.functionalize(lambda x: x + float(outer.numpy()[0]))(torch.ones(2)).detach(), [2, 2])
