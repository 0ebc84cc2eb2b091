"""Backward of a max pool, which uses the indices that forward saved as addresses."""

from __future__ import annotations

import math

from torch import Tensor

from safetensorops._checking.backward import check_before_backward, has_backward
from safetensorops._checking.guards import aten
from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import Fault, Rule, Verdict
from safetensorops._checking.scanning import can_scan, entry, first
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real
from safetensorops._guards.operators.contracts.clauses import condition
from safetensorops._guards.operators.windows import Pooling, Sizes, axes_of, for_axes
from safetensorops._operators.call import Call

POOL_EMPTY_WINDOW = Rule(
    "pool-empty-window",
    summary="Backward passes through a max-pool window that saw only padding.",
    explanation="A dilation wider than the input lets a window step over all of it. Forward gives minus infinity "
    "and saves an index that lies outside the input; backward writes the gradient to that index.",
    remedy="use a dilation no larger than the input, or pad the input before pooling",
)

POOL_INDICES = Rule(
    "pool-indices",
    summary="The indices that a max pool returned are out of range by the time of backward.",
    explanation="The returned indices are the very tensor that backward uses as addresses. Autograd does not "
    "notice an edit through NumPy or .data.",
    remedy="edit a clone() of the indices",
    strict=True,
)


@condition(POOL_EMPTY_WINDOW, any_layout=True)
@by_relations()
def check_misses(call: Call, /, input: Tensor, padding: Sizes, dilation: Sizes) -> Verdict:
    if not any(padding) or max(dilation, default=1) == 1 or not input.is_cpu:
        return None
    if not (pooling := Pooling.of(call, input)) or pooling.nonsense or not pooling.outputs:
        return PASS_AT_THESE_SIZES
    for size, window in pooling.axes:
        if (position := window.first_miss(size, pooling.ceil_mode)) is not None:
            fault = f"in forward, window {position} ({window}) stepped over a whole axis of size {size}"
            return Fault(fault, in_backward=True)
    return PASS_AT_THESE_SIZES


@POOL_INDICES.after(
    *aten(" ".join(for_axes("max_pool{}d_with_indices", "adaptive_max_pool{}d"))),
    *aten("fractional_max_pool2d fractional_max_pool3d"),
)
def watch_indices(call: Call, result: tuple[Tensor, Tensor], /, input: Tensor) -> None:
    values, indices = result
    if not is_real(values) or not has_backward(values):
        return
    with no_modes_no_grad():
        alias, plane = indices.detach(), math.prod(input.shape[-axes_of(call) :])
    if not alias.is_cpu or _stray_index(alias, plane) is None:  # or else a window was empty, and nobody edited
        check_before_backward(POOL_INDICES, values, lambda: _stray_index(alias, plane))


def _stray_index(indices: Tensor, plane: int) -> str | None:
    with no_modes_no_grad():
        stray = first((indices < 0) | (indices >= plane)) if can_scan(indices) else None
        return None if stray is None else f"{entry('indices', indices, stray)}, but a plane has {plane} elements"
