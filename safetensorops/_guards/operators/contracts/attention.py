"""The fused kernels of attention."""

from __future__ import annotations

from torch import Tensor

from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import Verdict
from safetensorops._guards.operators.attention import check_lengths
from safetensorops._guards.operators.contracts.clauses import (
    Arguments,
    Clause,
    clause,
    contiguous,
    contract,
    has_contiguous_rows,
    nonempty,
    only_if,
    shapes,
    within,
)
from safetensorops._guards.operators.contracts.rules import (
    OPERAND_SHAPES,
)
from safetensorops._hooks.triggers import is_true


@clause(OPERAND_SHAPES)
@by_relations()
def _heads_form_groups(query: Tensor, key: Tensor) -> Verdict:
    if not key.size(-3) or query.size(-3) % key.size(-3):
        return f"query {tuple(query.shape)} has {query.size(-3)} heads, which the {key.size(-3)} of key do not divide"
    return None if key.size(-3) in (1, query.size(-3)) else PASS_AT_THESE_SIZES


def _bias_as_wide_as(name: str) -> Clause:
    def check(arguments: Arguments) -> str | None:
        bias, input = arguments["qkv_bias"], arguments[name]
        if bias is None or input is None or not bias.is_floating_point() or bias.element_size() >= input.element_size():
            return None
        return f"qkv_bias has dtype {bias.dtype}, but {name} has {input.dtype}"

    return Clause(OPERAND_SHAPES, ("qkv_bias", name), check, is_relational=True)


@by_relations()
def _has_no_key_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    has_heads = enable_gqa and min(query.dim(), key.dim()) > 2
    return bool(has_heads and not key.size(-3) and query.numel() and value.numel())


contract(
    "scaled_dot_product_attention",
    check_lengths,
    only_if(_has_no_key_heads, _heads_form_groups),
    when=is_true("enable_gqa"),
)
contract("_scaled_dot_product_flash_attention", check_lengths)

_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
_HEADS = (
    shapes(query="B H L E", key="B K _ E", value="B K _ E"),
    nonempty("query key value", slice(1, 3)),
    _heads_form_groups,
)
contract(_FLASH, check_lengths, *_HEADS, contiguous("query key value", test=has_contiguous_rows))
contract(
    f"{_FLASH}_backward",
    *_HEADS,
    shapes(query="B H L E", out="B H L E", grad_out="B H L E", logsumexp="B H L"),
    shapes(key="*S", value="*S"),
    contiguous("query key value out", test=has_contiguous_rows),
)
contract("_native_multi_head_attention", within("num_head", 1), _bias_as_wide_as("query"))
contract("_transformer_encoder_layer_fwd", within("num_heads", 1))
contract(
    "_transform_bias_rescale_qkv",
    within("num_heads", 1),
    shapes(qkv="_ _ F", qkv_bias="#F"),
    nonempty("qkv"),
    _bias_as_wide_as("qkv"),
)
