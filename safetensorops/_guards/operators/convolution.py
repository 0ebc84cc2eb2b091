"""Convolutions with a stride or dilation far beyond the size of their input."""

from __future__ import annotations

import torch
from torch import Tensor

from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import PASS_UNCACHED, Repair, Rule, Verdict
from safetensorops._guards.operators.contracts.clauses import condition
from safetensorops._guards.operators.windows import Sizes, Window, per_axis, windows_of
from safetensorops._operators.call import Call
from safetensorops._operators.integers import INT32_MAX, INT64_MAX

CONV_WINDOW = Rule(
    "conv-window",
    summary="A convolution has a stride or dilation far beyond the size of its input.",
    explanation="Torch works out the size of the output in 64 bits, and goes on with whatever that wraps round to. "
    "oneDNN fills a table that grows with the square of the stride, and crashes or never ends. Where the window "
    "stops only once, the guard passes a shorter stride that gives the same result.",
    remedy="give a stride and dilation of the order of the input",
)

_LONG_STRIDE = 1 << 15  # oneDNN's table takes 16 GiB


@condition(CONV_WINDOW)
@by_relations()
def check_window(
    call: Call,
    /,
    input: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool = False,
    output_padding: Sizes = (0,),
    output_mask: tuple[bool, ...] = (False,),
) -> Verdict:
    dims, transposed = weight.dim() - 2, transposed or "transpose" in call.operator
    if not 0 < dims < input.dim() or not input.numel() or (isinstance(padding, str) and padding != "valid"):
        return None
    windows = windows_of(dims, weight.shape[2:], stride, (0,) if isinstance(padding, str) else padding, dilation)
    if not windows or any(window.nonsense for window in windows):
        return None
    for size, window in zip(input.shape[-dims:], windows, strict=True):
        if (span := window.extent + ((size - 1) * window.stride if transposed else 0)) > INT64_MAX:
            return f"the window ({window}) spans {span} elements, which overflows 64 bits"
    if all(max(window.stride, window.dilation) < _LONG_STRIDE for window in windows):
        return None  # nor could any other sizes below 2**31 make it overflow

    # oneDNN builds its table for the last axis, in a transposed convolution or for the gradient of the input.
    last = windows[-1]
    if not (input.is_cpu and _LONG_STRIDE <= last.stride <= INT32_MAX and per_axis(output_padding, dims)):
        return PASS_AT_THESE_SIZES
    if not (transposed or output_mask[0] or (input.requires_grad and torch.is_grad_enabled())):
        return PASS_UNCACHED
    enough = _stride_for_one_stop(input.size(-1), last, transposed, output_padding[-1])
    if enough is None or enough >= last.stride:
        return PASS_AT_THESE_SIZES
    strides = (*(window.stride for window in windows[:-1]), enough)
    return Repair(f"the window ({last}) stops only once, so a stride of {enough} is used", {"stride": strides})


def _stride_for_one_stop(size: int, window: Window, transposed: bool, output_padding: int) -> int | None:
    """A stride at and beyond which the result no longer depends on the stride, if there is one."""
    if not transposed:
        return size + 2 * window.padding
    return window.extent + output_padding if size == 1 else None
