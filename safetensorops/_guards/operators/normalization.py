"""Normalisation kernels that take the number of channels from one tensor and assume it of the others."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.backward import refuse_backward
from safetensorops._checking.integers import as_integer
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import kernels
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import UnsafeValueError
from safetensorops._hooks.positional import count_differs, is_empty, outside

WEIGHT_NORM_SHAPES = Rule(
    "weight-norm-shapes",
    summary="Weight normalisation does not have one gain for each slice of the weight.",
    explanation="The fused kernel reads one gain for each slice, however many there are, and divides by the "
    "number of slices.",
    remedy="after changing the shape of a weight, remove weight_norm and apply it again",
)

BATCH_NORM_SHAPES = Rule(
    "batch-norm-shapes",
    summary="A low-level batch norm has too few statistics or parameters for the channels of its input.",
    explanation="torch.batch_norm checks their sizes, but the functions beneath it do not. They read and write one "
    "entry for each channel, and in evaluation mode they use running statistics even if none were given.",
    remedy="give one entry for each channel, or call torch.nn.functional.batch_norm",
)


@WEIGHT_NORM_SHAPES.before(
    *kernels.WEIGHT_NORM, when=count_differs((1, "g"), (0, "v"), 0) | is_empty(0, "v") | outside(2, "dim", 0, 0)
)
def check_gains(v: Tensor, g: Tensor, dim: Any = 0) -> Followup | None:
    axis = as_integer(dim)
    if storage_of(v) is None or storage_of(g) is None or axis is None or not v.dim() or axis not in (0, v.dim() - 1):
        return None  # along other dimensions torch uses ordinary ops, which broadcast
    slices = v.size(axis)
    if slices == 0 and v.is_cpu:
        WEIGHT_NORM_SHAPES.report(
            f"the weight {tuple(v.shape)} is empty along dim {axis}", remedy="do not normalise an empty weight"
        )
    if g.numel() == slices or not v.numel():
        return None
    fault = f"the weight {tuple(v.shape)} has {slices} slices along dim {axis}, but the gain is {tuple(g.shape)}"
    if g.numel() > slices:  # forward ignores the spare gains, but backward leaves their gradient unwritten
        return _refusing_backward(WEIGHT_NORM_SHAPES, fault)
    WEIGHT_NORM_SHAPES.report(fault)
    return None


def _refusing_backward(rule: Rule, fault: str) -> Followup:
    return Followup(
        after=lambda result: refuse_backward(rule, result[0] if isinstance(result, tuple) else result, fault)
    )


@BATCH_NORM_SHAPES.before("torch.native_batch_norm")
def check_statistics_are_given(
    input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: Any, *args: Any, **kwargs: Any
) -> None:
    if training is False and (running_mean is None or running_var is None) and storage_of(input) is not None:
        BATCH_NORM_SHAPES.report(
            "evaluation mode needs running_mean and running_var",
            remedy="give both, or pass training=True to use the statistics of the batch",
            error=UnsafeValueError,
        )


@BATCH_NORM_SHAPES.before(kernels.BATCH_NORM_WITHOUT_STATISTICS)
def check_training(input: Tensor, weight: Any, bias: Any, training: Any, momentum: Any, eps: Any, **_: Any) -> None:
    check_statistics_are_given(input, weight, bias, None, None, training)


@BATCH_NORM_SHAPES.before("torch.batch_norm_update_stats")
def check_update(input: Tensor, running_mean: Any, running_var: Any, momentum: Any) -> None:
    check_channels(input, None, None, running_mean, running_var)


@BATCH_NORM_SHAPES.before(*kernels.BATCH_NORM)
def check_channels(
    input: Tensor, weight: Any, bias: Any, running_mean: Any = None, running_var: Any = None, *args: Any, **kwargs: Any
) -> Followup | None:
    if storage_of(input) is None or input.dim() < 2:
        return None
    if not input.numel():
        is_fatal = input.is_cpu and 0 in input.shape[:2]  # backward divides by both
        return _refusing_backward(BATCH_NORM_SHAPES, f"the input {tuple(input.shape)} was empty") if is_fatal else None
    followup = None
    companions = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    for name, tensor in companions.items():
        if storage_of(tensor) is None or tensor.numel() >= input.size(1):
            continue
        fault = f"input {tuple(input.shape)} has {input.size(1)} channels, but {name} is {tuple(tensor.shape)}"
        if tensor.numel() or name.startswith("running"):
            BATCH_NORM_SHAPES.report(fault, error=UnsafeValueError)
            return None
        if name == "weight":  # forward takes an empty parameter for none at all
            followup = _refusing_backward(BATCH_NORM_SHAPES, fault)
    return followup
