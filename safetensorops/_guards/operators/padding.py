"""Padding that overflows, or wraps round to elements that have been cropped away."""

from __future__ import annotations

from torch import Tensor

from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import Rule, Verdict
from safetensorops._guards.operators.windows import Sizes, for_axes
from safetensorops._hooks.triggers import outside
from safetensorops._operators.integers import INT32_MAX, INT64_MAX

PAD_SIZES = Rule(
    "pad-sizes",
    summary="Padding overflows, or circular padding repeats elements that the same call crops away.",
    explanation="A padded size that wraps round in 64 bits passes torch's check, and the kernel then copies far "
    "outside the tensors. Circular padding crops first, and leaves unwritten what it cannot find afterwards.",
    remedy="give smaller padding; to crop and to pad in a circle, use two calls",
)


# Data pipelines pad each sample, and every length is a new signature.
@PAD_SIZES.requires("aten::pad", "aten::constant_pad_nd", when=outside("pad", 0, INT32_MAX))
def check_pad(input: Tensor, pad: Sizes, mode: str = "constant") -> str | None:
    if mode == "circular" and input.dim() - len(pad) // 2 not in (1, 2):
        return None  # torch rejects this by itself
    for size, before, after in zip(reversed(input.shape), pad[::2], pad[1::2], strict=False):
        if abs(size + before + after) > INT64_MAX:
            return f"padding {size} elements by ({before}, {after}) overflows 64 bits"
        kept = size + min(before, 0) + min(after, 0)
        if mode == "circular" and input.numel() and kept < size and (before > kept >= 0 or after > kept == 0):
            return f"padding ({before}, {after}) keeps {kept} of {size} elements, too few to repeat"
    return None


@PAD_SIZES.requires("aten::_pad_circular")
def check_circular_pad(input: Tensor, pad: Sizes) -> str | None:
    return check_pad(input, pad, "circular")


@PAD_SIZES.requires(*for_axes("aten::reflection_pad{}d", "aten::replication_pad{}d"))
@by_relations()
def check_edge_pad(input: Tensor, padding: Sizes) -> Verdict:
    return check_pad(input, padding) or (PASS_AT_THESE_SIZES if max(map(abs, padding), default=0) > INT32_MAX else None)
