"""Correct programs to record: the samples of torch's OpInfo and ModuleInfo databases."""

import itertools
import unittest
from functools import partial
from typing import NamedTuple

import torch

from tests.sweep.calls import is_plain


class Draw(NamedTuple):
    dtype: torch.dtype
    taken: int
    looked_at: int


DRAWS = (
    Draw(torch.float32, taken=24, looked_at=150),
    Draw(torch.float64, taken=4, looked_at=16),
    Draw(torch.bfloat16, taken=3, looked_at=9),
    Draw(torch.complex128, taken=2, looked_at=4),
    Draw(torch.int64, taken=3, looked_at=6),
    Draw(torch.uint8, taken=2, looked_at=4),
)
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_bsc)


def operator_programs():
    from torch.testing._internal import common_methods_invocations as database

    for op, draw in itertools.product(database.op_db, DRAWS):
        if draw.dtype not in op.supported_dtypes("cpu"):
            continue
        grad = op.supports_autograd and draw.dtype in op.supported_backward_dtypes("cpu")
        for sample in _spread(op.sample_inputs("cpu", draw.dtype, requires_grad=grad, set_seed=False), draw):
            for first in _memory_formats(sample.input):
                yield partial(op.op, first, *sample.args, **sample.kwargs)
        for layout in SPARSE_LAYOUTS if draw.dtype is torch.float32 else ():
            for sample in _sparse_samples(op, layout):
                yield partial(op.op, sample.input, *sample.args, **sample.kwargs)


def _sparse_samples(op, layout):
    try:
        samples = op.sample_inputs_sparse(layout, "cpu", torch.float32) if op.supports_sparse_layout(layout) else ()
        return _spread(samples, Draw(torch.float32, taken=3, looked_at=9))
    except (NotImplementedError, unittest.SkipTest):
        return []


def module_programs():
    from torch.testing._internal.common_modules import module_db

    for info, draw, training in itertools.product(module_db, DRAWS[:2], (True, False)):
        samples = info.module_inputs_func(info, device="cpu", dtype=draw.dtype, requires_grad=True, training=training)
        for sample in _spread(samples, draw._replace(taken=draw.taken // 3)):
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
            module.to(draw.dtype).train(training)
            yield partial(module, *sample.forward_input.args, **sample.forward_input.kwargs)


def _spread(samples, draw):
    samples = list(itertools.islice(samples, draw.looked_at))
    count = min(draw.taken, len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]


def _memory_formats(value):
    yield value
    if isinstance(value, torch.Tensor) and is_plain(value) and value.dim() in (4, 5):
        order = torch.channels_last if value.dim() == 4 else torch.channels_last_3d
        yield value.detach().contiguous(memory_format=order).requires_grad_(value.requires_grad)
