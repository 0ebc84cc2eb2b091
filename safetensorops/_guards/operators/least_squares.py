"""Least squares without any right-hand side."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan
from safetensorops._compat.tensors import storage_of, unobserved
from safetensorops._hooks.positional import is_empty

EMPTY_LSTSQ = Rule(
    "empty-lstsq",
    summary="lstsq with the gelss driver is given no right-hand sides.",
    explanation="The other drivers return an empty solution or raise, but this one crashes inside LAPACK.",
    remedy="skip the call when there is nothing to solve for, or use the default driver",
)


@EMPTY_LSTSQ.before("torch.linalg.lstsq", when=is_empty(1, "b"))
def check_right_hand_sides(input: Tensor, b: Tensor, rcond: Any = None, *, driver: Any = None, **_: Any) -> None:
    if not isinstance(driver, str) or driver.lower() != "gelss" or not can_scan(input) or storage_of(b) is None:
        return
    if not input.is_cpu or b.dim() != input.dim() or b.dim() < 2 or b.size(-1) or 0 in b.shape[:-1]:
        return
    with unobserved():
        if input.any():  # LAPACK returns at once for a matrix of zeros
            EMPTY_LSTSQ.report(f"the right-hand side {tuple(b.shape)} has no columns")
