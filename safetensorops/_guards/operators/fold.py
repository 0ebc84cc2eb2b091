"""fold and unfold with windows whose arithmetic wraps round."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._guards.operators.windows import Sizes, Window, per_axis, windows_of
from safetensorops._operators.integers import INT32_MAX, INT64_MAX

FOLD_OVERFLOW = Rule(
    "fold-overflow",
    summary="The window of fold or unfold is so large that torch's size check wraps round.",
    explanation="Torch counts the patches in 32 bits when it checks them, and in 64 when it copies them. The call "
    "then returns unwritten memory, reads past its input, or never ends.",
    remedy="give a kernel size, dilation and padding of the order of the image",
)


@FOLD_OVERFLOW.requires("aten::im2col")
def check_unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> str | None:
    windows = windows_of(2, kernel_size, stride, padding, dilation)
    if input.dim() < 3 or not _make_sense(windows):
        return None
    if (rows := input.size(-3) * math.prod(window.kernel_size for window in windows)) > INT64_MAX:
        return f"a patch of kernel_size={kernel_size} has {rows} elements, which overflows 64 bits"
    return _wrapped_axis(input.shape[-2:], windows)


@FOLD_OVERFLOW.requires("aten::col2im")
def check_fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> str | None:
    sizes, windows = per_axis(output_size, 2), windows_of(2, kernel_size, stride, padding, dilation)
    if input.dim() < 2 or not sizes or not _make_sense(windows):
        return None
    if fault := _wrapped_axis(sizes, windows):
        return fault
    counts = [window.positions(size) for size, window in zip(sizes, windows, strict=True)]
    if max(counts) > INT32_MAX and math.prod(counts) != input.size(-1):
        return f"these sizes make {counts[0]} x {counts[1]} patches, but the input has {input.size(-1)}"
    return None


def _make_sense(windows: Sequence[Window]) -> bool:
    return bool(windows) and not any(window.nonsense for window in windows)


def _wrapped_axis(sizes: Sequence[int], windows: Sequence[Window]) -> str | None:
    for size, window in zip(sizes, windows, strict=True):
        if size + 2 * window.padding > INT64_MAX:
            return f"padding {window.padding} on each side of {size} elements overflows 64 bits"
        if fault := window.overflow(size):
            return fault
    return None
