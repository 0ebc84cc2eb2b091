"""Views that are made from sizes and strides, and the gradients of views."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.rule import PASS_UNCACHED, Fault
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import UnsafeIndexError
from safetensorops._guards.operators.contracts.clauses import (
    clause,
    contract,
    only_if,
    shaped,
)
from safetensorops._guards.operators.contracts.rules import (
    ARGUMENT_RANGE,
    OPERAND_SHAPES,
    VIEW_BOUNDS,
)
from safetensorops._hooks.triggers import outside
from safetensorops._memory.geometry import Geometry
from safetensorops._operators.integers import INT32_MAX


def _reach(size: Any, stride: Any) -> int:
    """How many elements lie from the first to the last, both included."""
    return Geometry(size, stride, 0).end


@clause(VIEW_BOUNDS)
def _fits_storage(self: Tensor, size: tuple[int, ...], stride: tuple[int, ...], storage_offset: Any = None) -> Any:
    if len(size) != len(stride):
        return None
    if min(size, default=0) < 0 or any(step < 0 and length > 1 for length, step in zip(size, stride, strict=True)):
        return f"size {size} and stride {stride} must not be negative"
    if storage_offset is None and _reach(size, stride) <= _reach(self.shape, self.stride()):
        return None
    if (storage := storage_of(self)) is None or not _reach(size, stride):
        return PASS_UNCACHED
    needed = (self.storage_offset() if storage_offset is None else storage_offset) + _reach(size, stride)
    if needed > (room := storage.nbytes() // self.element_size()):
        return f"size {size} and stride {stride} need {needed} elements, but the storage has {room}"
    return PASS_UNCACHED


contract("_reshape_alias _reshape_alias_copy", _fits_storage)
contract(
    "as_strided_",  # torch's own check holds until the arithmetic overflows
    only_if(lambda stride: not all(0 <= each <= INT32_MAX for each in stride), _fits_storage),
    when=outside("stride", 0, INT32_MAX),
)


@clause(OPERAND_SHAPES)
def _has_the_windows(grad_in: Tensor, input_sizes: tuple[int, ...], dim: int, size: int, step: int) -> Any:
    if not input_sizes or step <= 0 or not -len(input_sizes) <= dim < len(input_sizes):
        return None
    shape = [*input_sizes, size]
    shape[dim % len(input_sizes)] = (input_sizes[dim] - size) // step + 1
    return shaped("grad_in", grad_in, shape)


@clause(ARGUMENT_RANGE)
def _has_the_batch_dims(self: Tensor, self_num_batch_dims: int) -> str | None:
    if not 0 <= self_num_batch_dims <= self.dim():
        return f"self_num_batch_dims is {self_num_batch_dims}, but self is {tuple(self.shape)}"
    return None


@clause(ARGUMENT_RANGE)
def _has_a_place(self: Tensor, out_dim: int) -> Fault | None:
    is_batched = storage_of(self) is None  # only then does torch accept a negative dimension
    if not (-self.dim() - 1 if is_batched else 0) <= out_dim <= self.dim():
        return Fault(f"out_dim is {out_dim}, but self is {tuple(self.shape)}", error=UnsafeIndexError)
    return None


contract("unfold_backward", _has_the_windows)
contract("_new_zeros_with_same_feature_meta", _has_the_batch_dims)
contract("_remove_batch_dim", _has_a_place)
