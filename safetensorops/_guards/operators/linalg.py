"""Operands that LAPACK, and the code around it, takes on trust."""

from __future__ import annotations

import cmath
import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking import scanning
from safetensorops._checking.rule import Followup, Rule
from safetensorops._checking.scanning import entry, first, may_read, reads_values
from safetensorops._compat.tensors import storage_of, unobserved
from safetensorops._findings import UnsafeOperationError
from safetensorops._hooks.positional import more_dims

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


@LINALG_PIVOTS.before("torch.lu_unpack")
def check_lu_pivots(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: Any = True, unpack_pivots: Any = True, **_: Any
) -> None:
    if not unpack_pivots or storage_of(LU_data) is None or storage_of(LU_pivots) is None:
        return
    if LU_data.dim() < 2 or 0 in LU_data.shape[-2:]:
        return
    *batch, rows, columns = LU_data.shape
    *pivot_batch, count = LU_pivots.shape or (0,)
    if (count < min(rows, columns) and LU_data.numel()) or math.prod(pivot_batch) != math.prod(batch):
        LINALG_PIVOTS.report(
            f"LU_data {tuple(LU_data.shape)} needs pivots of shape {(*batch, min(rows, columns))}, "
            f"not {tuple(LU_pivots.shape)}"
        )


@reads_values(LINALG_PIVOTS, "torch.linalg.ldl_solve", of=(1, "pivots"))
def check_ldl_pivots(LD: Tensor, pivots: Tensor, B: Tensor, **_: Any) -> None:
    if storage_of(B) is None or not B.numel() or not may_read(LINALG_PIVOTS, pivots):
        return
    if pivots.dtype not in (torch.int32, torch.int64) or not pivots.dim():
        return
    size = pivots.size(-1)
    with unobserved():
        if (stray := first((pivots == 0) | (pivots > size) | (pivots < -size))) is not None:
            scanning.report(
                LINALG_PIVOTS, pivots, f"{entry('pivots', pivots, stray)}, but the rows count from 1 to {size}"
            )
            return
        is_negative = pivots < 0
        unpaired = is_negative & (is_negative.cumsum(-1) % 2 == 1)
        unpaired[..., :-1] &= ~is_negative[..., 1:]
        if (stray := first(unpaired)) is not None:
            scanning.report(
                LINALG_PIVOTS, pivots, f"{entry('pivots', pivots, stray)}, but negative pivots come in pairs"
            )


@LINALG_PIVOTS.before("torch.linalg.ldl_solve", when=more_dims(1, "pivots", 1))
def broadcast_ldl_pivots(LD: Tensor, pivots: Tensor, B: Tensor, **options: Any) -> Followup | None:
    if any(storage_of(each) is None or each.dim() < 2 for each in (LD, pivots, B)) or pivots.shape != LD.shape[:-1]:
        return None
    own, others = LD.shape[:-2], B.shape[:-2]
    pairs = list(zip_longest(reversed(own), reversed(others), fillvalue=1))
    if not B.numel() or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    batch = [max(pair) for pair in reversed(pairs)]
    if not 0 < math.prod(own) < math.prod(batch):
        return None
    LINALG_PIVOTS.repaired(
        f"torch broadcasts LD to a batch of {tuple(batch)}, but not the pivots {tuple(pivots.shape)}",
        remedy="expand LD and the pivots to the batch of B",
    )
    return Followup((LD.expand(*batch, -1, -1), pivots.expand(*batch, -1), B), options)


@reads_values(NONFINITE_MATRIX, "torch.linalg.eigvals", of=(0, "input"))
def check_finite(input: Tensor, **_: Any) -> None:
    if not may_read(NONFINITE_MATRIX, input) or input.dim() < 2 or input.size(-1) != input.size(-2):
        return
    if input.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        return
    with unobserved():
        if cmath.isfinite(input.sum().item()):
            return
        # LAPACK reads the eigenvalues of a triangular matrix off its diagonal, and comes to no harm.
        is_full = _has_entries(input.triu(1)) & _has_entries(input.tril(-1))
        if (stray := first(~input.isfinite() & is_full)) is not None:
            scanning.report(NONFINITE_MATRIX, input, entry("input", input, stray), error=UnsafeLinAlgError)


def _has_entries(matrices: Tensor) -> Tensor:
    return (matrices != 0).any(-1, keepdim=True).any(-2, keepdim=True)
