"""torchvision's preconditions: on stand-ins with its schemas, and on its kernels where it is installed."""

import importlib.util
import math
import sys
from functools import partial

import pytest
import torch
from torch import ones, tensor

from tests.isolation import isolated

HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
REGIONS = "Tensor rois, float spatial_scale, int pooled_height, int pooled_width"
FEATURES = "int batch_size, int channels, int height, int width"
SCHEMAS = (
    f"roi_align(Tensor input, {REGIONS}, int sampling_ratio, bool aligned) -> Tensor",
    f"ps_roi_align(Tensor input, {REGIONS}, int sampling_ratio) -> (Tensor, Tensor)",
    f"roi_pool(Tensor input, {REGIONS}) -> (Tensor, Tensor)",
    f"ps_roi_pool(Tensor input, {REGIONS}) -> (Tensor, Tensor)",
    f"_roi_align_backward(Tensor grad, {REGIONS}, {FEATURES}, int sampling_ratio, bool aligned) -> Tensor",
    "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, int stride_h, int stride_w, "
    "int pad_h, int pad_w, int dilation_h, int dilation_w, int groups, int offset_groups, bool use_mask) -> Tensor",
)
BOX, NAN = [1, 0, 0, 4, 4], math.nan


def pool(name, box, *options, size=2):
    return name, ones(2, 4, 5, 5), tensor([BOX, box], dtype=torch.float32), 1.0, size, size, *options


def gradient(shape, box=BOX):
    return "_roi_align_backward", ones(shape), tensor([box], dtype=torch.float32), 1.0, 2, 2, 2, 4, 5, 5, 2, False


def deform(offset, stride=1):
    offsets = torch.zeros(1, 8, 2, 2)
    offsets[0, -1, 0, 0] = offset
    operands = ones(1, 1, 3, 3), ones(1, 1, 2, 2), offsets, ones(1), ones(1)
    return "deform_conv2d", *operands, stride, stride, 0, 0, 1, 1, 1, 1, False


HAZARDS = {
    "image id": ("boxes", partial(pool, "roi_align", [581929e2, 0, 0, 4, 4], 2, False)),
    "image id in a pool": ("boxes", partial(pool, "roi_pool", [1e7, 0, 0, 4, 4])),
    "negative image": ("boxes", partial(pool, "ps_roi_pool", [-1e7, 0, 0, 4, 4])),
    "image id in backward": ("boxes", partial(gradient, (1, 4, 2, 2), [1e7, 0, 0, 4, 4])),
    "diverged box": ("boxes", partial(pool, "roi_align", [0, NAN, 0, 4, 4], 2, False)),
    "diverged box by position": ("boxes", partial(pool, "ps_roi_align", [0, NAN, 0, 4, 4], 2)),
    "box of 2**32 samples": ("boxes", partial(pool, "roi_align", [0, 0, 0, 65536, 65536], -1, False)),
    "no output": ("shapes", partial(pool, "ps_roi_pool", BOX, size=0)),
    "gradient of other boxes": ("shapes", partial(gradient, (1 << 20, 4, 2, 2))),
    "no stride": ("shapes", partial(deform, 0.0, stride=0)),
    "diverged offset": ("offsets", partial(deform, NAN)),
}
LOOKALIKES = (
    partial(pool, "roi_align", [0, -50, -50, 900, 900], -1, True),
    partial(pool, "roi_align", [1, 0, 0, 1e9, 1e9], 2, False),
    partial(pool, "roi_align", [1.5, 4, 4, 1, 1], -1, False),
    partial(pool, "roi_pool", [0, NAN, 0, 4, 4]),  # the pools clamp their corners
    lambda: ("roi_align", ones(0, 4, 5, 5), ones(0, 5), 1.0, 2, 2, 2, False),
    partial(pool, "roi_align", BOX, 2, False, size=0),
    partial(gradient, (1, 4, 2, 2)),
    partial(deform, 1e4),
)


def call(*makers):
    """The operators are defined only after the guards have been installed."""
    assert "torchvision" not in sys.modules
    if HAS_TORCHVISION:
        importlib.import_module("torchvision")
    else:
        library = torch.library.Library("torchvision", "DEF")
        for schema in SCHEMAS:
            result = (ones(1), ones(1)) if schema.endswith(")") else ones(1)
            library.impl(library.define(schema), lambda *_, result=result: result, "CPU")
    for make in makers:
        name, *args = make()
        getattr(torch.ops.torchvision, name)(*args)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazard_is_refused(hazard):
    rule, make = HAZARDS[hazard]
    ending = isolated(partial(call, make), {})
    assert (ending.refused_by, ending.bugs) == (f"torchvision/{rule}", ()), ending.detail


@pytest.mark.skipif(not HAS_TORCHVISION, reason="a stand-in does not crash")
@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazard_crashes_unguarded(hazard):
    assert isolated(partial(call, HAZARDS[hazard][1])).outcome == "crash"


def call_lookalikes():
    call(*LOOKALIKES)


@pytest.mark.parametrize("strict", [False, True])
def test_lookalikes_are_left_alone(strict):
    ending = isolated(call_lookalikes, {"strict": strict})
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail
