"""Pooling at the call. tests/test_pool_windows.py adds random arguments."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.cases import holds, lookalike, refused, rejected, repaired

HAS_ONEDNN = torch.backends.mkldnn.is_available()
HAS_QNNPACK = "qnnpack" in torch.backends.quantized.supported_engines


def ones(*size, grad=False):
    return torch.ones(1, 1, *size, requires_grad=grad)


def quantized(x):
    return torch.quantize_per_tensor(x, 1.0, 0, torch.quint8)


@refused("pool-window")
def extent_wraps_in_32_bits():
    assert not F.max_pool2d(ones(4, 4), kernel_size=5, stride=1, dilation=1 << 30).numel(), "the window does not fit"


@refused("pool-window")
def extent_wraps_in_64_bits_after_construction():
    layer = nn.MaxPool1d(9)
    layer.dilation = 1 << 61
    assert not layer(ones(20)).numel(), "the window does not fit"


@refused("pool-window", hangs=True)
def giant_window_that_fits_is_walked_tap_by_tap():
    torch.max_pool1d(ones(8), 1 << 44, 1 << 44, 1 << 43)


@refused("pool-window", needs=HAS_ONEDNN)
def onednn_kernel_of_zero():
    assert (F.max_pool3d(ones(2, 2, 2).to_mkldnn(), 0, 1).to_dense() == 1).all()


@refused("pool-window", needs=HAS_ONEDNN)
def onednn_window_wholly_in_the_padding():
    assert (F.max_pool2d(ones(4, 4).to_mkldnn(), 2, 1, 2).to_dense() == 1).all()


@refused("pool-window", needs=HAS_ONEDNN)
def onednn_stride_cut_to_zero():
    F.max_pool2d(ones(4, 4).to_mkldnn(), 2, 1 << 32)


@refused("pool-window")
def quantized_average_of_nothing():
    assert (F.avg_pool2d(quantized(ones(4, 4)), -1, 1).dequantize() == 1).all()


@refused("pool-window")
def quantized_divisor_wraps():
    assert F.avg_pool2d(quantized(ones(4, 4)), 1 << 16, padding=1 << 15).dequantize().max() <= 1


@repaired("pool-window", latent=True)
def quantized_tuples_of_one():
    try:
        holds(F.max_pool2d(quantized(ones(4, 4)), (2,), 2, (0,), (1,)).dequantize(), ones(2, 2))
    except RuntimeError as error:
        raise AssertionError("the second entries were garbage") from error


@refused("pool-window", needs=HAS_QNNPACK)
def qnnpack_output_size_of_zero():
    torch.backends.quantized.engine = "qnnpack"
    F.adaptive_avg_pool1d(quantized(ones(4)), 0)


@refused("pool-window")
def fractional_kernel_of_zero():
    assert F.fractional_max_pool2d(ones(5, 5), 0, output_size=2).isfinite().all()


@lookalike("pool-window")
def huge_sizes_that_work():
    x = torch.arange(16.0).view(1, 1, 4, 4)
    holds(F.max_pool2d(x, 2**31 - 1, ceil_mode=True), [[[[15]]]])
    holds(F.avg_pool2d(x, 1 << 16, ceil_mode=True), [[[[7.5]]]])
    holds(F.max_pool1d(x[0], 1, 1 << 40, dilation=1 << 50), [[[0], [4], [8], [12]]])
    assert F.adaptive_avg_pool2d(quantized(x), 0).numel() == 0
    assert F.max_pool2d(x.to("meta"), (2,), dilation=(2,)).shape == (1, 1, 1, 1)


@lookalike("pool-window")
def dense_kernels_speak_for_themselves():
    rejected(lambda: F.max_pool2d(ones(4, 4), 0))
    rejected(lambda: F.avg_pool3d(ones(4, 4, 4), 2, -1))


@refused("pool-empty-window")
def dilated_window_on_a_map_of_one_row():
    x = ones(1, 300_000, grad=True)
    F.max_pool2d(x, (2, 1), 1, (1, 0), (2, 1)).sum().backward()
    assert not x.grad.any(), "no window saw the input"


@refused("pool-empty-window")
def gradient_lands_in_the_next_channel():
    x = torch.ones(1, 64, 1, requires_grad=True)
    values, _ = nn.MaxPool1d(2, 1, 1, 2, return_indices=True)(x)
    assert not torch.autograd.grad(values.sum(), x)[0].any(), "no window saw the input"


@refused("pool-empty-window")
def gradients_per_sample():
    gradient = torch.func.grad(lambda x: F.max_pool2d(x, (2, 1), 1, (1, 0), (2, 1)).sum())
    assert not torch.vmap(gradient)(torch.ones(2, 1, 1, 300_000)).any(), "no window saw the input"


@refused("pool-empty-window")
def backward_from_outside_vmap():
    x = torch.ones(2, 1, 1, 300_000, requires_grad=True)
    torch.vmap(nn.MaxPool2d((2, 1), 1, (1, 0), (2, 1)))(x).sum().backward()
    assert not x.grad.any(), "no window saw the input"


@lookalike("pool-empty-window", "pool-indices")
def dilated_windows_under_transforms():
    assert torch.vmap(nn.MaxPool1d(2, 1, 1, 2))(torch.ones(2, 1, 1)).isneginf().all()
    gradient = torch.func.grad(lambda x: F.max_pool1d(x, 2, 1, 1, 2, return_indices=True)[0].sum())
    holds(torch.vmap(gradient)(torch.ones(1, 1, 2)), [[[1, 1]]])


@lookalike("pool-empty-window")
def missed_window_that_backward_never_reaches():
    x = ones(1, grad=True)
    assert F.max_pool1d(x, 2, 1, 1, 2).isneginf().all()
    F.max_pool1d(x.expand(1, 1, 2), 2, 1, 1, 2).sum().backward()
    holds(x.grad, [[[2]]])


@refused("pool-indices")
def indices_edited_through_data():
    values, indices = F.adaptive_max_pool2d(ones(4, 4, grad=True), 2, return_indices=True)
    indices.data.add_(1 << 40)
    values.sum().backward()


@lookalike("pool-indices")
def indices_used_to_unpool():
    x = torch.arange(16.0).view(1, 1, 4, 4).requires_grad_()
    F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2).sum().backward()
    assert x.grad.sum() == 4
