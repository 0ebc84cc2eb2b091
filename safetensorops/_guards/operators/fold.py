"""fold and unfold with windows whose arithmetic wraps round."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from safetensorops._checking.integers import INT32_MAX, INT64_MAX
from safetensorops._checking.rule import Rule
from safetensorops._compat import kernels
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.operators.windows import Window, per_axis, windows_of
from safetensorops._hooks.positional import Trigger, outside

FOLD_OVERFLOW = Rule(
    "fold-overflow",
    summary="The window of fold or unfold is so large that torch's size check wraps round.",
    explanation="Torch counts the patches in 32 bits when it checks them, and in 64 when it copies them. The call "
    "then returns unwritten memory, reads past its input, or never ends.",
    remedy="give a kernel size, dilation and padding of the order of the image",
)

_ORDINARY = 1 << 14  # no product or sum of these comes near 32 bits


def _huge_window(start: int) -> Trigger:
    return (
        outside(start, "kernel_size", 0, _ORDINARY)
        | outside(start + 1, "dilation", 0, _ORDINARY)
        | outside(start + 2, "padding", 0, _ORDINARY)
        | outside(start + 3, "stride", 0, INT32_MAX)
    )


@FOLD_OVERFLOW.before(kernels.UNFOLD, when=_huge_window(1))
def check_unfold(input: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any, **_: Any) -> None:
    windows = windows_of(2, kernel_size, stride, padding, dilation)
    if storage_of(input) is None or input.dim() < 3 or not _make_sense(windows):
        return
    rows = input.size(-3) * math.prod(window.kernel_size for window in windows)
    if fault := _wrapped_axis(input.shape[-2:], windows):
        FOLD_OVERFLOW.report(fault)
    elif rows > INT64_MAX:
        FOLD_OVERFLOW.report(f"a patch of kernel_size={kernel_size!r} has {rows} elements, which overflows 64 bits")


@FOLD_OVERFLOW.before(kernels.FOLD, when=_huge_window(2) | outside(1, "output_size", 0, INT32_MAX // 2))
def check_fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any, **_: Any
) -> None:
    sizes, windows = per_axis(output_size, 2), windows_of(2, kernel_size, stride, padding, dilation)
    if storage_of(input) is None or input.dim() < 2 or sizes is None or not _make_sense(windows):
        return
    counts = [window.positions(size) for size, window in zip(sizes, windows, strict=True)]
    if fault := _wrapped_axis(sizes, windows):
        FOLD_OVERFLOW.report(fault)
    elif max(counts) > INT32_MAX and math.prod(counts) != input.size(-1):
        FOLD_OVERFLOW.report(f"these sizes make {counts[0]} x {counts[1]} patches, but the input has {input.size(-1)}")


def _make_sense(windows: Sequence[Window]) -> bool:
    return bool(windows) and not any(window.nonsense for window in windows)


def _wrapped_axis(sizes: Sequence[int], windows: Sequence[Window]) -> str | None:
    for size, window in zip(sizes, windows, strict=True):
        if size + 2 * window.padding > INT64_MAX:
            return f"padding {window.padding} on each side of {size} elements overflows 64 bits"
        if fault := window.overflow(size):
            return fault
    return None
