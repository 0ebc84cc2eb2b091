"""Valid calls to start from: a seeded few for each entry of torch's OpInfo database."""

import itertools
import random
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tests.sweep.calls import Call, map_tensors, tensors_in

LARGEST_TENSOR = 20_000  # elements


class Draw(NamedTuple):
    dtype: torch.dtype
    style: str
    """backward, forward, channels_last, inplace or out."""
    taken: int = 1
    looked_at: int = 20


DRAWS = (
    Draw(torch.float32, "backward", taken=8, looked_at=200),
    Draw(torch.float32, "forward", taken=2, looked_at=60),
    Draw(torch.float32, "channels_last", taken=2, looked_at=60),
    Draw(torch.float32, "inplace"),
    Draw(torch.float32, "out"),
    Draw(torch.float64, "backward", taken=2),
    Draw(torch.bfloat16, "backward"),
    Draw(torch.complex64, "forward"),
    Draw(torch.int64, "forward"),
    Draw(torch.uint8, "forward"),
)


def database():
    """For each operator's name, a function from a seed to its samples by name."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: partial(_samples, op) for op in op_db}


def _samples(op, seed):
    chosen = {}
    for draw in DRAWS:
        for set_seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            set_seed(seed)
        calls, kind = _calls(op, draw), f"{str(draw.dtype).removeprefix('torch.')} {draw.style}"
        for index in _varied(calls, draw.taken, random.Random(f"{seed} {op.full_name} {kind}")):
            if call := _with_out(calls[index]) if draw.style == "out" else calls[index]:
                chosen[f"{kind} #{index}"] = call
    return chosen


def _calls(op, draw):
    function = op.inplace_variant if draw.style == "inplace" else op.op
    if function is None or draw.dtype not in op.supported_dtypes("cpu"):
        return []
    if draw.style == "out" and not op.supports_out:
        return []
    grad = draw.style in ("backward", "channels_last") and op.supports_autograd
    grad = grad and draw.dtype in op.supported_backward_dtypes("cpu")
    samples = itertools.islice(op.sample_inputs("cpu", draw.dtype, requires_grad=grad, set_seed=False), draw.looked_at)
    calls = [Call(function, (sample.input, *sample.args), sample.kwargs) for sample in samples]
    return list(filter(None, map(_with_channels_last, calls))) if draw.style == "channels_last" else calls


def _with_channels_last(call):
    first, *rest = call.args
    if not isinstance(first, torch.Tensor) or first.layout is not torch.strided or first.dim() not in (4, 5):
        return None
    order = torch.channels_last if first.dim() == 4 else torch.channels_last_3d
    first = first.detach().contiguous(memory_format=order).requires_grad_(first.requires_grad)
    return call._replace(args=(first, *rest))


def _with_out(call):
    try:
        result = call.function(*map_tensors(torch.clone, call.args), **call.kwargs)
    except RuntimeError:  # a few samples need an accelerator
        return None
    zeros = tuple(map(torch.zeros_like, tensors_in(result)))
    return call._replace(kwargs={**call.kwargs, "out": zeros[0] if isinstance(result, torch.Tensor) else zeros})


def _varied(calls, count, generator):
    """Indices of small calls, of different forms, with those that do some work first."""
    by_form = {}
    for index in generator.sample(range(len(calls)), len(calls)):
        tensors = list(tensors_in((calls[index].args, calls[index].kwargs)))
        if all(tensor.numel() <= LARGEST_TENSOR for tensor in tensors):
            is_trivial = any(t.numel() == 0 for t in tensors) or (bool(tensors) and tensors[0].dim() == 0)
            by_form.setdefault((is_trivial, _form(calls[index])), index)
    return [index for _, index in sorted(by_form.items(), key=lambda item: item[0][0])][:count]


def _form(call):
    def form_of(value):
        if isinstance(value, torch.Tensor):
            return value.dim()
        return value if isinstance(value, (bool, str)) else type(value)

    return (*map(form_of, call.args), *((name, form_of(value)) for name, value in call.kwargs.items()))
