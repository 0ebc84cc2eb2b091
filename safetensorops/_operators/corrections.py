"""Where torch's schemas say too little about what an operator reads and writes.

The conditions are given the call's arguments by name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import CHANNELS_LAST, DTYPES_OF_NUMBERS, base_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._operators import collectives, graphs
from safetensorops._operators.integers import is_plain_integer

Arguments = Mapping[str, Any]
Condition = Callable[[Arguments], bool]


def _aten(names: str) -> list[str]:
    return [f"aten::{name}" for name in names.split()]


def _c10d(names: str) -> list[str]:
    return [f"c10d::{name}" for name in names.split()]


def _functional(names: str) -> list[str]:
    return [f"_c10d_functional::{name}" for name in names.split()]


READS_NOTHING = frozenset(
    # These change metadata in place.
    _aten("as_strided_ detach_ rename_ requires_grad_ resize_ resize_as_ set_ set_data squeeze_ swapaxes_ swapdims_ t_")
    + _aten("transpose_ unsqueeze_ record_stream retain_grad _coalesced_ _resize_output_ _backward")
    # These return views, or may, without saying so.
    + _aten("align_as align_tensors atleast_1d atleast_2d atleast_3d broadcast_tensors cartesian_prod data meshgrid")
    + _aten("to_dense flatten_dense_tensors unflatten_dense_tensors unsafe_chunk unsafe_split unsafe_split_with_sizes")
    + _aten("_unsafe_view lift fill isreal _shape_as_tensor _dim_arange _efficientzerotensor _assert_tensor_metadata")
    + _aten("_sparse_coo_tensor_unsafe _sparse_coo_tensor_with_dims_and_tensors _sparse_compressed_tensor_unsafe")
    + _c10d("barrier monitored_barrier_")
    + [f"inductor::{name}" for name in ("resize_storage_bytes_", "_reinterpret_tensor", "_alloc_from_pool")]
    + ["inductor::accumulate_grad_", "fsdp::set_", "_c10d_functional::wait_tensor"]
)

READS_AFTER_ALL = frozenset(_aten("item _local_scalar_dense is_nonzero equal allclose tolist new_tensor"))
"""They look like questions about metadata, or like factories."""

MODELS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_aten("to type_as reshape_as"), ("other",)),
    **dict.fromkeys(_aten("new_tensor copy"), ("self",)),
}
"""Arguments that lend only their shape, dtype or device."""

FILL_ANY_SHAPE = frozenset(_aten("arange range linspace logspace"))
"""They leave the shape of an `out` alone if it has the right number of elements."""

OVERWRITES = frozenset(
    _aten("copy_ fill_ zero_ _foreach_copy_ _foreach_zero_ __setitem__ fill_diagonal_")
    + _aten("bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_")
    + _aten("index_copy_ index_fill_ masked_fill_ masked_scatter_")
    + _c10d("_allgather_base_ _reduce_scatter_base_ allgather_ allgather_coalesced_ allgather_into_tensor_coalesced_")
    + _c10d("alltoall_ alltoall_base_ broadcast_ gather_ recv_ recv_any_source_ reduce_scatter_ scatter_")
    + _c10d("reduce_scatter_tensor_coalesced_")
    + _functional("broadcast_ irecv all_gather_into_tensor_out reduce_scatter_tensor_out")
    + ["fsdp::copy_"]
)
"""They do not read what they write in place."""

_STATISTICS = ("running_mean", "running_var")
_BATCH_NORMS = _aten("batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm")

ALSO_WRITTEN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_BATCH_NORMS + _aten("instance_norm batch_norm_update_stats"), _STATISTICS),
    **dict.fromkeys(_aten("batch_norm_gather_stats batch_norm_gather_stats_with_counts"), _STATISTICS),
    **dict.fromkeys(_c10d("allreduce_ allreduce_coalesced_ broadcast_ reduce_ recv_ recv_any_source_"), ("tensors",)),
    **dict.fromkeys(_functional("irecv batch_p2p_ops"), ("tensor", "tensors")),
    **dict.fromkeys(
        _c10d("_allgather_base_ allgather_ allgather_coalesced_ allgather_into_tensor_coalesced_ gather_ scatter_")
        + _c10d("_reduce_scatter_base_ reduce_scatter_ reduce_scatter_tensor_coalesced_ alltoall_ alltoall_base_"),
        ("output", "outputs", "output_tensor", "output_tensors", "output_lists"),
    ),
}


_DROPOUTS = _aten("dropout alpha_dropout feature_dropout feature_alpha_dropout")


def _drops(arguments: Arguments) -> bool:
    return bool(arguments["train"]) and isinstance(arguments["p"], (int, float)) and arguments["p"] > 0


WRITES_IF: dict[str, Condition] = {
    **dict.fromkeys([*_BATCH_NORMS, "aten::_native_batch_norm_legit"], lambda arguments: bool(arguments["training"])),
    **dict.fromkeys([f"{name}_" for name in _DROPOUTS], _drops),
    "aten::instance_norm": lambda arguments: bool(arguments["use_input_stats"]),
    "aten::conj_physical_": lambda arguments: arguments["self"].is_complex(),
    "aten::copy_": lambda arguments: arguments["self"] is not arguments["src"],
    **dict.fromkeys(_c10d("broadcast_") + _functional("broadcast_"), collectives.receives_broadcast),
    **dict.fromkeys(_c10d("allreduce_ reduce_") + _functional("all_reduce_"), collectives.stores_reduction),
}
"""When the condition fails, what would have been written in place is at most read."""

WRITES_ONLY: dict[str, Callable[[Arguments], list[Tensor]]] = {
    "_c10d_functional::batch_p2p_ops": collectives.receiving_in_batch,
    graphs.INPUT: graphs.written_by_kernels,
}
"""They write only some members of a list."""

READS_ONLY: dict[str, Callable[[Arguments], list[Tensor]]] = {graphs.INPUT: graphs.read_by_kernels}
"""They read only some."""


def destination_of(arguments: Arguments) -> tuple[torch.device, Any]:
    """The device and dtype that a call of aten::to or aten::as_tensor asks for."""
    source = arguments["self"]
    model = arguments.get("other", source)
    device, dtype = arguments.get("device"), arguments.get("dtype")
    if (kind := arguments.get("device_type")) and not isinstance(device, (str, torch.device)):
        device = f"{kind}:{device}" if isinstance(device, int) and device >= 0 else kind
    if dtype is not None and not isinstance(dtype, torch.dtype):
        device, dtype = _named_by(dtype, device)
    return model.device if device is None else torch.device(device), dtype or model.dtype


def _named_by(kind: Any, device: Any) -> tuple[Any, torch.dtype | None]:
    """For Python's number types, and for the classes or names that `type()` takes, such as torch.cuda.FloatTensor."""
    if kind in DTYPES_OF_NUMBERS:
        return device, DTYPES_OF_NUMBERS[kind]
    name = kind if isinstance(kind, str) else f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
    *modules, last = name.replace("sparse.", "").split(".")
    dtype = getattr(getattr(torch, last, None), "dtype", None)
    return (modules[1] if len(modules) == 2 else "cpu", dtype) if isinstance(dtype, torch.dtype) else (device, None)


def _converts(arguments: Arguments) -> bool:
    source = arguments["self"]
    if not isinstance(source, Tensor):
        return True  # any tensors in a list are gathered into a new one
    with tolerating(RuntimeError, TypeError):  # torch is about to reject the device
        device, dtype = destination_of(arguments)
        moves = device.type != source.device.type or not (source.is_cpu or device.index in (None, source.device.index))
        reorders = arguments.get("memory_format") in CHANNELS_LAST and _is_scattered(arguments)
        return device.type != "meta" and bool(arguments.get("copy") or moves or reorders or dtype != source.dtype)
    return False


def _is_scattered(arguments: Arguments) -> bool:
    wanted = arguments.get("memory_format")
    return not arguments["self"].is_contiguous(
        memory_format=wanted if wanted in CHANNELS_LAST else torch.contiguous_format
    )


def _cannot_view(method: str) -> Condition:
    def condition(arguments: Arguments) -> bool:
        tensor, *others = arguments.values()
        if tensor.is_contiguous():
            return False
        with tolerating(RuntimeError, TypeError, IndexError), no_modes_no_grad():
            twin = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
            result = getattr(twin, method)(*others)
            return result is not twin and base_of(result) is None
        return False

    return condition


def is_basic(index: Any) -> bool:
    """Whether indexing with this makes a view."""
    return not any(map(_is_advanced, index if isinstance(index, tuple) else (index,)))


def is_plain_index(index: Any) -> bool:
    """Whether we can index with this without running any of the program's code, such as an `__index__`."""
    items = index if isinstance(index, tuple) else (index,)
    parts = (
        part for item in items for part in ((item.start, item.stop, item.step) if isinstance(item, slice) else (item,))
    )
    return all(part is None or part is Ellipsis or is_plain_integer(part) for part in parts)


def _is_advanced(item: Any) -> bool:
    is_mask = isinstance(item, bool) or (isinstance(item, Tensor) and item.dtype is torch.bool)
    return is_mask or isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


READS_IF: dict[str, Condition] = {
    **dict.fromkeys(_aten("to type_as as_tensor"), _converts),
    **dict.fromkeys(_aten("contiguous ravel"), _is_scattered),
    **dict.fromkeys(_DROPOUTS + [f"{name}_" for name in _DROPOUTS], _drops),
    **{f"aten::{method}": _cannot_view(method) for method in ("reshape", "reshape_as", "flatten")},
    "aten::pin_memory": lambda arguments: arguments["self"].untyped_storage().nbytes() == 0,
    "aten::resolve_conj": lambda arguments: arguments["self"].is_conj(),
    "aten::resolve_neg": lambda arguments: arguments["self"].is_neg(),
    **dict.fromkeys(_aten("conj_physical conj_physical_"), lambda arguments: arguments["self"].is_complex()),
    "aten::dequantize": lambda arguments: getattr(arguments.get("self"), "is_quantized", True),
    "aten::sum_to_size": lambda arguments: arguments["self"].shape != arguments["size"],
    "aten::einsum": lambda arguments: len(arguments["tensors"]) > 1,  # one alone may be merely permuted
    "aten::__getitem__": lambda arguments: not is_basic(arguments["index"]),
}
"""Composites that return their first operand, or a view of it, unless the condition holds."""
