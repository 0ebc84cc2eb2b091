"""Sparse tensors whose indices point outside them.

Only bounds and row pointers are checked. Torch's own invariant check asks for more, such as sorted columns,
and so rejects tensors that work.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import DEVICE_VALUES, can_scan, entry, first
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import coordinates_of, is_real
from safetensorops._findings import UnsafeIndexError
from safetensorops._operators.call import Call

SPARSE_INDICES = Rule(
    "sparse-indices",
    summary="A sparse tensor is built with indices or row pointers that point outside it.",
    explanation="The constructors check nothing by default. Every later operation uses the indices as addresses, "
    "and crashes or corrupts memory far from the line at fault.",
    remedy="keep indices below the size; row pointers rise from 0 to the number of values, one more than the rows",
)

_SWITCH = "torch.sparse.check_sparse_tensor_invariants"


class _Switch:
    """Torch's checks are off by default, so only the program's use of the switch tells that it wants none."""

    def __init__(self) -> None:
        self.was_disabled = False
        self.blocks: list[weakref.ref[Any]] = []

    def open_blocks(self) -> list[weakref.ref[Any]]:
        return [block for block in self.blocks if getattr(block(), "saved_state", None) is not None]


_switch = _Switch()


@SPARSE_INDICES.after(f"{_SWITCH}.__enter__")
def note_block(_: None, block: object) -> None:
    _switch.blocks = [*_switch.open_blocks(), weakref.ref(block)]


@SPARSE_INDICES.after(f"{_SWITCH}.disable")
def note_disabling(_: None) -> None:
    _switch.was_disabled |= not _switch.open_blocks()


# The constructors take lists for tensors, and infer the size, so it is the result that is checked.
@SPARSE_INDICES.after(
    *aten("sparse_coo_tensor sparse_compressed_tensor"),
    *aten("sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor"),
)
def check_indices(call: Call, result: Tensor, /, check_invariants: bool | None = None) -> None:
    # Switched on, torch checks. Off is how torch.load, among others, says that the indices are yet to be filled in.
    if check_invariants is not None or _switch.was_disabled or _switch.open_blocks() or not is_real(result):
        return
    if any(isinstance(part, Tensor) and part.layout is not torch.strided for part in call.arguments.values()):
        return  # torch takes such a part, but raises at every use of it
    with no_modes_no_grad():
        fault = _coordinate_fault(result) if result.layout == torch.sparse_coo else _compressed_fault(result)
    if fault is not None:
        (SPARSE_INDICES if result.is_cpu else DEVICE_VALUES).report(
            f"{fault} (the size is {tuple(result.shape)})", remedy=SPARSE_INDICES.remedy, error=UnsafeIndexError
        )


def _may_read(part: Tensor) -> bool:
    return (part.is_cpu or DEVICE_VALUES.is_on()) and can_scan(part)


def _coordinate_fault(tensor: Tensor) -> str | None:
    indices = coordinates_of(tensor)
    if not _may_read(indices) or not indices.numel():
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
    if not (_may_read(pointers) and _may_read(indices)):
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
