"""Offsets, lengths and counts that cut a tensor into runs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking import scanning
from safetensorops._checking.backward import refuse_backward
from safetensorops._checking.integers import INT32_MAX, INT64_MAX, as_integer
from safetensorops._checking.rule import Followup, Rule
from safetensorops._checking.scanning import DEVICE_VALUES, entry, first, may_read, reads_values
from safetensorops._compat import kernels
from safetensorops._compat.tensors import storage_of, unobserved
from safetensorops._findings import UnsafeIndexError
from safetensorops._hooks.positional import absent, holds_outside, more_dims, on_device, out_of_order, size_at_most

BAG_OFFSETS = Rule(
    "bag-offsets",
    summary="The offsets of an embedding bag go backwards, or describe no bag for its indices.",
    explanation="Torch checks only the first and the last offset. One that goes backwards puts rows into the wrong "
    "bags or reads outside the indices. Without any bag, the rows are added to an output that has no memory.",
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
_MAX_MODE = 2


def _holds_indices(rule: Rule, value: Any) -> bool:
    return may_read(rule, value) and value.dtype in _INDEX_DTYPES and value.numel() > 0


# bag-offsets


@reads_values(
    BAG_OFFSETS,
    *kernels.EMBEDDING_BAG,
    *kernels.QUANTIZED_EMBEDDING_BAG,
    of=(2, "offsets"),
    when=out_of_order(2, "offsets", ascending=True),
)
def check_bag_order(weight: Tensor, indices: Tensor, offsets: Tensor, *args: Any, **kwargs: Any) -> None:
    if not _holds_indices(BAG_OFFSETS, offsets) or offsets.dim() != 1:
        return
    with unobserved():
        if (before := first(offsets[1:] < offsets[:-1])) is not None:
            fault = f"{entry('offsets', offsets, before)}, but {entry('offsets', offsets, (before[0] + 1,))}"
            scanning.report(BAG_OFFSETS, offsets, fault, error=UnsafeIndexError)


@BAG_OFFSETS.before(*kernels.EMBEDDING_BAG, when=size_at_most(2, "offsets", 0, 1))
def check_there_are_bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: Any = False,
    mode: Any = 0,
    sparse: Any = False,
    per_sample_weights: Any = None,
    include_last_offset: Any = False,
    padding_idx: Any = None,
) -> Followup | None:
    if any(storage_of(each) is None for each in (weight, indices, offsets)) or not weight.is_cpu:
        return None
    if offsets.numel() != bool(include_last_offset) or not indices.numel() or not weight.numel():
        return None
    fault = f"there are {indices.numel()} indices, but offsets {tuple(offsets.shape)} describe no bag to put them in"
    # The fast kernel goes bag by bag, and so does nothing. The others go index by index.
    is_packed = all(each.stride()[-1:] == (1,) for each in (weight, per_sample_weights) if isinstance(each, Tensor))
    if is_packed and mode != _MAX_MODE and weight.dtype != torch.float64 and padding_idx in (None, -1):
        return Followup(after=lambda result: refuse_backward(BAG_OFFSETS, result[0], fault))
    BAG_OFFSETS.report(fault)
    return None


@BAG_OFFSETS.before(*kernels.EMBEDDING_BAG, when=more_dims(1, "indices", 1))
def check_indices_are_flat(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: Any = False,
    mode: Any = 0,
    *args: Any,
    **kwargs: Any,
) -> None:
    if (
        mode == _MAX_MODE
        and storage_of(indices) is not None
        and indices.is_cpu
        and indices.dim() > 1
        and indices.numel() > indices.size(0)
    ):
        BAG_OFFSETS.report(
            f"offsets need a vector of indices, not {tuple(indices.shape)}", remedy="flatten the indices"
        )


# segment-bounds


@reads_values(SEGMENT_BOUNDS, *kernels.SEGMENT_REDUCE, of=(0, "data"))
def check_segments(
    data: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: Any = 0, **_: Any
) -> None:
    name, bounds = ("lengths", lengths) if offsets is None else ("offsets", offsets)
    dim = as_integer(axis)
    if storage_of(data) is None or not may_read(SEGMENT_BOUNDS, bounds) or bounds.dtype not in _INDEX_DTYPES:
        return
    if dim is None or not -data.dim() <= dim < data.dim() or dim % data.dim() != bounds.dim() - 1:
        return
    if not bounds.size(-1) or not (bounds.numel() or data.numel()):
        return
    rows, size = math.prod(data.shape[: bounds.dim() - 1]), data.size(dim)
    if math.prod(bounds.shape[:-1]) < rows:
        fault = f"{name} {tuple(bounds.shape)} has too few rows for data {tuple(data.shape)}"
        scanning.report(SEGMENT_BOUNDS, bounds, fault)
        return
    with unobserved():
        if stray := first(_stray_lengths(bounds, size) if offsets is None else _stray_offsets(bounds, size)):
            fault = f"{entry(name, bounds, stray)}, but segments must run forwards within the {size} elements"
            scanning.report(SEGMENT_BOUNDS, bounds, fault)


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

_REPEAT_INTERLEAVE = ("torch.repeat_interleave", "torch.Tensor.repeat_interleave")


@DEVICE_VALUES.before(*_REPEAT_INTERLEAVE, when=absent(1, "repeats") & on_device(0))
@reads_values(
    REPEAT_COUNTS,
    *_REPEAT_INTERLEAVE,
    of=(1, "repeats"),
    when=holds_outside(1, "repeats", 0, INT32_MAX) | (absent(1, "repeats") & holds_outside(0, "input", 0, INT32_MAX)),
)
def check_counts(input: Any = None, repeats: Any = None, dim: Any = None, *, output_size: Any = None) -> None:
    if repeats is None:
        input, repeats = None, input
    if not _holds_indices(REPEAT_COUNTS, repeats) or repeats.dim() > 1:
        return
    with unobserved():
        least, largest = (bound.item() for bound in repeats.aminmax())
        if least < 0 and output_size is not None:  # without it, torch checks first
            scanning.report(REPEAT_COUNTS, repeats, f"a count is {least}")
        elif least >= 0 and largest > INT32_MAX and (total := _total(input, repeats, as_integer(dim))) > INT64_MAX:
            scanning.report(
                REPEAT_COUNTS, repeats, f"the counts add up to {total}, which overflows", remedy="give smaller counts"
            )


def _total(input: Any, repeats: Tensor, dim: int | None) -> int:
    if repeats.numel() > 1 or storage_of(input) is None:
        return int(sum(repeats.reshape(-1).tolist()))
    runs = input.size(dim) if dim is not None and -input.dim() <= dim < input.dim() else input.numel()
    return int(repeats.item() * runs)
