"""Normalisation kernels that take the number of channels from one tensor and assume it of the others."""

from __future__ import annotations

from torch import Tensor

from safetensorops._checking.backward import is_backward
from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import Fault, Rule, Verdict
from safetensorops._findings import UnsafeValueError
from safetensorops._guards.operators.contracts.clauses import condition
from safetensorops._operators.call import Call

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


@condition(WEIGHT_NORM_SHAPES)
def check_magnitudes(v: Tensor, g: Tensor, dim: int) -> Fault | None:
    if not v.dim() or dim not in (0, v.dim() - 1):
        return None  # along other dimensions torch uses ordinary ops, which broadcast
    slices = v.size(dim)
    if slices == 0 and v.is_cpu:
        return Fault(f"the weight {tuple(v.shape)} is empty along dim {dim}", "do not normalise an empty weight")
    if g.numel() == slices or not (v.numel() or (v.is_cpu and g.numel() < slices)):
        return None
    return Fault(
        f"the weight {tuple(v.shape)} has {slices} slices along dim {dim}, but weight_g is {tuple(g.shape)}",
        in_backward=g.numel() > slices,  # forward ignores spare entries, but backward leaves their gradient unwritten
    )


@condition(WEIGHT_NORM_SHAPES)
def check_saved_magnitudes(saved_v: Tensor, saved_g: Tensor, dim: int) -> Verdict:
    return check_magnitudes.check(saved_v, saved_g, dim)


@condition(BATCH_NORM_SHAPES)
@by_relations()
def check_channels(call: Call, /, input: Tensor, training: bool = True) -> Verdict:
    given = {name: call.arguments.get(name) for name in ("weight", "bias", "running_mean", "running_var")}
    if not training and (given["running_mean"] is None or given["running_var"] is None):
        remedy = "give both, or pass training=True to use the statistics of the batch"
        return Fault("evaluation mode needs running_mean and running_var", remedy, UnsafeValueError)
    if input.dim() < 2:
        return None
    if not input.numel():
        is_fatal = input.is_cpu and 0 in input.shape[:2]  # backward divides by both
        return Fault(f"the input {tuple(input.shape)} was empty", in_backward=True) if is_fatal else None
    later = None
    for name, tensor in given.items():
        if isinstance(tensor, Tensor) and tensor.numel() < input.size(1):
            fault = f"input {tuple(input.shape)} has {input.size(1)} channels, but {name} is {tuple(tensor.shape)}"
            if tensor.numel() or (name.startswith("running") and not is_backward(call)):
                return Fault(fault, error=UnsafeValueError)
            if name == "weight":  # forward takes an empty parameter for none at all
                later = Fault(fault, in_backward=True)
    fits = all(tensor.shape == input.shape[1:2] for tensor in given.values() if isinstance(tensor, Tensor))
    return later or (None if fits else PASS_AT_THESE_SIZES)
