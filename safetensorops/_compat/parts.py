"""The plain, strided tensors in which any kind of tensor keeps its data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real, storage_of
from safetensorops._findings.interruptions import tolerating

_BY_ROWS = ("values", "crow_indices", "col_indices")
_BY_COLUMNS = ("values", "ccol_indices", "row_indices")
_GETTERS = {
    torch.strided: ("values",),  # a nested tensor
    torch.sparse_coo: ("_values", "_indices"),
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}


def parts_of(value: Any) -> list[Tensor]:
    """None are found in a tensor without data, or in one whose backend or subclass does not show them."""
    if storage_of(value) is not None:
        return [value]
    with tolerating(RuntimeError, AttributeError), no_modes_no_grad():
        if isinstance(value, UntypedStorage):
            return parts_of(torch.empty(0, dtype=torch.uint8, device=value.device).set_(value))
        if is_real(value):
            return [getattr(Tensor, getter)(value) for getter in _GETTERS.get(value.layout, ())]
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        return [part for name in value.__tensor_flatten__()[0] for part in parts_of(getattr(value, name))]
    return []
