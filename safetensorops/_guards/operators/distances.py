"""Backward of pdist without any points."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.backward import has_backward, refuse_backward
from safetensorops._checking.rule import Rule
from safetensorops._hooks.positional import is_empty

EMPTY_PDIST = Rule(
    "empty-pdist",
    summary="Backward passes through the pairwise distances of zero points.",
    explanation="Forward gives an empty result, but the backward kernel assumes that there is a first row.",
    remedy="skip the term when there are no points",
)


@EMPTY_PDIST.after("torch.pdist", when=is_empty(0, "input"))
def check_points(result: Tensor, input: Tensor, p: Any = 2) -> None:
    # For p = 0 the gradient is zero, and the kernel returns at once.
    if has_backward(result) and input.is_cpu and input.size(0) == 0 and input.size(1) > 0 and p != 0:
        refuse_backward(EMPTY_PDIST, result, f"in forward, the input {tuple(input.shape)} had no rows")
