"""Embeddings, bags and segments, and their backward."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from safetensorops._checking.rule import Fault
from safetensorops._guards.operators.contracts.clauses import (
    clause,
    contiguous,
    contract,
    holds_integers,
    indices,
    misfit,
    only_if,
    shaped,
    shapes,
    stray_index,
)
from safetensorops._guards.operators.contracts.rules import (
    INDEX_RANGE,
    OPERAND_SHAPES,
)
from safetensorops._guards.operators.segments import (
    check_bag_order,
    check_bags,
    check_closing_offset,
    check_gradient_has_bags,
    check_segments,
)
from safetensorops._hooks.triggers import is_true

_SUM, _MEAN, _MAX = range(3)

_ROWS = indices("indices", below=lambda num_weights: num_weights)

# The plain dense kernel passes over the rows that it does not have.
contract(
    "embedding_dense_backward",
    only_if(lambda scale_grad_by_freq: scale_grad_by_freq, _ROWS),
    when=is_true("scale_grad_by_freq"),
)
contract(
    "embedding_backward",
    only_if(lambda scale_grad_by_freq, sparse: scale_grad_by_freq and not sparse, _ROWS),
    when=is_true("scale_grad_by_freq"),
)

_OFFSETS = check_bag_order, check_closing_offset, check_bags
contract("embedding_bag", *_OFFSETS)
contract("_embedding_bag _embedding_bag_forward_only", *_OFFSETS, shapes(offsets="_"), contiguous("indices offsets"))


@clause(OPERAND_SHAPES)
def _a_size_for_each_bag(grad: Tensor, bag_size: Tensor, mode: int) -> Fault | None:
    if mode == _MEAN and bag_size.numel() < len(grad):
        return misfit("bag_size", bag_size, f"have {len(grad)} elements", f"grad {tuple(grad.shape)}")
    return None


@clause(INDEX_RANGE, reads="offsets offset2bag")
def _bags_have_gradients(grad: Tensor, indices: Tensor, offset2bag: Tensor, mode: int, offsets: Any = None) -> Any:
    if mode == _MAX or not grad.dim() or not indices.numel():
        return None
    if offset2bag.numel() or offsets is None:
        return stray_index("offset2bag", offset2bag, range(len(grad)))
    # The kernel then works it out from the offsets.
    bags = int((offsets < indices.numel()).sum()) if holds_integers(offsets) else 0
    if not 0 < bags <= len(grad):
        return misfit("grad", grad, f"have a row for each of the {bags} bags that the offsets fill")
    return None


def _adds_rows(mode: int) -> bool:
    return mode != _MAX


_BAG_OF_EACH_INDEX = shapes(indices="#I", offset2bag="#I")
_BAGS = check_gradient_has_bags, shapes(grad="_ _"), _bags_have_gradients
_BAG_GRADIENT = (
    *_BAGS,
    _a_size_for_each_bag,
    only_if(_adds_rows, _ROWS),
    only_if(lambda mode: mode == _MEAN, contiguous("bag_size")),
)

contract("_embedding_bag_dense_backward", *_BAG_GRADIENT, only_if(_adds_rows, _BAG_OF_EACH_INDEX))
contract(
    "_embedding_bag_backward",
    *_BAG_GRADIENT,
    only_if(lambda mode, offset2bag: mode != _MAX and offset2bag.numel(), _BAG_OF_EACH_INDEX),
)
contract(
    "_embedding_bag_per_sample_weights_backward",
    *_BAGS,
    only_if(lambda offset2bag: offset2bag.numel(), _BAG_OF_EACH_INDEX),
    indices("indices", below=lambda weight: math.prod(weight.shape[:1])),
)


@clause(OPERAND_SHAPES)
def _one_for_each_segment(output: Tensor, data: Tensor, axis: int, lengths: Any = None, offsets: Any = None) -> Any:
    bounds = lengths if offsets is None else offsets
    if bounds is None:
        return None
    if not 0 <= axis < data.dim() or bounds.dim() != axis + 1:
        return misfit("data", data, f"have a dimension {axis}, the last of the segments {tuple(bounds.shape)}")
    segments = bounds.size(-1) - (offsets is not None)
    return shaped("output", output, (*data.shape[:axis], segments, *data.shape[axis + 1 :]))


contract("segment_reduce", check_segments)
contract("_segment_reduce_backward", check_segments, shapes(output="*S", grad="*S"), _one_for_each_segment)
