"""Operators that take lists of tensors, and the functional forms that compilers use."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.rule import Fault
from safetensorops._findings import UnsafeIndexError
from safetensorops._guards.operators.contracts.clauses import (
    alike,
    clause,
    contract,
    entries,
    given,
    misfit,
)
from safetensorops._guards.operators.contracts.rules import (
    ARGUMENT_RANGE,
    OPERAND_SHAPES,
    UNSAFE_OPERATORS,
)


@clause(ARGUMENT_RANGE)
def _a_target_for_each_source(self: Any, src: Any) -> str | None:
    return f"src has {len(src)} entries, but self has {len(self)}" if len(src) > len(self) else None


@clause(OPERAND_SHAPES)
def _have_dimensions(tensors: Any) -> Fault | None:
    return next(
        (
            misfit("an item of tensors", each, "have a dimension")
            for each in tensors
            if each is not None and not each.dim()
        ),
        None,
    )


@clause(UNSAFE_OPERATORS)
def _a_dimension_for_each_index(self: Tensor, indices: Any) -> Fault | None:
    if len(indices) > self.dim():
        return Fault(f"there are {len(indices)} indices, but self is {tuple(self.shape)}", error=UnsafeIndexError)
    return None


contract("_stack", entries("tensors", 1))
contract("_chunk_cat", _have_dimensions)
contract("copy", given("self"), any_layout=True)
contract("_foreach_copy", _a_target_for_each_source)
contract("_fused_adam _fused_adamw", alike("self", "grads exp_avgs exp_avg_sqs max_exp_avg_sqs"))
contract("_fused_adagrad", alike("self", "grads state_sums"))
contract("_fused_sgd", alike("self", "grads momentum_buffer_list"))
contract("_unsafe_masked_index _unsafe_masked_index_put_accumulate", _a_dimension_for_each_index)
