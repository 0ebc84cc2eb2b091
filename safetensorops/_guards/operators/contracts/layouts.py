"""Sparse and nested tensors: their makers, copies and gradients."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from safetensorops._checking.rule import Fault
from safetensorops._checking.scanning import entry, first
from safetensorops._compat.tensors import component_shapes
from safetensorops._guards.operators.contracts.clauses import (
    clause,
    contiguous,
    contract,
    holds_integers,
    indices,
    nonempty,
    only_if,
    shapes,
    within,
)
from safetensorops._guards.operators.contracts.rules import (
    ARGUMENT_RANGE,
    INDEX_RANGE,
    OPERAND_SHAPES,
)
from safetensorops._hooks.triggers import unstrided


@clause(INDEX_RANGE, reads="crow_indices")
def _rows_rise(crow_indices: Tensor) -> str | None:
    if not holds_integers(crow_indices) or not crow_indices.dim():
        return None
    fall = first(crow_indices[..., :-1] > crow_indices[..., 1:])
    return None if fall is None else f"{entry('crow_indices', crow_indices, fall)}, but the next one is less"


contract(
    "_convert_indices_from_coo_to_csr",
    within("size", 0),
    indices("self", below=lambda size: size),
    contiguous("self"),
)
contract(
    "_convert_indices_from_csr_to_coo",
    shapes(crow_indices="*B _", col_indices="*B _"),
    indices("crow_indices", below=lambda col_indices: math.prod(col_indices.shape[-1:]) + 1),
    _rows_rise,
)


@clause(INDEX_RANGE, reads="offsets")
def _diagonals_fit(diagonals: Tensor, offsets: Tensor, shape: tuple[int, ...]) -> Fault | None:
    """Torch works out the length of each diagonal as here, and uses it even if it is negative or too long."""
    if len(shape) != 2 or min(shape) < 0 or not diagonals.dim() or not holds_integers(offsets):
        return None
    (rows, columns), width = shape, diagonals.size(-1)
    for offset in offsets.flatten().tolist():
        length = min(columns, width) - offset if offset > 0 else min(rows + offset, width)
        if not 0 <= length <= (rows if offset > 0 else columns):
            message = f"the diagonal at offset {offset} would have {length} elements in a matrix of shape {shape}"
            return Fault(message, remedy="leave out the diagonals that miss the matrix, and the columns beyond it")
    return None


contract("_spdiags", _diagonals_fit)


@clause(ARGUMENT_RANGE)
def _repeats_at_least_once(self: Tensor, size: tuple[int, ...]) -> str | None:
    """Torch divides by the number of repeats."""
    if self.layout is not torch.sparse_coo or len(size) < self.dim():
        return None
    sparse_sizes = (*[None] * (len(size) - self.dim()), *self.shape[: self.sparse_dim()])
    if any(wanted == 0 and own in (None, 1) for own, wanted in zip(sparse_sizes, size, strict=False)):
        return f"size is {size}, but self {tuple(self.shape)} cannot be repeated 0 times"
    return None


contract("_sparse_broadcast_to _sparse_broadcast_to_copy", _repeats_at_least_once, any_layout=True)


@clause(OPERAND_SHAPES)
def _has_a_storage(self: Tensor) -> Fault | None:
    if self.layout in (torch.strided, torch.sparse_coo):  # torch has no kernel for the latter
        return None
    return Fault(f"self has layout {self.layout}, and so no storage to copy", remedy="use clone().copy_(src)")


contract("copy.default copy.out", _has_a_storage, when=unstrided("self"), any_layout=True)
contract("_nested_from_padded", contiguous("cpu_nested_shape_example"))
contract(
    "_nested_compute_contiguous_strides_offsets",
    only_if(lambda nested_size: nested_size.dim(), shapes(nested_size="_ _")),
    only_if(lambda nested_size: nested_size.dim() == 2 and nested_size.size(1), nonempty("nested_size")),
)
contract(
    "_nested_view_from_buffer _nested_view_from_buffer_copy",
    shapes(nested_size="*S", nested_strides="*S"),
    contiguous("nested_size nested_strides offsets"),
)


def _unlike_the_result(name: str, grad: Tensor, expected: list[tuple[int, ...]]) -> str | None:
    found = component_shapes(grad)
    if len(found) != len(expected):
        return f"{name} has {len(found)} components, but must have {len(expected)}"
    for index, (shape, wanted) in enumerate(zip(found, expected, strict=True)):
        if shape != wanted:
            return f"{name}[{index}] is {shape}, but must have shape {wanted}"
    return None


@clause(OPERAND_SHAPES)
def _a_gradient_for_each_sum(grad: Tensor, self: Tensor) -> str | None:
    """Forward sums over the last dimension, and keeps it."""
    if not (grad.is_nested and self.is_nested) or self.dim() < 2:
        return None
    return _unlike_the_result("grad", grad, [(*shape[:-1], 1) for shape in component_shapes(self)])


@clause(OPERAND_SHAPES)
def _a_gradient_for_each_selection(grad_output: Tensor, self: Tensor, dim: int) -> str | None:
    if self.is_nested and dim < 0 and not grad_output.is_nested:
        return f"grad_output is an ordinary tensor, but a selection along dimension {dim} is nested"
    if not (grad_output.is_nested and self.is_nested and 0 < abs(dim) < self.dim()):
        return None
    axis = dim % self.dim() - 1
    selected = [(*shape[:axis], *shape[axis + 1 :]) for shape in component_shapes(self)]
    return _unlike_the_result("grad_output", grad_output, selected)


contract("_nested_sum_backward", _a_gradient_for_each_sum, nested=True)
contract("_nested_select_backward", _a_gradient_for_each_selection, nested=True)
