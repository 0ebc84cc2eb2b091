"""Quantized convolutions, checked where their weights are packed."""

from __future__ import annotations

import torch
from torch import Tensor

from safetensorops._checking.rule import PASS_UNCACHED, Rule, Verdict
from safetensorops._guards.operators.contracts.clauses import condition
from safetensorops._guards.operators.windows import Sizes

QUANTIZED_CONV = Rule(
    "quantized-conv",
    summary="A quantized convolution has a stride, dilation or kernel size below one.",
    explanation="The fbgemm and qnnpack engines divide by the stride without checking it, and compute garbage or "
    "crash for an empty window.",
    remedy="give a positive stride, dilation and kernel size",
)


@condition(QUANTIZED_CONV)
def check_window(weight: Tensor, stride: Sizes, dilation: Sizes) -> Verdict:
    if not stride or not dilation:
        return None
    kernel_size, is_zero_in_32_bits = tuple(weight.shape[2:]), any(step % (1 << 32) == 0 for step in stride)
    if min(stride) <= 0 or (is_zero_in_32_bits and torch.backends.quantized.engine in ("fbgemm", "qnnpack", "x86")):
        return f"stride is {stride}"
    if 0 in kernel_size:
        return f"kernel_size is {kernel_size}"
    if any(step <= 0 and size > 1 for step, size in zip(reversed(dilation), reversed(kernel_size), strict=False)):
        return f"dilation is {dilation}"
    return PASS_UNCACHED if is_zero_in_32_bits else None
