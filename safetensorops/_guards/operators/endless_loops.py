"""Arguments with which the loop of a kernel never ends, nor can be interrupted."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from safetensorops._checking.rule import PASS_UNCACHED, Rule, Verdict
from safetensorops._checking.scanning import attempt, can_scan, entry, first
from safetensorops._operators.integers import INT64_MAX

ENDLESS_LOOP = Rule(
    "endless-loop",
    summary="A kernel is given a value with which it would never return.",
    explanation="binomial draws until a sample lies between zero and the count, which none does if that is NaN. "
    "matrix_power halves the absolute value of its exponent, which the lowest integer does not have.",
    remedy="look for the place where the value became NaN, or was converted from NaN to the lowest integer",
)


@ENDLESS_LOOP.requires("aten::binomial", reads_values=("count", "prob"))
def check_counts(count: Tensor, prob: Tensor) -> str | None:
    if count.dtype not in (torch.float32, torch.float64) or (prob.dtype, prob.device) != (count.dtype, count.device):
        return None
    if not math.isnan(count.sum().item()):
        return None
    # With any other probability there is nothing to draw.
    is_endless = attempt(torch.logical_and, count.isnan(), (prob > 0) & (prob < 1))
    if is_endless is None or (stray := first(is_endless)) is None:
        return None
    return entry("count", count.expand_as(is_endless), stray)


@ENDLESS_LOOP.requires("aten::linalg_matrix_power", "aten::matrix_power")
def check_exponent(input: Tensor, n: int) -> Verdict:
    if n != -INT64_MAX - 1:
        return None
    if can_scan(input) and attempt(torch.linalg.inv, input) is None:
        return PASS_UNCACHED  # torch inverts the matrix first, and raises
    return f"the exponent {n} cannot be negated in 64 bits"
