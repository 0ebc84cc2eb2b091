"""What torch does with memory that nobody has written: who makes it, and who passes it on without computing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat import private
from safetensorops._compat.tensors import PLAIN_TYPES
from safetensorops._system import frames

FACTORIES = "empty empty_like empty_strided new_empty new_empty_strided"
NEWER_FACTORIES = "empty_permuted"

FILLERS = "zero_ fill_ normal_ uniform_ random_ exponential_"
"""They overwrite their first argument, and nearly always follow a factory."""

CASTS = "to _to_copy type_as as_tensor clone contiguous pin_memory _pin_memory"
"""Their result is a copy of `self`."""

_CARRIERS = f"""
    {CASTS} copy copy_ _foreach_copy_ __setitem__ new_tensor cat concat concatenate stack hstack vstack dstack
    column_stack row_stack _chunk_cat pad constant_pad_nd repeat tile repeat_interleave flip roll reshape reshape_as
    flatten ravel resolve_conj resolve_neg _cudnn_rnn_flatten_weight tril tril_ triu triu_ where masked_fill
    masked_scatter index_copy index_fill index_put index_put_ put put_ scatter scatter_ slice_scatter select_scatter
    diagonal_scatter as_strided_scatter
"""
_CARRYING = frozenset(f"aten::{name}" for name in _CARRIERS.split())
_SCRATCH = {
    **dict.fromkeys(("aten::bernoulli", "aten::apply_", "aten::map_", "aten::map2_"), "self"),
    **dict.fromkeys(("aten::rrelu_with_noise", "aten::rrelu_with_noise_"), "noise"),
}

_dispatch_modes = private.optional("torch._C._len_torch_dispatch_stack", int)
_function_modes = private.optional("torch.overrides._get_current_function_mode_stack", list)


def is_left_undefined() -> bool:
    """Whether the factories do as usual. Deterministic mode fills memory, and a mode may do anything."""
    if _dispatch_modes() or any(type(mode).__module__ != "torch.utils._device" for mode in _function_modes()):
        return False
    return not torch.are_deterministic_algorithms_enabled()


def local_part(tensor: Tensor) -> Tensor | None:
    """The plain tensor that holds this one's data. None for a subclass whose factories may do anything."""
    if type(tensor).__name__ == "DTensor" and type(tensor).__module__.startswith("torch.distributed."):
        tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor if type(tensor) in PLAIN_TYPES else None


def only_carries(operator: str, arguments: Mapping[str, Any]) -> bool:
    """Whether a call copies elements, or some of them, and computes nothing from them."""
    namespace, _, name = operator.partition("::")
    if "c10d" in namespace:
        return "reduce" not in name
    is_copy = namespace == "aten" and name.endswith("_copy")  # of a view
    return (is_copy or operator in _CARRYING) and not arguments.get("accumulate") and "reduce" not in arguments


def ignored_operand(operator: str, arguments: Mapping[str, Any]) -> Any:
    """One whose values may make no difference to this call."""
    beta = arguments.get("beta")
    is_dropped = (isinstance(beta, (int, float)) and beta == 0) or arguments.get("include_self") is False
    return arguments.get("self" if is_dropped else _SCRATCH.get(operator, ""))


def has_been_versioned(tensor: Tensor) -> bool:
    """Whether an in-place operation has reached the tensor or a view of it, if only from C++."""
    return not tensor.is_inference() and tensor._version > 0


def is_being_printed() -> bool:
    return frames.innermost_of("torch._tensor_str") is not None
