"""Padding that overflows, or wraps round to elements that have been cropped away."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.integers import INT32_MAX, INT64_MAX, as_integers
from safetensorops._checking.rule import Rule
from safetensorops._compat import kernels
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.positional import is_text, outside

PAD_SIZES = Rule(
    "pad-sizes",
    summary="Padding overflows, or circular padding repeats elements that the same call crops away.",
    explanation="A padded size that wraps round in 64 bits passes torch's check, and the kernel then copies far "
    "outside the tensors. Circular padding crops first, and leaves unwritten what it cannot find afterwards.",
    remedy="give smaller padding; to crop and to pad in a circle, use two calls",
)

_CROPS_CIRCLE = is_text(2, "mode", "circular") & outside(1, "pad", 0, INT32_MAX)


@PAD_SIZES.before(kernels.PAD, when=outside(1, "pad", -INT32_MAX, INT32_MAX) | _CROPS_CIRCLE)
def check_pad(input: Tensor, pad: Any, mode: Any = "constant", value: Any = None) -> None:
    amounts = as_integers(pad)
    if storage_of(input) is None or amounts is None:
        return
    if mode == "circular" and input.dim() - len(amounts) // 2 not in (1, 2):
        return  # torch rejects this by itself
    for size, before, after in zip(reversed(input.shape), amounts[::2], amounts[1::2], strict=False):
        padded, kept = size + before + after, size + min(before, 0) + min(after, 0)
        if abs(padded) > INT64_MAX:
            PAD_SIZES.report(f"padding {size} elements by ({before}, {after}) overflows 64 bits")
        elif mode == "circular" and input.numel() and kept < size and (before > kept >= 0 or after > kept == 0):
            PAD_SIZES.report(f"padding ({before}, {after}) keeps {kept} of {size} elements, too few to repeat")


@PAD_SIZES.before(*kernels.PAD_WITH_EDGES, when=outside(1, "padding", -INT32_MAX, INT32_MAX))
def check_edge_pad(input: Tensor, padding: Any, **_: Any) -> None:
    check_pad(input, padding)
