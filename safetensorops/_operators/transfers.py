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

MAY_WAIT = _qualified(
    "aten",
    """
    as_tensor new_tensor cholesky ctc_loss histc index index_put index_put_ _index_put_impl_ inverse isin
    linalg_cholesky linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv linalg_ldl_factor linalg_lstsq
    linalg_lu_factor linalg_matrix_exp linalg_matrix_rank linalg_pinv linalg_solve linalg_svd linalg_svdvals
    masked_scatter masked_scatter_ matrix_exp mode nanquantile one_hot pinverse quantile svd tensor_split _unique
    to_sparse to_sparse_csr coalesce _linalg_check_errors
    """,
)
"""These may, to check a result, to learn a size or to send a list."""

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
"""The one callable without a schema that takes non_blocking."""
