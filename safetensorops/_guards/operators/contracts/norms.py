"""Batch, layer, group and weight normalisation beneath their public functions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import PASS_UNCACHED, Fault
from safetensorops._compat.tensors import is_channels_last, is_dense
from safetensorops._guards.operators.contracts.clauses import (
    Arguments,
    Clause,
    clause,
    contiguous,
    contract,
    given,
    misfit,
    nonempty,
    only_if,
    shapes,
)
from safetensorops._guards.operators.contracts.rules import (
    OPERAND_SHAPES,
    OPERAND_STRIDES,
)
from safetensorops._guards.operators.normalization import check_channels, check_magnitudes, check_saved_magnitudes


def _has_channels_last(input: Tensor) -> bool:
    """The kernel for such input reads parameters and statistics by address. The others follow their strides."""
    return input.dim() > 1 and input.size(1) > 1 and input.stride(1) == 1 and is_dense(input)


def _misleads_the_out_kernel(input: Tensor, out: Tensor, training: bool) -> bool:
    """It lays out the result as channels-last input is, and gets the statistics of any other strided input wrong."""
    if is_channels_last(input):
        return (out.shape, out.stride()) != (input.shape, input.stride())
    return training


def _batch_norm_gradient(grad: str, saved: str, training: str) -> tuple[Clause, ...]:
    def check_statistics(arguments: Arguments) -> Any:
        names = saved if arguments[training] else "running_mean running_var"
        needs = given(names), shapes(input="_ C ...", **dict.fromkeys(names.split(), "#C"))
        return next(filter(None, (each.check(arguments) for each in needs)), None)

    vectors = f"{saved} running_mean running_var"
    return (
        given(f"input {grad}"),
        shapes(input="*S", **{grad: "*S"}),
        shapes(input="_ C ...", weight="#C"),
        only_if(lambda input: input.numel(), Clause(OPERAND_SHAPES, (training, *vectors.split()), check_statistics)),
        only_if(_has_channels_last, contiguous(f"weight {vectors}")),
    )


contract(
    "native_batch_norm_backward", check_channels, *_batch_norm_gradient("grad_out", "save_mean save_invstd", "train")
)
contract(
    "batch_norm_backward",
    *_batch_norm_gradient("grad_out", "save_mean save_var", "update"),
    nonempty("input", slice(2)),
)
contract(
    "_batch_norm_impl_index_backward", *_batch_norm_gradient("grad_output", "save_mean save_var_transform", "train")
)


@clause(OPERAND_STRIDES)
@by_relations()
def _ready_for_backward(
    input: Tensor,
    weight: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    training: Any = None,
) -> Any:
    """Forward follows the strides of what it saves, but backward does not."""
    saved = {"weight": weight} | (
        {} if training is not False else {"running_mean": running_mean, "running_var": running_var}
    )
    if (repair := contiguous(" ".join(saved)).check(saved)) is None:
        return None
    if not _has_channels_last(input):
        return PASS_AT_THESE_SIZES
    is_recorded = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (input, weight, bias)
    )
    return repair if is_recorded else PASS_UNCACHED


contract("batch_norm _batch_norm_impl_index", _ready_for_backward)
contract("native_batch_norm _native_batch_norm_legit _batch_norm_with_update", check_channels, _ready_for_backward)
contract(
    "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_with_update_functional "
    "batch_norm_update_stats",
    check_channels,
)
contract(
    "native_batch_norm.out _native_batch_norm_legit.out _native_batch_norm_legit.no_stats_out",
    only_if(_misleads_the_out_kernel, contiguous("input")),
)
contract("_batch_norm_no_update", check_channels, given("running_mean running_var"))


@clause(OPERAND_SHAPES)
def _one_for_each_row(input: Tensor, normalized_shape: tuple[int, ...], mean: Tensor, rstd: Tensor) -> Fault | None:
    rows = math.prod(input.shape[: input.dim() - len(normalized_shape)])
    for name, statistic in {"mean": mean, "rstd": rstd}.items():
        if statistic.numel() != rows:
            return misfit(name, statistic, f"have {rows} elements", f"input {tuple(input.shape)}")
    return None


contract("native_layer_norm_backward", shapes(input="*S", grad_out="*S"), _one_for_each_row, contiguous("mean rstd"))
contract("native_group_norm", contiguous("weight bias"))
contract("native_group_norm_backward", contiguous("grad_out input mean rstd weight", test=is_dense))


contract("_weight_norm", check_magnitudes)
contract("_weight_norm_interface", check_magnitudes, contiguous("v g"))
contract(
    "_weight_norm_interface_backward",
    check_saved_magnitudes,
    shapes(saved_v="*V", grad_w="*V", saved_g="#G", saved_norms="#G"),
    contiguous("grad_w"),
)
