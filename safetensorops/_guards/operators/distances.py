"""Backward of pdist without any points."""

from __future__ import annotations

from torch import Tensor

from safetensorops._checking.rule import Fault, Rule

EMPTY_PDIST = Rule(
    "empty-pdist",
    summary="Backward passes through the pairwise distances of zero points.",
    explanation="Forward gives an empty result, but the backward kernel assumes that there is a first row.",
    remedy="skip the term when there are no points",
)


@EMPTY_PDIST.requires("aten::pdist", "aten::_pdist_forward", "aten::_pdist_backward")
def check_points(input: Tensor, p: float) -> Fault | None:
    # For p = 0 the gradient is zero, and the kernel returns at once.
    if input.is_cpu and input.dim() == 2 and input.size(0) == 0 and input.size(1) > 0 and p != 0:
        return Fault(f"in forward, the input {tuple(input.shape)} had no rows", in_backward=True)
    return None
