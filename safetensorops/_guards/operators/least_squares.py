"""Least squares without any right-hand side."""

from __future__ import annotations

import torch
from torch import Tensor

from safetensorops._checking.rule import PASS_UNCACHED, Rule, Verdict
from safetensorops._checking.scanning import attempt, can_scan

EMPTY_LSTSQ = Rule(
    "empty-lstsq",
    summary="lstsq with the gelss driver is given no right-hand sides.",
    explanation="The other drivers return an empty solution or raise, but this one crashes inside LAPACK.",
    remedy="skip the call when there is nothing to solve for, or use the default driver",
)


@EMPTY_LSTSQ.requires("aten::linalg_lstsq")
def check_right_hand_sides(input: Tensor, b: Tensor, driver: str | None) -> Verdict:
    if not isinstance(driver, str) or driver.lower() != "gelss" or not input.is_cpu:
        return None
    if b.dim() != input.dim() or b.dim() < 2 or b.size(-1) or 0 in b.shape[:-1]:
        return None
    if not can_scan(input) or not attempt(lambda: bool(torch.any(input))):
        return PASS_UNCACHED  # LAPACK returns at once for a matrix of zeros
    return f"the right-hand side {tuple(b.shape)} has no columns"
