"""Offsets, lengths and counts that cut a tensor into runs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from safetensorops._checking.relations import by_relations
from safetensorops._checking.rule import Fault, Rule
from safetensorops._checking.scanning import can_scan_on_host, entry, first
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._findings import UnsafeIndexError
from safetensorops._guards.operators.contracts.clauses import condition
from safetensorops._hooks.contracts import ends_before
from safetensorops._hooks.triggers import given, holds_outside, is_true, out_of_order
from safetensorops._operators.integers import INT32_MAX, INT64_MAX

BAG_OFFSETS = Rule(
    "bag-offsets",
    summary="The offsets of an embedding bag go backwards, or leave indices without a bag.",
    explanation="Torch checks only the first and the last offset. One that goes backwards puts rows into the wrong "
    "bags or reads outside the indices. Without any bag, the rows are added to an output that has no memory. "
    "Indices beyond a closing offset are put into the last bag by most CPU kernels, and by backward.",
    remedy="give the start of each bag in ascending order, such as 0 followed by the cumsum() of their lengths",
)

SEGMENT_BOUNDS = Rule(
    "segment-bounds",
    summary="A segment of segment_reduce lies outside the data.",
    explanation="Offsets are never compared with the data, and lengths only loosely. Forward reads whatever lies "
    "there, and backward writes to it.",
    remedy="keep the segments within data.size(axis), with one row of them for each leading index of the data",
)

REPEAT_COUNTS = Rule(
    "repeat-counts",
    summary="The counts of repeat_interleave are negative, or their sum overflows.",
    explanation="The output is sized by the sum of the counts, and each run is written before the next count is "
    "checked. If a negative count or an overflow makes the sum small, the writes go past the output.",
    remedy="give counts of zero or more",
)

_INDEX_DTYPES = (torch.int32, torch.int64)
_SUM_MODE, _MAX_MODE = 0, 2

# bag-offsets


@condition(BAG_OFFSETS, reads_values="offsets", when=out_of_order("offsets", ascending=True))
def check_bag_order(offsets: Tensor | None) -> Fault | None:
    if offsets is None or offsets.dtype not in _INDEX_DTYPES or offsets.dim() != 1:
        return None
    if (before := first(offsets[1:] < offsets[:-1])) is None:
        return None
    fault = f"{entry('offsets', offsets, before)}, but {entry('offsets', offsets, (before[0] + 1,))}"
    return Fault(fault, error=UnsafeIndexError)


@condition(
    BAG_OFFSETS, cache_by_signature=False, when=is_true("include_last_offset") & ends_before("offsets", "indices")
)
def check_closing_offset(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> Fault | None:
    if not (include_last_offset and offsets.dim() == indices.dim() == 1 and offsets.numel() > 1 and weight.numel()):
        return None
    if offsets.dtype not in _INDEX_DTYPES or not (can_scan_on_host(offsets) and can_scan_on_host(indices)):
        return None
    with no_modes_no_grad():
        if not 0 <= (end := int(offsets[-1])) < len(indices):
            return None
        if padding_idx not in (None, -1) and bool((indices[end:] == padding_idx).all()):
            return None
    is_ignored = mode == _SUM_MODE and _goes_bag_by_bag(weight, per_sample_weights, padding_idx)
    if is_ignored and per_sample_weights is not None:
        return None  # backward then gives those indices a weight of their own
    return Fault(
        f"the closing offset is {end}, but the other {len(indices) - end} indices would count towards the last bag",
        remedy="pass indices[: offsets[-1]], or fill the rest with padding_idx",
        in_backward=is_ignored,
    )


def _goes_bag_by_bag(weight: Tensor, per_sample_weights: Tensor | None, padding_idx: int | None) -> bool:
    """As the fast kernel does. The others go index by index."""
    is_packed = all(each.stride()[-1:] == (1,) for each in (weight, per_sample_weights) if each is not None)
    return is_packed and weight.dtype != torch.float64 and padding_idx in (None, -1)


@condition(BAG_OFFSETS)
@by_relations()
def check_bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> Fault | None:
    if mode == _MAX_MODE and indices.is_cpu and indices.dim() > 1 and indices.numel() > indices.size(0):
        return Fault(f"offsets need a vector of indices, not {tuple(indices.shape)}", remedy="flatten the indices")
    if offsets.numel() != bool(include_last_offset) or not (weight.is_cpu and indices.numel()):
        return None
    if not weight.numel() and mode != _MAX_MODE:
        return None
    return Fault(
        f"there are {indices.numel()} indices, but offsets {tuple(offsets.shape)} describe no bag to put them in",
        in_backward=mode != _MAX_MODE and _goes_bag_by_bag(weight, per_sample_weights, padding_idx),
    )


@condition(BAG_OFFSETS)
@by_relations()
def check_gradient_has_bags(grad: Tensor, indices: Tensor) -> Fault | None:
    if grad.is_cpu and grad.dim() == 2 and grad.size(0) == 0 and grad.size(1) > 0 and indices.numel():
        return Fault(f"in forward, there were {indices.numel()} indices, but no bag to put them in", in_backward=True)
    return None


# segment-bounds


@condition(SEGMENT_BOUNDS, reads_values=("lengths", "offsets"))
def check_segments(data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> str | None:
    name, bounds = ("lengths", lengths) if offsets is None else ("offsets", offsets)
    if bounds is None or bounds.dtype not in _INDEX_DTYPES:
        return None
    if not -data.dim() <= axis < data.dim() or axis % data.dim() != bounds.dim() - 1:
        return None
    if not bounds.size(-1) or not (bounds.numel() or data.numel()):
        return None
    if math.prod(bounds.shape[:-1]) < math.prod(data.shape[: bounds.dim() - 1]):
        return f"{name} {tuple(bounds.shape)} has too few rows for data {tuple(data.shape)}"
    size = data.size(axis)
    if stray := first(_stray_lengths(bounds, size) if offsets is None else _stray_offsets(bounds, size)):
        return f"{entry(name, bounds, stray)}, but segments must run forwards within the {size} elements"
    return None


def _stray_lengths(lengths: Tensor, size: int) -> Tensor:
    return (lengths < 0) | (lengths.long().clamp(0, size + 1).cumsum(-1) > size)


def _stray_offsets(offsets: Tensor, size: int) -> Tensor:
    """The offsets at either end of a segment that is reversed, or has elements outside the data."""
    starts, ends = offsets[..., :-1], offsets[..., 1:]
    stray = torch.zeros_like(offsets, dtype=torch.bool)
    stray[..., :-1] = (ends > starts) & (starts < 0)
    stray[..., 1:] |= (ends < starts) | ((ends > starts) & (ends > size))
    return stray


# repeat-counts

# The counts come first in the one overload, and in the other after data that must not be scanned.
_ODD_COUNTS = holds_outside("self_Tensor.repeats", 0, INT32_MAX) | (
    ~given("self_Tensor.repeats") & holds_outside("Tensor.repeats", 0, INT32_MAX)
)


@REPEAT_COUNTS.requires(
    "aten::repeat_interleave.Tensor", "aten::repeat_interleave.self_Tensor", reads_values="repeats", when=_ODD_COUNTS
)
def check_counts(
    repeats: Tensor, output_size: int | None, input: Tensor | None = None, dim: int | None = None
) -> str | Fault | None:
    if repeats.dtype not in _INDEX_DTYPES or not repeats.numel() or repeats.dim() > 1:
        return None
    least, largest = (bound.item() for bound in repeats.aminmax())
    if least < 0:
        return None if output_size is None else f"a count is {least}"  # without that size, torch checks first
    if largest > INT32_MAX and (total := _total(input, repeats, dim)) > INT64_MAX:
        return Fault(f"the counts add up to {total}, which overflows", remedy="give smaller counts")
    return None


def _total(input: Tensor | None, repeats: Tensor, dim: int | None) -> int:
    if repeats.numel() > 1 or input is None:
        return int(sum(repeats.reshape(-1).tolist()))
    runs = input.size(dim) if dim is not None and -input.dim() <= dim < input.dim() else input.numel()
    return int(repeats.item() * runs)
