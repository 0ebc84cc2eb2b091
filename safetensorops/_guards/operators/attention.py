"""Attention with keys and values that do not pair up."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._compat import kernels
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.positional import sizes_differ

ATTENTION_SHAPES = Rule(
    "attention-shapes",
    summary="Attention is given more keys than values, or more values than keys.",
    explanation="The fused CPU kernel takes the length of the sequence from the values alone. It reads keys from "
    "beyond their end if there are too few, and silently ignores the last ones if there are too many.",
    remedy="give one value for each key; with a cache, append to both",
)


@ATTENTION_SHAPES.before(*kernels.ATTENTION, when=sizes_differ((1, "key"), (2, "value"), -2))
def check_lengths(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> None:
    if any(storage_of(each) is None or each.dim() < 2 or not each.numel() for each in (query, key, value)):
        return
    if key.size(-2) != value.size(-2):
        ATTENTION_SHAPES.report(
            f"key {tuple(key.shape)} has {key.size(-2)} positions, but value {tuple(value.shape)} has {value.size(-2)}"
        )
