"""What torch does with memory that nobody has written: who makes it, and who passes it on without computing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat import private
from safetensorops._compat.tensors import PLAIN_TYPES, is_dispatch_mode_on
from safetensorops._system import frames

FACTORIES = "empty empty_like empty_strided new_empty new_empty_strided"
NEWER_FACTORIES = "empty_permuted"

MAKE_MEMBERS = frozenset(("Parameter", "Buffer", "register_parameter", "register_buffer"))
"""Code that mentions one of these may turn what it makes into a parameter or a buffer."""

_REDUCERS = "sum nansum mean prod max min amax amin argmax argmin var std norm linalg_vector_norm logsumexp softmax"
REDUCTIONS = frozenset(f"aten::{name}" for name in _REDUCERS.split())
"""They mix the unwritten part of a tensor with the rest, so that no later slice or mask can drop it."""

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
_SIZED_BY_SELF = """
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool3d adaptive_max_pool2d
    adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices fractional_max_pool2d fractional_max_pool3d
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d nll_loss
    nll_loss2d
"""
_SCRATCH |= {f"aten::{name}_backward": "self" for name in _SIZED_BY_SELF.split()}
_REPARAMETRIZERS = (
    ("torch.nn.utils.parametrize", "register_parametrization"),
    ("torch.nn.utils.parametrizations", "spectral_norm"),
    ("torch.nn.utils.parametrizations", "orthogonal"),
    ("torch.nn.utils.weight_norm", "apply"),
    ("torch.nn.utils.spectral_norm", "apply"),
    ("torch.nn.utils.prune", "apply"),
)
_INITIALISERS = r"__init__|_*(reset|init|initiali[sz]e)_(parameters|params|weights)"
_POINTER_COMPARERS = ("torch.distributed.fsdp.", "torch.nn.", "torch.serialization")

_function_modes = private.optional("torch.overrides._get_current_function_mode_stack", list)


def is_left_undefined() -> bool:
    """Whether the factories do as usual. Deterministic mode fills memory, and a mode may do anything."""
    if is_dispatch_mode_on() or any(type(mode).__module__ != "torch.utils._device" for mode in _function_modes()):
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


def ignored_operands(operator: str, arguments: Mapping[str, Any]) -> list[Any]:
    """Those whose values make no difference to this call: they lend their shape, or are only written."""
    if operator == "aten::convolution_backward":
        for_input, for_weight, _ = arguments["output_mask"]
        return [None if for_weight else arguments["input"], None if for_input else arguments["weight"]]
    if operator == "aten::_fused_sgd_":
        return [arguments["momentum_buffer_list"] if arguments["is_first_step"] else None]
    beta = arguments.get("beta")
    is_dropped = (isinstance(beta, (int, float)) and beta == 0) or arguments.get("include_self") is False
    return [arguments.get("self" if is_dropped else _SCRATCH.get(operator, ""))]


def is_used_only_for_show() -> bool:
    """Whether a tensor is being printed, or reparametrized. The latter is done before loading, which overwrites all."""
    callers = (("torch._tensor_str", None), *_REPARAMETRIZERS)
    return any(frames.innermost_of(module, function=function) is not None for module, function in callers)


def is_in_initialiser() -> bool:
    """Whether a function that gives weights their first values makes the present call."""
    frame = frames.of_hooked_call()
    return frame is not None and re.fullmatch(_INITIALISERS, frame.f_code.co_name) is not None


def only_compares_pointers() -> bool:
    """Whether the present call comes from a part of torch that asks for addresses only to tell aliases apart."""
    frame = frames.of_hooked_call()
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_POINTER_COMPARERS)


def is_filler(operator: str) -> bool:
    return operator.removeprefix("aten::") in FILLERS.split()
