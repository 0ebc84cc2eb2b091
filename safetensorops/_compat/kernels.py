"""The builtins, many of them private, through which public functions and layers reach native kernels."""

from __future__ import annotations

from typing import NamedTuple

import torch

_NN = "torch._C._nn"

ATTENTION = (f"{_NN}.scaled_dot_product_attention", "torch._scaled_dot_product_flash_attention_for_cpu")
BATCH_NORM = (
    "torch.native_batch_norm",
    "torch._native_batch_norm_legit",
    "torch._native_batch_norm_legit_no_training",
    "torch._batch_norm_with_update",
)
BATCH_NORM_WITHOUT_STATISTICS = "torch._native_batch_norm_legit"  # its overload of six arguments
CTC_LOSS = ("torch.ctc_loss", "torch._ctc_loss")
EMBEDDING_BAG = ("torch.embedding_bag", "torch._embedding_bag", "torch._embedding_bag_forward_only")
QUANTIZED_EMBEDDING_BAG = tuple(
    f"torch.ops.quantized.embedding_bag_{bits}{form}._op"
    for bits in ("byte", "4bit")
    for form in ("", "_rowwise_offsets")
)
FUSED_FAKE_QUANTIZE = ("torch.fused_moving_avg_obs_fake_quant", "torch._fused_moving_avg_obs_fq_helper")
FOLD = f"{_NN}.col2im"
UNFOLD = f"{_NN}.im2col"
PACK_SEQUENCE = "torch._pack_padded_sequence"
UNPACK_SEQUENCE = "torch._pad_packed_sequence"
PAD = f"{_NN}.pad"
PAD_WITH_EDGES = tuple(f"{_NN}.{mode}_pad{dims}d" for mode in ("reflection", "replication") for dims in (1, 2, 3))
SEGMENT_REDUCE = ("torch.segment_reduce", "torch._segment_reduce")
WEIGHT_NORM = ("torch._weight_norm", "torch._weight_norm_interface")

# Every quantized convolution, layer or function, packs its weights with one of these.
PACK_CONVOLUTION = tuple(f"torch.ops.quantized.conv{dims}d_prepack._op" for dims in (1, 2, 3))
PACK_TRANSPOSED_CONVOLUTION = tuple(f"torch.ops.quantized.conv_transpose{dims}d_prepack._op" for dims in (1, 2, 3))

# Whether the lowest integer and -1 kill the process cannot be probed from inside it.
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
REMAINDER_TRAPS = _RELEASE < (2, 10)
FLOOR_DIVISION_TRAPS = _RELEASE < (2, 13)


class Pools(NamedTuple):
    max: tuple[str, ...]
    max_with_indices: str
    average: str
    adaptive_max: str
    adaptive_average: tuple[str, ...]
    fractional: str


def pools(dims: int) -> Pools:
    """The pooling builtins for so many axes. Not all of them exist."""
    home = "torch" if dims == 1 else _NN
    return Pools(
        max=tuple(f"torch.{backend}max_pool{dims}d" for backend in ("", "mkldnn_", "quantized_")),
        max_with_indices=f"{home}.max_pool{dims}d_with_indices",
        average=f"{home}.avg_pool{dims}d",
        adaptive_max=f"{home}.adaptive_max_pool{dims}d",
        adaptive_average=(f"{home}.adaptive_avg_pool{dims}d", f"torch._adaptive_avg_pool{dims}d"),
        fractional=f"{home}.fractional_max_pool{dims}d",
    )


def coordinates_of(tensor: torch.Tensor) -> torch.Tensor:
    """The indices of a COO tensor, coalesced or not."""
    return tensor._indices()
