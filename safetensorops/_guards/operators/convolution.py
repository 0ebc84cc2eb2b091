"""Convolutions with a stride or dilation far beyond the size of their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.integers import INT32_MAX, INT64_MAX
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.operators.windows import Window, per_axis, windows_of
from safetensorops._hooks.positional import outside

CONV_WINDOW = Rule(
    "conv-window",
    summary="A convolution has a stride or dilation far beyond the size of its input.",
    explanation="Torch works out the size of the output in 64 bits, and goes on with whatever that wraps round to. "
    "oneDNN fills a table that grows with the square of the stride, and crashes or never ends. Where the window "
    "stops only once, the guard passes a shorter stride that gives the same result.",
    remedy="give a stride and dilation of the order of the input",
)

_LONG_STRIDE = 1 << 15  # oneDNN's table takes 16 GiB
_STRIDE = 3  # its position in every convolution
_HUGE_STRIDE = outside(_STRIDE, "stride", 0, _LONG_STRIDE - 1)

_PLAIN = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_GENERAL = ("input", "weight", "bias", "stride", "padding", "dilation", "transposed", "output_padding", "groups")


def _guard(targets: Sequence[str], parameters: tuple[str, ...], **implied: Any) -> None:
    @CONV_WINDOW.before(*targets, when=_HUGE_STRIDE | outside(parameters.index("dilation"), "dilation", 0, INT32_MAX))
    def check_convolution(*args: Any, **kwargs: Any) -> Followup | None:
        strides = _judge(**{**dict(zip(parameters, args, strict=False)), **kwargs, **implied})
        if strides is None:
            return None
        if len(args) > _STRIDE:
            return Followup(args=(*args[:_STRIDE], strides, *args[_STRIDE + 1 :]))
        return Followup(kwargs={**kwargs, "stride": strides})


def _judge(
    input: Any = None,
    weight: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    transposed: Any = False,
    output_padding: Any = 0,
    **_: Any,
) -> tuple[int, ...] | None:
    """Object to an overflow, or return the strides to use in place of the given ones."""
    if storage_of(input) is None or storage_of(weight) is None or not 0 < weight.dim() - 2 < input.dim():
        return None
    dims = weight.dim() - 2
    is_valid_only = isinstance(padding, str) and padding == "valid"
    windows = windows_of(dims, weight.shape[2:], stride, 0 if is_valid_only else padding, dilation)
    extra = per_axis(output_padding, dims)
    if not windows or any(window.nonsense for window in windows) or not input.numel():
        return None
    for size, window in zip(input.shape[-dims:], windows, strict=True):
        span = window.extent + ((size - 1) * window.stride if transposed else 0)
        if span > INT64_MAX:
            CONV_WINDOW.report(f"the window ({window}) spans {span} elements, which overflows 64 bits")
            return None
    if extra is None or not _may_build_table(input, windows[-1], transposed):
        return None
    enough = _stride_for_one_stop(input.size(-1), windows[-1], transposed, extra[-1])
    if enough is None or enough >= windows[-1].stride:
        return None
    CONV_WINDOW.repaired(f"the window ({windows[-1]}) stops only once, so a stride of {enough} is used")
    return (*(window.stride for window in windows[:-1]), enough)


def _may_build_table(input: Tensor, last: Window, transposed: bool) -> bool:
    """oneDNN does so for the last axis, in a transposed convolution or for the gradient of the input."""
    runs_transposed = transposed or (input.requires_grad and torch.is_grad_enabled())
    return input.is_cpu and runs_transposed and _LONG_STRIDE <= last.stride <= INT32_MAX


def _stride_for_one_stop(size: int, window: Window, transposed: bool, output_padding: int) -> int | None:
    """A stride at and beyond which the result no longer depends on the stride, if there is one."""
    if not transposed:
        return size + 2 * window.padding
    return window.extent + output_padding if size == 1 else None


_guard([f"torch.conv{dims}d" for dims in (1, 2, 3)], _PLAIN)
_guard([f"torch.conv_transpose{dims}d" for dims in (1, 2, 3)], _TRANSPOSED, transposed=True)
_guard(["torch.convolution"], _GENERAL)
