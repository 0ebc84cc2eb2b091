"""Backward of a max pool, which uses the indices that forward saved as addresses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from safetensorops._checking.backward import check_before_backward, has_backward, refuse_backward
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan, entry, first
from safetensorops._compat import kernels
from safetensorops._compat.tensors import is_real, unobserved
from safetensorops._guards.operators.windows import Pooling
from safetensorops._hooks.positional import on_host, outside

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


def _guard_windows(dims: int, targets: Sequence[str]) -> None:
    is_dilated_and_padded = outside(4, "dilation", 1, 1) & outside(3, "padding", 0, 0)

    @POOL_EMPTY_WINDOW.after(*targets, when=is_dilated_and_padded & on_host(0, "input"))
    def check_misses(result: Any, input: Tensor, *args: Any, **kwargs: Any) -> None:
        values = result[0] if isinstance(result, tuple) else result
        if has_backward(values) and values.is_cpu and values.numel():
            pooling = Pooling.of(dims, input, *args, **kwargs)
            if pooling and not pooling.nonsense and (fault := _missed_axis(pooling)):
                refuse_backward(POOL_EMPTY_WINDOW, values, fault)


def _missed_axis(pooling: Pooling) -> str | None:
    for size, window in pooling.axes:
        if (position := window.first_miss(size, pooling.ceil_mode)) is not None:
            return f"in forward, window {position} ({window}) stepped over a whole axis of size {size}"
    return None


def _guard_indices(dims: int, targets: Sequence[str]) -> None:
    @POOL_INDICES.after(*targets)
    def watch_indices(result: tuple[Tensor, Tensor], input: Tensor, *args: Any, **kwargs: Any) -> None:
        values, indices = result
        if not is_real(values) or not has_backward(values):
            return
        with unobserved():
            alias, plane = indices.detach(), math.prod(input.shape[-dims:])
        if not alias.is_cpu or _stray_index(alias, plane) is None:  # or else a window was empty, and nobody edited
            check_before_backward(POOL_INDICES, values, lambda: _stray_index(alias, plane))


def _stray_index(indices: Tensor, plane: int) -> str | None:
    with unobserved():
        stray = first((indices < 0) | (indices >= plane)) if can_scan(indices) else None
        return None if stray is None else f"{entry('indices', indices, stray)}, but a plane has {plane} elements"


for _dims in (1, 2, 3):
    _pools = kernels.pools(_dims)
    _guard_windows(_dims, [*_pools.max, _pools.max_with_indices])
    _guard_indices(_dims, [_pools.max_with_indices, _pools.adaptive_max, _pools.fractional])
