"""Observers, and the packing and use of quantized weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import Fault, Verdict
from safetensorops._compat.private import optional_targets
from safetensorops._compat.tensors import is_dense
from safetensorops._guards.operators.contracts.clauses import (
    Clause,
    clause,
    contiguous,
    contract,
    dimension,
    nonempty,
    only_if,
    shaped,
    shapes,
    within,
    written_flat,
)
from safetensorops._guards.operators.contracts.rules import (
    OPERAND_SHAPES,
)
from safetensorops._guards.operators.fake_quantize import check_statistics
from safetensorops._guards.operators.quantized_conv import check_window
from safetensorops._guards.operators.segments import check_bag_order
from safetensorops._hooks.triggers import is_instance, is_true
from safetensorops._operators.integers import INT32_MAX


def _in_both_namespaces(names: str) -> str:
    return " ".join(f"{namespace}::{name}" for name in names.split() for namespace in ("quantized", "_quantized"))


def _has_a_matrix(names: str) -> Clause:
    """The kernel reads as many elements as the first two sizes make."""
    return nonempty(names, slice(2, None))


# Every quantized convolution, layer or function, packs its weights with one of these.
_PACK_CONVOLUTION = _in_both_namespaces(
    "conv2d_prepack conv3d_prepack conv_transpose1d_prepack conv_transpose2d_prepack conv_transpose3d_prepack"
)
contract(
    f"{_PACK_CONVOLUTION} quantized::conv_prepack quantized::conv1d_prepack",
    check_window,
    within("groups", 1, INT32_MAX),
    within("dilation", -INT32_MAX, INT32_MAX),
    nonempty("weight", slice(2)),
)
contract(" ".join(optional_targets("_quantized::conv1d_prepack")), check_window)

# They find the range of their input by walking its memory.
contract(
    " ".join(f"quantized::conv{kind}{dims}d_dynamic" for kind in ("", "_transpose") for dims in (1, 2, 3)),
    contiguous("qx", test=is_dense),
)
contract("choose_qparams_optimized", contiguous("input"), within("n_bins", 1, INT32_MAX), within("ratio", 0, 1))
contract(
    " ".join(
        f"quantized::embedding_bag_{bits}bit_prepack{form}" for bits in (2, 4) for form in ("", "_with_rowwise_min_max")
    ),
    _has_a_matrix("weight"),
    only_if(lambda optimized_qparams: optimized_qparams, within("nbins", 1, INT32_MAX)),
    only_if(lambda optimized_qparams: optimized_qparams, within("ratio", 0, 1)),
)
contract(
    "quantized::embedding_bag_2bit_unpack quantized::embedding_bag_4bit_unpack",
    _has_a_matrix("weight"),
    contiguous("weight"),
)


@clause(OPERAND_SHAPES)
def _a_range_for_each_row(weight: Tensor, rowwise_min_max: Tensor) -> Fault | None:
    return shaped("rowwise_min_max", rowwise_min_max, (math.prod(weight.shape[:-1]), 2)) if weight.dim() > 2 else None


@clause(OPERAND_SHAPES)
@by_relations()
def _a_weight_for_each_index(indices: Tensor, per_sample_weights: Tensor) -> Verdict:
    is_short = per_sample_weights.numel() < indices.numel()
    misfit = shaped("per_sample_weights", per_sample_weights, indices.shape)
    return misfit and (misfit if is_short else PASS_AT_THESE_SIZES)


contract(
    " ".join(
        f"quantized::embedding_bag_{bits}{form}" for bits in ("byte", "4bit") for form in ("", "_rowwise_offsets")
    ),
    check_bag_order,
    _a_weight_for_each_index,
)
contract("quantized::embedding_bag_2bit_rowwise_offsets", _a_weight_for_each_index)
contract("quantized::embedding_bag_byte_prepack_with_rowwise_min_max", _a_range_for_each_row)

contract("_saturate_weight_to_fp16", _has_a_matrix("weight"))
contract("fbgemm_linear_quantize_weight fbgemm_pack_gemm_matrix_fp16", _has_a_matrix("input"))
contract(_in_both_namespaces("linear_prepack_fp16"), _has_a_matrix("W"))
contract("quantized::make_quantized_cell_params", _has_a_matrix("w_ih w_hh"))

contract("quantized::group_norm", nonempty("input", slice(1, None)))
contract(
    "quantized_batch_norm "
    + " ".join(f"quantized::batch_norm{dims}{fused}" for dims in ("", "1d", "2d", "3d") for fused in ("", "_relu")),
    contiguous("weight bias mean var"),
)


@clause(OPERAND_SHAPES)
def _a_scale_for_each_group(self: Tensor, mat2: Tensor, qGroupSize: int, qScaleAndZeros: Tensor) -> Fault | None:
    if self.dim() != 2 or mat2.dim() != 2 or qGroupSize <= 0:
        return None
    return shaped("qScaleAndZeros", qScaleAndZeros, (-(-self.size(1) // qGroupSize), len(mat2), 2))


contract("_weight_int4pack_mm_for_cpu", _a_scale_for_each_group, contiguous("qScaleAndZeros"))
contract("_weight_int8pack_mm", contiguous("scales"))
contract("_dyn_quant_pack_4bit_weight", within("block_size", 1))
contract("_dyn_quant_matmul_4bit", within("block_size", 1), within("in_features", 2), shapes(inp="_ ... in_features"))

contract(
    "fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper _fused_moving_avg_obs_fq_helper_functional",
    check_statistics,
    only_if(lambda per_row_fake_quant: per_row_fake_quant, dimension("ch_axis", of="self")),
    when=is_true("per_row_fake_quant"),
)
contract(
    "fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper",
    only_if(lambda per_row_fake_quant: per_row_fake_quant, written_flat("running_min running_max")),
    when=is_true("per_row_fake_quant"),
)


@clause(OPERAND_SHAPES)
def _is_not_quantized(self: Tensor, dtype: torch.dtype) -> Fault | None:
    if self.is_quantized and dtype != self.dtype:
        return Fault(f"a view of a {self.dtype} tensor as {dtype} has no quantizer", remedy="use int_repr()")
    return None


@clause(OPERAND_SHAPES)
def _can_be_negated(self: Tensor) -> Fault | None:
    return Fault(f"a {self.dtype} tensor has no negative view", remedy="dequantize() it") if self.is_quantized else None


contract("_neg_view _neg_view_copy", _can_be_negated)
contract("view.dtype", _is_not_quantized, when=is_instance("dtype", torch.dtype))
