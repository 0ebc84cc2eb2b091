"""Backward of pdist without any points."""

from __future__ import annotations

from torch import Tensor

from safetensorops._checking.relations import by_relations
from safetensorops._checking.rule import Fault, Rule
from safetensorops._guards.operators.contracts.clauses import condition

EMPTY_PDIST = Rule(
    "empty-pdist",
    summary="Backward passes through the pairwise distances of zero points.",
    explanation="Forward gives an empty result, but the backward kernel assumes that there is a first row.",
    remedy="skip the term when there are no points",
)


@condition(EMPTY_PDIST)
@by_relations()
def check_points(input: Tensor, p: float) -> Fault | None:
    # For p = 0 the gradient is zero, and the kernel returns at once.
    if input.is_cpu and input.dim() == 2 and input.size(0) == 0 and input.size(1) > 0 and p != 0:
        return Fault(f"in forward, the input {tuple(input.shape)} had no rows", in_backward=True)
    return None
