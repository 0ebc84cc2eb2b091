"""Arguments with which the loop of a kernel never ends, nor can be interrupted."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking import scanning
from safetensorops._checking.integers import INT64_MAX, as_integer
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan, entry, first, may_read, reads_values
from safetensorops._compat.tensors import unobserved
from safetensorops._hooks.positional import outside

ENDLESS_LOOP = Rule(
    "endless-loop",
    summary="A kernel is given a value with which it would never return.",
    explanation="binomial draws until a sample lies between zero and the count, which none does if that is NaN. "
    "matrix_power halves the absolute value of its exponent, which the lowest integer does not have.",
    remedy="look for the place where the value became NaN, or was converted from NaN to the lowest integer",
)


@reads_values(ENDLESS_LOOP, "torch.binomial", of=(0, "count"))
def check_counts(count: Tensor, prob: Tensor, generator: Any = None) -> None:
    if not (may_read(ENDLESS_LOOP, count) and may_read(ENDLESS_LOOP, prob)):
        return
    if count.dtype not in (torch.float32, torch.float64) or (prob.dtype, prob.device) != (count.dtype, count.device):
        return
    with unobserved():
        if not math.isnan(count.sum().item()):
            return
        try:
            count, prob = torch.broadcast_tensors(count, prob)
        except RuntimeError:
            return
        # With any other probability there is nothing to draw.
        if (stray := first(count.isnan() & (prob > 0) & (prob < 1))) is not None:
            scanning.report(ENDLESS_LOOP, count, entry("count", count, stray))


@ENDLESS_LOOP.before(
    "torch.linalg.matrix_power",
    "torch.matrix_power",
    "torch.Tensor.matrix_power",
    when=outside(1, "n", -INT64_MAX, INT64_MAX),
)
def check_exponent(input: Tensor, n: Any, **_: Any) -> None:
    if as_integer(n) != -INT64_MAX - 1 or not can_scan(input):
        return
    try:
        with unobserved():
            torch.linalg.inv(input)
    except RuntimeError:
        return  # torch inverts the matrix first, and raises the same
    ENDLESS_LOOP.report(f"the exponent {n} cannot be negated in 64 bits")
