"""Backward of pooling, padding and sampling, and resizing."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from safetensorops._checking.relations import by_relations
from safetensorops._checking.rule import Fault
from safetensorops._findings import UnsafeIndexError
from safetensorops._guards.operators.contracts.clauses import (
    Clause,
    clause,
    contiguous,
    contract,
    entries,
    indices,
    nonempty,
    only_if,
    shapes,
    within,
)
from safetensorops._guards.operators.contracts.rules import ARGUMENT_RANGE
from safetensorops._guards.operators.grid_sample import check_grid
from safetensorops._guards.operators.pool_backward import check_misses
from safetensorops._guards.operators.pool_calls import check_fractional_kernel
from safetensorops._hooks.triggers import given, holds_beyond_plane
from safetensorops._operators.integers import INT32_MAX, INT64_MAX


@by_relations()
def _has_a_gradient(grad_output: Tensor) -> bool:
    return grad_output.numel() > 0


def _same_planes(dims: int) -> tuple[Clause, ...]:
    """The gradient has the batch and channels of the input, which has somewhere to put it."""
    planes = "*P" + " _" * dims
    return shapes(self=planes, grad_output=planes), only_if(_has_a_gradient, nonempty("self"))


def _saved_maxima(dims: int, *, low: int = 0) -> tuple[Clause, ...]:
    in_plane = indices("indices", below=lambda self: math.prod(self.shape[-dims:]), low=low)
    return (
        *_same_planes(dims),
        shapes(grad_output="*G", indices="*G"),
        in_plane._replace(when=holds_beyond_plane("indices", "self", dims)),
    )


for _dims in (2, 3):
    contract(f"_adaptive_avg_pool{_dims}d_backward avg_pool{_dims}d_backward", *_same_planes(_dims))
    contract(f"adaptive_max_pool{_dims}d_backward", *_saved_maxima(_dims))
    contract(f"max_pool{_dims}d_with_indices_backward", check_misses, *_saved_maxima(_dims, low=-1))  # -1 is skipped
    contract(
        f"fractional_max_pool{_dims}d_backward",
        *_saved_maxima(_dims),
        entries("output_size", _dims),
        contiguous("indices"),
    )
contract("adaptive_max_pool3d_backward", contiguous("indices"))
contract("fractional_max_pool2d fractional_max_pool3d", check_fractional_kernel, within("output_size", 0))
contract("_pad_enum", within("pad", -INT32_MAX, INT32_MAX))
contract("adaptive_avg_pool3d.out", only_if(lambda self: self.is_quantized, entries("output_size", 3)))
contract("adaptive_avg_pool3d_backward", *_same_planes(3))


@clause(ARGUMENT_RANGE)
def _reflection_fits(self: Tensor, padding: tuple[int, ...]) -> Fault | None:
    for size, *amounts in zip(reversed(self.shape), padding[::2], padding[1::2], strict=False):
        if max(amounts) >= size > 0 and self.dim() > 1:
            message = f"padding is {padding}, but an axis of {size} elements can be reflected by at most {size - 1}"
            return Fault(message, error=UnsafeIndexError)
    return None


for _dims in (1, 2, 3):
    _padded = (*_same_planes(_dims), entries("padding", 2 * _dims), within("padding", -INT32_MAX, INT32_MAX))
    contract(f"reflection_pad{_dims}d_backward", *_padded, _reflection_fits)
    contract(f"replication_pad{_dims}d_backward", *_padded)

_SAMPLED_IMAGES = shapes(input="N C _ _", grid="N H W 2", grad_output="N C H W")
contract("grid_sampler grid_sampler_2d", check_grid)
contract("grid_sampler_2d_backward", check_grid, _SAMPLED_IMAGES)
contract("_grid_sampler_2d_cpu_fallback_backward", _SAMPLED_IMAGES)
contract("grid_sampler_3d_backward", shapes(input="N C _ _ _", grid="N D H W 3", grad_output="N C D H W"))


def _scales_fit(radius: int) -> Clause:
    @clause(ARGUMENT_RANGE)
    def check(self: Tensor, output_size: Any, align_corners: bool, scales_h: Any = None, scales_w: Any = None) -> Any:
        """The filter of the last output pixel must begin inside the image."""
        for size, wanted, scale in zip(self.shape[2:], output_size, (scales_h, scales_w), strict=False):
            is_used = not align_corners and scale is not None and scale > 0 and wanted != size
            if is_used and (wanted - 0.5) / scale - radius * max(1 / scale, 1) + 0.5 >= size:
                return f"{size} pixels at a scale of {scale} do not make {wanted}"
        return None

    return check


for _filter, _radius in {"bilinear": 1, "bicubic": 2, "lanczos": 3}.items():
    contract(f"_upsample_{_filter}2d_aa.default _upsample_{_filter}2d_aa.out", _scales_fit(_radius))


@clause(ARGUMENT_RANGE)
@by_relations()
def _positions_fit_64_bits(
    output_size: Any, scales: Any = None, scales_d: Any = None, scales_h: Any = None, scales_w: Any = None
) -> str | None:
    given_scales = (scales_d, scales_h, scales_w if scales is None else scales)
    for wanted, scale in zip(reversed(output_size), reversed(given_scales), strict=False):
        if scale is not None and scale > 0 and wanted > 1 and (wanted - 1) / scale > INT64_MAX:
            return f"at a scale of {scale}, pixel {wanted - 1} comes from a position that overflows 64 bits"
    return None


contract(
    " ".join(
        f"{name}{dims}d.{overload}"
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for dims in (1, 2, 3)
        for overload in ("default", "out")
    ),
    _positions_fit_64_bits,
    when=given("scales", "scales_d", "scales_h", "scales_w"),
)
