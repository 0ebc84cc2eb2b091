"""The operators and callables by which data moves between the host and devices, and which make the host wait."""

from __future__ import annotations

from safetensorops._operators import collectives


def _qualified(namespace: str, names: str) -> tuple[str, ...]:
    return tuple(f"{namespace}::{name}" for name in names.split())


CONVERSIONS = _qualified("aten", "to _to_copy")
"""They return a copy of `self`. Module.to, and the methods that are named after devices, end in these."""
COPIES = _qualified("aten", "copy_ _foreach_copy_")
"""They fill `self` from `src`."""
FUNCTIONAL_COPIES = _qualified("aten", "copy _foreach_copy")
"""They return what those would have made of `self`."""

READBACKS = _qualified("aten", "item tolist is_nonzero _local_scalar_dense equal allclose")
SIZED_BY_VALUES = _qualified(
    "aten",
    "argwhere bincount masked_select nonzero nonzero_numpy repeat_interleave unique_consecutive unique_dim _unique2",
)
"""Each of these waits for the current stream, if an operand is on a device."""

COLLECTIVES = (
    *collectives.OPERATORS,
    *_qualified(
        "_c10d_functional", "all_gather_into_tensor all_gather_into_tensor_coalesced all_gather_into_tensor_out"
    ),
    *_qualified(
        "_c10d_functional", "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_ all_to_all_single"
    ),
    *_qualified("_c10d_functional", "broadcast broadcast_ reduce_scatter_tensor reduce_scatter_tensor_coalesced"),
)
BARRIER = "torch._C._distributed_c10d.ProcessGroup.barrier"

STORAGE_COPY = "torch.UntypedStorage.copy_"
STORAGE_READS = (
    *(f"torch._C.StorageBase.{name}" for name in ("__getitem__", "_write_file")),
    "torch._C.PyTorchFileWriter.write_record",
)
STORAGE_WRITES = tuple(f"torch._C.StorageBase.{name}" for name in ("fill_", "_byteswap", "_set_from_file"))
STORAGE_MOVES = tuple(
    f"torch._C.StorageBase.{name}" for name in ("_share_fd_cpu_", "_share_filename_cpu_", "_resize_with_addr_")
)
