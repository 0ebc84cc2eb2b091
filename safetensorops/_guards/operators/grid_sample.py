"""Backward of grid_sample at positions that are not numbers."""

from __future__ import annotations

import torch
from torch import Tensor

from safetensorops._checking.backward import has_backward, refuse_backward
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan, entry, first
from safetensorops._compat.tensors import unobserved
from safetensorops._hooks.positional import on_host, outside

NONFINITE_GRID = Rule(
    "nonfinite-grid",
    summary="Backward passes through a grid_sample whose grid holds NaN.",
    explanation="With border or reflection padding, the bilinear CPU kernel for images assumes that every position "
    "has been brought inside the image. NaN never is, and backward uses it as an address.",
    remedy="clean the grid with nan_to_num(), or use padding_mode='zeros'; look for the place where it diverged",
)

_BILINEAR, _BICUBIC = 0, 2
_ZEROS, _BORDER = 0, 1
_ORDINARY = 1e9  # a position that stays finite when it is scaled to pixels


@NONFINITE_GRID.after(
    "torch.grid_sampler",
    "torch.grid_sampler_2d",
    when=outside(3, "padding_mode", _ZEROS, _ZEROS)
    & outside(2, "interpolation_mode", _BILINEAR + 1, _BICUBIC)
    & on_host(1, "grid"),
)
def check_grid(
    result: Tensor, input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> None:
    if interpolation_mode != _BILINEAR or padding_mode == _ZEROS or not has_backward(result):
        return
    if not can_scan(grid) or not grid.is_cpu or grid.dim() != 4 or not result.numel():
        return
    height, width = input.shape[2:]
    with unobserved():
        least, largest = grid.aminmax()
        if least.item() > -_ORDINARY and largest.item() < _ORDINARY:
            return
        halves = [(size - align_corners) / 2 for size in (width, height)]
        pixels = grid * torch.tensor(halves, dtype=grid.dtype, device="cpu")
        # Clamping to the border copes with infinity. Reflection turns it into NaN, unless there is only one pixel.
        if padding_mode == _BORDER:
            is_lost = pixels.isnan()
        else:
            is_lost = ~pixels.isfinite() & torch.tensor(halves, device="cpu").bool()
        if (stray := first(is_lost)) is not None:
            refuse_backward(NONFINITE_GRID, result, f"in forward, {entry('grid', grid, stray)}")
