"""Backward of softmax, losses and distances."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from safetensorops._checking.relations import by_relations
from safetensorops._checking.rule import Fault
from safetensorops._guards.operators.contracts.clauses import (
    clause,
    contiguous,
    contract,
    given,
    indices,
    misfit,
    nonempty,
    only_if,
    shaped,
    shapes,
)
from safetensorops._guards.operators.contracts.rules import (
    ARGUMENT_RANGE,
    OPERAND_SHAPES,
)
from safetensorops._guards.operators.distances import check_points
from safetensorops._guards.operators.sequences import check_labels
from safetensorops._hooks.triggers import outside

_NO_REDUCTION = 0

contract("_log_softmax_backward_data _masked_softmax_backward", shapes(output="*S", grad_output="*S"))
contract("_masked_softmax", only_if(lambda self, mask: (self.dim(), mask.dim()) == (4, 2), shapes(self="_ _ L L")))

# With a reduction the kernels check the classes themselves.
contract(
    "nll_loss_backward nll_loss2d_backward",
    only_if(
        lambda self, reduction: reduction == _NO_REDUCTION and self.dim() > 1,
        indices("target", below=lambda self: self.size(1), ignoring="ignore_index"),
    ),
    when=outside("reduction", 1, 2),
)
contract(
    "multi_margin_loss_backward multilabel_margin_loss_backward",
    only_if(lambda self: self.numel(), nonempty("grad_output")),
)
contract(
    "multi_margin_loss_backward",
    only_if(lambda reduction: reduction == _NO_REDUCTION, shapes(target="#N", grad_output="#N")),
)


@clause(OPERAND_SHAPES)
def _divides_floats(grad_output: Tensor, self: Tensor, target: Tensor, beta: float) -> str | None:
    if 0 < beta < 1 and not any(tensor.is_floating_point() for tensor in (grad_output, self, target)):
        return f"self has dtype {self.dtype}, in which beta={beta} is a divisor of zero"
    return None


contract("smooth_l1_loss_backward", _divides_floats)


@clause(OPERAND_SHAPES)
def _lengths_fit(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, log_alpha: Tensor) -> Any:
    if log_probs.dim() != 3 or log_alpha.dim() != 3 or not targets.dim():
        return "log_probs and log_alpha must have three dimensions, and targets one or two"
    steps, batch, _ = log_probs.shape
    inputs, labels = (
        each.flatten().tolist() if isinstance(each, Tensor) else each for each in (input_lengths, target_lengths)
    )
    if len(inputs) != batch or len(labels) != batch or not batch:
        return f"there are {len(inputs)} and {len(labels)} lengths for a batch of {batch}"
    needed = sum(labels) if targets.dim() == 1 else max(labels)
    if min(*inputs, *labels) < 0 or max(inputs) > steps or needed > targets.size(-1):
        return f"the lengths do not fit log_probs {tuple(log_probs.shape)} and targets {tuple(targets.shape)}"
    if log_alpha.size(2) <= 2 * max(labels):
        return misfit("log_alpha", log_alpha, f"have {2 * max(labels) + 1} columns")
    return None


@clause(ARGUMENT_RANGE)
def _blank_is_a_class(log_probs: Tensor, blank: int) -> str | None:
    if log_probs.dim() and not 0 <= blank < log_probs.size(-1):
        return f"blank is {blank}, but there are {log_probs.size(-1)} classes"
    return None


contract(
    "_ctc_loss_backward",
    given("grad log_probs targets neg_log_likelihood log_alpha"),
    shapes(log_probs="T N _", grad="N", neg_log_likelihood="N", log_alpha="N T _"),
    only_if(lambda targets: targets.dim() != 1, shapes(log_probs="_ N _", targets="N _")),
    _lengths_fit._replace(reads=("input_lengths", "target_lengths")),
    _blank_is_a_class,
)


@by_relations()
def _are_concatenated(log_probs: Tensor, targets: Tensor) -> bool:
    """Such targets are found by their position in memory."""
    return targets.dim() == 1 and log_probs.dim() == 3 and log_probs.size(1) > 1


contract("ctc_loss _ctc_loss _ctc_loss_backward", check_labels, only_if(_are_concatenated, contiguous("targets")))


@clause(OPERAND_SHAPES)
def _batches_broadcast(x1: Tensor, x2: Tensor, cdist: Tensor) -> Fault | None:
    rank = max(x1.dim(), x2.dim())
    left, right = ((1,) * (rank - each.dim()) + tuple(each.shape[:-2]) for each in (x1, x2))
    batch = [other if size == 1 else size for size, other in zip(left, right, strict=True)]
    if math.prod(batch) == math.prod(cdist.shape[:-2]):
        return None
    return shaped("cdist", cdist, (*batch, *cdist.shape[-2:]))


@clause(OPERAND_SHAPES)
def _one_for_each_pair(self: Tensor, pdist: Tensor) -> Fault | None:
    return shaped("pdist", pdist, [math.comb(len(self), 2)])


contract("_cdist_backward", shapes(x1="... P M", x2="... R M", cdist="*B P R", grad="*B P R"), _batches_broadcast)
contract("pdist", check_points)
contract("_pdist_forward", check_points, shapes(self="_ _"))
contract(
    "_pdist_backward",
    check_points,
    shapes(self="_ _", pdist="P", grad="P"),
    _one_for_each_pair,
)
