"""Quantized convolutions, checked where their weights are packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.integers import as_integers
from safetensorops._checking.rule import Rule
from safetensorops._compat import kernels
from safetensorops._compat.tensors import is_real

QUANTIZED_CONV = Rule(
    "quantized-conv",
    summary="A quantized convolution has a stride, dilation or kernel size below one.",
    explanation="The fbgemm and qnnpack engines divide by the stride without checking it, and compute garbage or "
    "crash for an empty window.",
    remedy="give a positive stride, dilation and kernel size",
)


@QUANTIZED_CONV.before(*kernels.PACK_CONVOLUTION)
def check_convolution(weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any) -> None:
    strides, dilations = as_integers(stride), as_integers(dilation)
    if not is_real(weight) or not strides or not dilations:
        return
    kernel_size = tuple(weight.shape[2:])
    keeps_32_bits = torch.backends.quantized.engine in ("fbgemm", "qnnpack")
    if any(step <= 0 or (keeps_32_bits and step % (1 << 32) == 0) for step in strides):
        QUANTIZED_CONV.report(f"stride is {strides}")
    elif 0 in kernel_size:
        QUANTIZED_CONV.report(f"kernel_size is {kernel_size}")
    elif any(step <= 0 and size > 1 for step, size in zip(reversed(dilations), reversed(kernel_size), strict=False)):
        QUANTIZED_CONV.report(f"dilation is {dilations}")


@QUANTIZED_CONV.before(*kernels.PACK_TRANSPOSED_CONVOLUTION)
def check_transposed_convolution(
    weight: Tensor, bias: Any, stride: Any, padding: Any, output_padding: Any, dilation: Any, groups: Any
) -> None:
    check_convolution(weight, bias, stride, padding, dilation, groups)
