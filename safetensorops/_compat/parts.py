"""The plain, strided tensors in which any kind of tensor keeps its data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from safetensorops._compat.tensors import is_real, storage_of, unobserved

_BY_ROWS = (Tensor.values, Tensor.crow_indices, Tensor.col_indices)
_BY_COLUMNS = (Tensor.values, Tensor.ccol_indices, Tensor.row_indices)
_GETTERS = {
    torch.strided: (Tensor.values,),  # a nested tensor
    torch.sparse_coo: (Tensor._values, Tensor._indices),
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}


def parts_of(value: Any) -> list[Tensor]:
    """None are found in a tensor without data, or in one whose backend or subclass does not show them."""
    if storage_of(value) is not None:
        return [value]
    try:
        if isinstance(value, UntypedStorage):
            with unobserved():
                return parts_of(torch.empty(0, dtype=torch.uint8, device=value.device).set_(value))
        if is_real(value):
            with unobserved():
                return [get(value) for get in _GETTERS.get(value.layout, ())]
    except RuntimeError:
        return []
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        return [part for name in value.__tensor_flatten__()[0] for part in parts_of(getattr(value, name))]
    return []
