"""Operands that LAPACK, and the code around it, takes on trust."""

from __future__ import annotations

import cmath
import math
from itertools import zip_longest

import torch
from torch import Tensor

from safetensorops._checking.rule import Fault, Repair, Rule
from safetensorops._checking.scanning import entry, first
from safetensorops._compat.tensors import is_real
from safetensorops._findings import UnsafeOperationError

LINALG_PIVOTS = Rule(
    "linalg-pivots",
    summary="Pivots do not belong to the factorisation that they come with.",
    explanation="lu_unpack never compares the shape of the pivots with the matrix. ldl_solve takes a negative pivot "
    "for half of a 2x2 block, and uses the other half even if that lies outside the matrix.",
    remedy="pass the pivots exactly as lu_factor or ldl_factor returned them",
)

NONFINITE_MATRIX = Rule(
    "nonfinite-matrix",
    summary="eigvals is given a matrix with NaN or infinity in it.",
    explanation="Unlike eig, eigvals hands such a matrix to LAPACK, which then writes out of bounds.",
    remedy="test the matrix with isfinite() first, and look for the place where it diverged",
)


class UnsafeLinAlgError(UnsafeOperationError, torch.linalg.LinAlgError):  # type: ignore[misc, name-defined]
    """For some such matrices LAPACK gives up by itself, and programs catch that."""


@LINALG_PIVOTS.requires("aten::lu_unpack")
def check_lu_pivots(LU_data: Tensor, LU_pivots: Tensor, unpack_pivots: bool) -> str | None:
    if not unpack_pivots or LU_data.dim() < 2 or 0 in LU_data.shape[-2:]:
        return None
    *batch, rows, columns = LU_data.shape
    *pivot_batch, count = LU_pivots.shape or (0,)
    if (count < min(rows, columns) and LU_data.numel()) or math.prod(pivot_batch) != math.prod(batch):
        needed = (*batch, min(rows, columns))
        return f"LU_data {tuple(LU_data.shape)} needs pivots of shape {needed}, not {tuple(LU_pivots.shape)}"
    return None


@LINALG_PIVOTS.requires("aten::linalg_ldl_solve", reads_values="pivots")
def check_ldl_pivots(pivots: Tensor, B: Tensor) -> str | None:
    if not B.numel() or pivots.dtype not in (torch.int32, torch.int64) or not pivots.dim():
        return None
    size = pivots.size(-1)
    if (stray := first((pivots == 0) | (pivots > size) | (pivots < -size))) is not None:
        return f"{entry('pivots', pivots, stray)}, but the rows count from 1 to {size}"
    is_negative = pivots < 0
    unpaired = is_negative & (is_negative.cumsum(-1) % 2 == 1)
    unpaired[..., :-1] &= ~is_negative[..., 1:]
    stray = first(unpaired)
    return None if stray is None else f"{entry('pivots', pivots, stray)}, but negative pivots come in pairs"


@LINALG_PIVOTS.requires("aten::linalg_ldl_solve")
def broadcast_ldl_pivots(LD: Tensor, pivots: Tensor, B: Tensor) -> Repair | None:
    if any(each.dim() < 2 for each in (LD, pivots, B)) or pivots.shape != LD.shape[:-1]:
        return None
    own, others = LD.shape[:-2], B.shape[:-2]
    pairs = list(zip_longest(reversed(own), reversed(others), fillvalue=1))
    if not B.numel() or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    batch = [max(pair) for pair in reversed(pairs)]
    if not 0 < math.prod(own) < math.prod(batch) or not is_real(LD):  # a graph is repaired when it runs
        return None
    return Repair(
        f"torch broadcasts LD to a batch of {tuple(batch)}, but not the pivots {tuple(pivots.shape)}",
        {"LD": LD.expand(*batch, -1, -1), "pivots": pivots.expand(*batch, -1)},
        remedy="expand LD and the pivots to the batch of B",
    )


@NONFINITE_MATRIX.requires("aten::linalg_eigvals", reads_values="self")
@NONFINITE_MATRIX.requires("aten::_linalg_eigvals", reads_values="self")
def check_finite(input: Tensor) -> Fault | None:
    if input.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        return None
    if input.dim() < 2 or input.size(-1) != input.size(-2) or cmath.isfinite(input.sum().item()):
        return None
    # LAPACK reads the eigenvalues of a triangular matrix off its diagonal, and comes to no harm.
    stray = first(~input.isfinite() & _has_entries(input.triu(1)) & _has_entries(input.tril(-1)))
    return None if stray is None else Fault(entry("input", input, stray), error=UnsafeLinAlgError)


def _has_entries(matrices: Tensor) -> Tensor:
    return (matrices != 0).any(-1, keepdim=True).any(-2, keepdim=True)
