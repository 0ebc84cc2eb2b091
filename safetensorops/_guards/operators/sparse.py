"""Sparse tensors whose indices point outside them.

Only bounds and row pointers are checked. Torch's own invariant check asks for more, such as sorted columns,
and so rejects tensors that work.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetensorops._checking import scanning
from safetensorops._checking.access import inputs
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import entry, first, may_read
from safetensorops._compat import kernels
from safetensorops._compat.tensors import is_real, unobserved
from safetensorops._findings import UnsafeIndexError

SPARSE_INDICES = Rule(
    "sparse-indices",
    summary="A sparse tensor is built with indices or row pointers that point outside it.",
    explanation="The constructors check nothing by default. Every later operation uses the indices as addresses, "
    "and crashes or corrupts memory far from the line at fault.",
    remedy="keep indices below the size; row pointers rise from 0 to the number of values, one more than the rows",
)

_CONSTRUCTORS = [f"torch.sparse_{layout}_tensor" for layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed")]


@SPARSE_INDICES.after(*_CONSTRUCTORS)
def check_indices(tensor: Tensor, /, *args: Any, check_invariants: Any = None, **kwargs: Any) -> None:
    # True has torch check. False is how torch.load, among others, says that the indices are yet to be filled in.
    if check_invariants is not None or not is_real(tensor):
        return
    if any(part.layout is not torch.strided for part in inputs(args, kwargs)):
        return  # torch takes such a part, but raises at every use of it
    with unobserved():
        fault = _coordinate_fault(tensor) if tensor.layout == torch.sparse_coo else _compressed_fault(tensor)
    if fault is not None:
        scanning.report(SPARSE_INDICES, tensor, f"{fault} (the size is {tuple(tensor.shape)})", error=UnsafeIndexError)


def _coordinate_fault(tensor: Tensor) -> str | None:
    indices = kernels.coordinates_of(tensor)
    if not may_read(SPARSE_INDICES, indices) or not indices.numel():
        return None
    bounds = zip(indices.amin(1).tolist(), indices.amax(1).tolist(), tensor.shape, strict=False)
    for dim, (least, largest, size) in enumerate(bounds):
        if (least < 0 or largest >= size) and (stray := _outside(indices[dim], size)):
            return entry("indices", indices, (dim, *stray))
    return None


def _compressed_fault(tensor: Tensor) -> str | None:
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    pointer_name, index_name = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
    pointers, indices, values = getattr(tensor, pointer_name)(), getattr(tensor, index_name)(), tensor.values()
    batch_dims = pointers.dim() - 1
    is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = values.shape[batch_dims + 1 : batch_dims + 3] if is_blocked else (1, 1)
    matrix = tensor.shape[batch_dims : batch_dims + 2]
    if batch_dims < 0 or len(matrix) < 2 or len(block) < 2 or 0 in block or 0 in tensor.shape[:batch_dims]:
        return None
    if not (pointers.numel() or indices.numel() or values.numel()):
        return None
    rows, columns = (size // length for size, length in zip(matrix, block, strict=True))
    lines, width = (rows, columns) if by_rows else (columns, rows)

    if pointers.shape[:-1] != tensor.shape[:batch_dims] or pointers.size(-1) <= lines:
        return f"{pointer_name} is {tuple(pointers.shape)}, but must be {(*tensor.shape[:batch_dims], lines + 1)}"
    if indices.shape[:-1] != pointers.shape[:-1] or not indices.dim() or values.shape[: indices.dim()] != indices.shape:
        return f"{index_name} is {tuple(indices.shape)}, but values is {tuple(values.shape)}"
    if not (may_read(SPARSE_INDICES, pointers) and may_read(SPARSE_INDICES, indices)):
        return None
    if (stray := first(_stray_pointers(pointers, indices.size(-1)))) is not None:
        return f"{entry(pointer_name, pointers, stray)}, but they must rise from 0 to {indices.size(-1)}"
    stray = _outside(indices, width)
    return None if stray is None else entry(index_name, indices, stray)


def _stray_pointers(pointers: Tensor, count: int) -> Tensor:
    stray = pointers > count
    stray[..., 0] |= pointers[..., 0] != 0
    stray[..., -1] |= pointers[..., -1] != count
    stray[..., 1:] |= pointers[..., 1:] < pointers[..., :-1]
    return stray


def _outside(indices: Tensor, size: int) -> tuple[int, ...] | None:
    if not indices.numel():
        return None
    least, largest = indices.aminmax()
    return None if least.item() >= 0 and largest.item() < size else first((indices < 0) | (indices >= size))
