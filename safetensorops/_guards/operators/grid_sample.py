"""Backward of grid_sample at positions that are not numbers."""

from __future__ import annotations

import torch
from torch import Tensor

from safetensorops._checking.backward import is_backward
from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import PASS_UNCACHED, Fault, Rule, Verdict
from safetensorops._checking.scanning import can_scan, entry, first
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._guards.operators.contracts.clauses import condition
from safetensorops._operators.call import Call

NONFINITE_GRID = Rule(
    "nonfinite-grid",
    summary="Backward passes through a grid_sample whose grid holds NaN.",
    explanation="With border or reflection padding, the bilinear CPU kernel for images assumes that every position "
    "has been brought inside the image. NaN never is, and backward uses it as an address.",
    remedy="clean the grid with nan_to_num(), or use padding_mode='zeros'; look for the place where it diverged",
)

_BILINEAR = 0
_ZEROS, _BORDER = 0, 1
_ORDINARY = 1e9  # a position that stays finite when it is scaled to pixels


@condition(NONFINITE_GRID)
@by_relations()
def check_grid(
    call: Call, /, input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Verdict:
    if interpolation_mode != _BILINEAR or padding_mode == _ZEROS or not (grid.is_cpu and grid.is_floating_point()):
        return None
    if input.dim() != 4 or grid.shape[3:] != (2,) or not (input.numel() and grid.numel()):
        return PASS_AT_THESE_SIZES
    if not (is_backward(call) or input.requires_grad or grid.requires_grad):
        return None
    if (is_backward(call) or torch.is_grad_enabled()) and can_scan(grid):
        with no_modes_no_grad():
            if (stray := _lost_position(input, grid, padding_mode, align_corners)) is not None:
                return Fault(f"in forward, {entry('grid', grid, stray)}", in_backward=True)
    return PASS_UNCACHED


def _lost_position(input: Tensor, grid: Tensor, padding_mode: int, align_corners: bool) -> tuple[int, ...] | None:
    least, largest = grid.aminmax()
    if least.item() > -_ORDINARY and largest.item() < _ORDINARY:
        return None
    halves = [(input.size(dim) - align_corners) / 2 for dim in (3, 2)]
    pixels = grid * torch.tensor(halves, dtype=grid.dtype, device="cpu")
    # Clamping to the border copes with infinity. Reflection turns it into NaN, unless there is only one pixel.
    if padding_mode == _BORDER:
        return first(pixels.isnan())
    return first(~pixels.isfinite() & torch.tensor(halves, device="cpu").bool())
