"""The kernels beneath convolution and linear layers."""

from __future__ import annotations

import torch
from torch import Tensor

from safetensorops._compat.tensors import is_dense
from safetensorops._guards.operators.contracts.clauses import (
    contiguous,
    contract,
    entries,
    only_if,
    shapes,
    within,
)
from safetensorops._guards.operators.convolution import check_window
from safetensorops._guards.operators.windows import for_axes
from safetensorops._operators.integers import INT32_MAX


def _has_kernel_axes(weight: Tensor) -> bool:
    return weight.dim() > 2


def _is_not_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or not tensor.is_contiguous(memory_format=torch.channels_last)


for _dims, _operators in {
    2: "slow_conv_transpose2d _slow_conv2d_backward",
    3: "slow_conv_transpose3d slow_conv3d slow_conv3d_forward",
}.items():
    contract(
        _operators,
        entries("kernel_size stride padding", _dims),
        only_if(_has_kernel_axes, shapes(weight="_ _ *kernel_size")),
    )

contract("slow_conv_transpose2d slow_conv_transpose3d _slow_conv2d_backward", within("padding", -INT32_MAX, INT32_MAX))
contract("slow_conv_transpose2d", shapes(weight="_ _ _ _"))
contract(  # the kernel lays out its result as these are
    "slow_conv_transpose2d.out",
    only_if(lambda out: out.numel() and out.is_contiguous(), contiguous("self weight", test=_is_not_channels_last)),
)
contract("mkldnn_convolution", contiguous("bias"))
contract(
    "_slow_conv2d_backward",
    shapes(self="N _ _ _", grad_output="N _ _ _"),
    contiguous("self", test=is_dense),
    only_if(_has_kernel_axes, shapes(self="_ C _ _", weight="_ C _ _")),
)
contract(" ".join(for_axes("conv{}d", "conv_transpose{}d")) + " convolution _convolution", check_window)
contract("convolution_backward", check_window, shapes(input="N ...", grad_output="N ..."))
contract("_convolution_double_backward", shapes(self="N _ ...", gO="N _ ..."))
contract(
    "_nnpack_spatial_convolution",
    shapes(input="_ _ _ _", weight="_ _ _ _"),
    entries("padding stride", 2),
    within("stride", 1),
)
contract("mkldnn_linear", shapes(weight="_ ..."), any_layout=True)
contract(
    "mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight",
    within("groups stride", 1, INT32_MAX),
    within("input_size", 0, INT32_MAX),
    any_layout=True,
)
