"""torchvision's operators on regions of interest, and its deformable convolution."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._compat.private import optional_targets

_ALIGN, _POOL = ("roi_align", "ps_roi_align"), ("roi_pool", "ps_roi_pool")
_INT32_MAX = 2**31 - 1  # the kernels count in int


def _forward(*names: str) -> list[str]:
    return [*optional_targets(*(f"torchvision::{name}" for name in names))]


def _backward(*names: str) -> list[str]:
    return _forward(*(f"_{name}_backward" for name in names))


def _holds_boxes(rois: Tensor) -> bool:
    return rois.layout == torch.strided and rois.is_floating_point() and rois.shape[1:] == (5,) and len(rois) > 0


BOXES = Rule(
    "torchvision/boxes",
    summary="A box names an image outside the batch, or cannot be sampled.",
    explanation="The kernels use the first column of each box as an address, unchecked, so that the id of an image in"
    " its data set reads and writes far outside the features. The align kernels do the same with a "
    "position that is NaN, and count the samples of a huge box in 32 bits.",
    remedy="give finite boxes, each led by the position of its image in the batch; look for where a model diverged",
)

SHAPES = Rule(
    "torchvision/shapes",
    summary="The tensors and sizes of one of torchvision's operators do not fit one another.",
    explanation="The kernels divide by output sizes and strides, read five numbers for each box, and sample from "
    "images without pixels. Their backward operators trust every shape.",
    remedy="give boxes of shape (K, 5) and positive sizes; to backward, pass what forward took and returned",
)

OFFSETS = Rule(
    "torchvision/offsets",
    summary="A deformable convolution is given an offset that is NaN.",
    explanation="The kernel skips positions outside the image, but NaN passes that test, and is then used as an "
    "address.",
    remedy="clean the offsets with nan_to_num(), and look for the place where they diverged",
)

_boxes = partial(BOXES.requires, reads_values=True, any_layout=True)
_shapes = partial(SHAPES.requires, any_layout=True)
_offsets = partial(OFFSETS.requires, reads_values=True, any_layout=True)


@_boxes(*_forward(*_ALIGN, *_POOL), *_backward(*_ALIGN, *_POOL))
def check_images(rois: Tensor, input: Tensor | None = None, batch_size: int = 0) -> str | None:
    if not _holds_boxes(rois):
        return None
    images = batch_size if input is None else math.prod(input.shape[:1])
    least, largest = (bound.item() for bound in rois[:, 0].aminmax())
    if least > -1 and largest < images:
        return None
    row = next(row for row, image in enumerate(rois[:, 0].tolist()) if not -1 < image < images)
    return f"box {row} names image {rois[row, 0].item():g}, but the batch has {images}"


@_boxes(*_forward(*_ALIGN), *_backward(*_ALIGN))
def check_corners(
    rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int
) -> str | None:
    if not _holds_boxes(rois):
        return None
    least, largest = (bound.item() for bound in rois.aminmax())
    side = (largest - least) * abs(spatial_scale) + max(pooled_height, pooled_width)
    if side * side <= _INT32_MAX:  # which NaN is not
        return None
    for row, (_, *corners) in enumerate(rois.tolist()):
        left, top, right, bottom = (corner * spatial_scale for corner in corners)
        if not all(map(math.isfinite, (left, top, right, bottom))):
            return f"box {row} is {corners} at a scale of {spatial_scale}, which is not finite"
        if sampling_ratio <= 0 and max(right - left, pooled_width) * max(bottom - top, pooled_height) > _INT32_MAX:
            return f"box {row} is {corners}, and has more samples than 32 bits can count"
    return None


@_shapes(*_forward(*_ALIGN, *_POOL, "qroi_align"))
def check_features(
    input: Tensor, rois: Tensor, pooled_height: int, pooled_width: int, sampling_ratio: int = 0
) -> str | None:
    return _region_fault(input.shape, rois, pooled_height, pooled_width, sampling_ratio)


def _region_fault(features: tuple[int, ...], rois: Tensor, height: int, width: int, samples: int) -> str | None:
    if 0 in rois.shape[:1] or 0 in (height, width):
        return None
    if rois.shape[1:] != (5,):
        return f"rois is {tuple(rois.shape)}, but must have five columns"
    if any(size <= 0 for size in features[2:]):
        return f"the features are {tuple(features)}, but must be a batch of images with pixels"
    if height * width * max(samples, 1) ** 2 > _INT32_MAX:
        return f"the output size is {(height, width)} and sampling_ratio is {samples}"
    return None


@_shapes(*_forward("ps_roi_align", "ps_roi_pool"))
def check_bins(pooled_height: int, pooled_width: int) -> str | None:
    return _bin_fault(pooled_height, pooled_width)


def _bin_fault(height: int, width: int) -> str | None:
    return None if min(height, width) > 0 else f"the output size is {(height, width)}, but must be positive"


@_shapes(*_backward(*_ALIGN, *_POOL))
def check_gradient(
    grad: Tensor,
    rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int = 0,
    argmax: Tensor | None = None,
    channel_mapping: Tensor | None = None,
) -> str | None:
    if not grad.numel():
        return None
    features, size = (batch_size, channels, height, width), (pooled_height, pooled_width)
    if fault := _bin_fault(*size) or _region_fault(features, rois, *size, sampling_ratio):
        return fault
    planes = channels if channel_mapping is None else channels // (pooled_height * pooled_width)
    result = (len(rois), planes, pooled_height, pooled_width)
    for name, tensor in {"grad": grad, "argmax": argmax, "channel_mapping": channel_mapping}.items():
        if tensor is not None and tensor.shape != result:
            return f"{name} is {tuple(tensor.shape)}, but the result of forward is {result}"
        if tensor is not None and name != "grad" and not tensor.is_contiguous():
            return f"{name} has strides {tensor.stride()}, which the kernel ignores"
    return None


@_boxes(*_backward("roi_pool", "ps_roi_align", "ps_roi_pool"))
def check_saved_indices(
    channels: int, height: int, width: int, argmax: Tensor | None = None, channel_mapping: Tensor | None = None
) -> str | None:
    saved = ("argmax", argmax, range(-1, height * width)), ("channel_mapping", channel_mapping, range(channels))
    for name, tensor, allowed in saved:
        if tensor is not None and tensor.dtype == torch.int32 and tensor.numel():
            for bound in map(int, tensor.aminmax()):
                if bound not in allowed:
                    return f"{name} holds {bound}, but must be at least {allowed.start} and below {allowed.stop}"
    return None


_DEFORM = *_forward("deform_conv2d"), *_backward("deform_conv2d")


@_shapes(*_DEFORM)
def check_steps(stride_h: int, stride_w: int, groups: int, offset_groups: int) -> str | None:
    if min(stride_h, stride_w, groups, offset_groups) <= 0:
        return f"stride {(stride_h, stride_w)}, groups {groups} and offset_groups {offset_groups} must be positive"
    return None


@_shapes(*_backward("deform_conv2d"))
def check_deformed_gradient(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, offset_groups: int, use_mask: bool
) -> str | None:
    if any(each.dim() != 4 for each in (grad, input, weight, offset)):
        return "grad, input, weight and offset must have four dimensions"
    taps = offset_groups * weight.size(2) * weight.size(3)
    planes = {"grad": (grad, len(weight)), "offset": (offset, 2 * taps)} | ({"mask": (mask, taps)} if use_mask else {})
    for name, (tensor, count) in planes.items():
        if tensor.shape != (needed := (len(input), count, *grad.shape[2:])):
            return f"{name} is {tuple(tensor.shape)}, but must be {needed}"
    return None


@_offsets(*_DEFORM)
def check_offsets(offset: Tensor) -> str | None:
    if offset.layout != torch.strided or not offset.is_floating_point() or not offset.numel():
        return None
    if not math.isnan(offset.max().item()):
        return None
    return f"offset{offset.isnan().nonzero()[0].tolist()} is nan"
