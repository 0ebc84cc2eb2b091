"""Attention with keys and values that do not pair up."""

from __future__ import annotations

from torch import Tensor

from safetensorops._checking.relations import by_relations
from safetensorops._checking.rule import Rule
from safetensorops._guards.operators.contracts.clauses import condition

ATTENTION_SHAPES = Rule(
    "attention-shapes",
    summary="Attention is given more keys than values, or more values than keys.",
    explanation="The fused CPU kernel takes the length of the sequence from the values alone. It reads keys from "
    "beyond their end if there are too few, and silently ignores the last ones if there are too many.",
    remedy="give one value for each key; with a cache, append to both",
)


@condition(ATTENTION_SHAPES)
@by_relations()
def check_lengths(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    if all(each.dim() > 1 and each.numel() for each in (query, key, value)) and key.size(-2) != value.size(-2):
        return (
            f"key {tuple(key.shape)} has {key.size(-2)} positions, but value {tuple(value.shape)} has {value.size(-2)}"
        )
    return None
