"""Dotted paths of torch's native callables, grouped by what they do to a tensor's data."""

from __future__ import annotations

import types

import torch

_MODULES = ("_nn", "_linalg", "_fft", "_special", "_sparse")
_OPERATORS = {
    name.removeprefix("aten::").partition(".")[0]
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("aten::")
}

# These look at metadata only, or make views, or may do either: none is sure to touch the data.
_BLIND = frozenset(
    """
    adjoint alias align_as align_tensors align_to as_strided as_strided_ atleast_1d atleast_2d atleast_3d
    broadcast_tensors broadcast_to cartesian_prod ccol_indices chunk coalesce col_indices conj conj_physical_
    crow_indices cudnn_is_acceptable data_ptr dense_dim detach detach_ diagonal dim dsplit element_size
    expand expand_as fill flatten_dense_tensors get_device hsplit imag indices isreal linalg_diagonal meshgrid
    moveaxis movedim narrow numel permute positive q_per_channel_axis q_per_channel_scales q_per_channel_zero_points
    q_scale q_zero_point qscheme real record_stream refine_names rename rename_ requires_grad_ resize_ resize_as_
    result_type retain_grad row_indices select set_ size slice_inverse sparse_bsc_tensor
    sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor sparse_dim split
    split_with_sizes squeeze squeeze_ storage_offset stride sum_to_size swapaxes swapaxes_ swapdims swapdims_ t t_
    tensor_split to_dense transpose transpose_ unbind unflatten unflatten_dense_tensors unfold unsafe_chunk
    unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_ values view view_as view_as_complex view_as_real vsplit
    """.split()
)
_PRIVATE_KERNELS = tuple(
    """
    _amp_ _chunk_cat _ctc_loss _foreach_ _fused_ada _fused_sgd _grouped_mm _int_mm _is_all_true _local_scalar_dense
    _log_softmax _lu_with_info _native_multi_head _pack_padded _pad_packed _sample_dirichlet _scaled_ _softmax
    _standard_gamma _transformer_ _unique _upsample_ _weight_norm
    """.split()
)
# Bound by hand, under names that are not those of operators.
_BINDINGS = frozenset(
    """
    apply_ as_tensor asarray bfloat16 bool byte cdouble cfloat char cpu cuda double float half int long map2_ map_
    mtia new_tensor short tensor tolist type xpu
    """.split()
)
_UPDATING_OPERATORS = frozenset(
    f"__{name}__" for name in "iadd isub imul idiv ifloordiv imod iand ior ixor ilshift irshift setitem".split()
)


def touches_data(path: str) -> bool:
    name = name_of(path)
    if path.startswith("torch.UntypedStorage."):
        return False
    if name in _BINDINGS or name == "is_nonzero":
        return True
    if name.startswith("__"):
        return True  # the arithmetic, comparison and conversion operators
    if name in _BLIND or name.startswith(("is_", "new_", "sym_")) or name.endswith("_like"):
        return False
    return name in _OPERATORS and (not name.startswith("_") or name.startswith(_PRIVATE_KERNELS))


def is_in_place(name: str) -> bool:
    return name in _UPDATING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _functions() -> list[str]:
    native = torch._C._VariableFunctions
    paths = [
        f"torch.{name}" if vars(torch).get(name) is getattr(native, name) else f"torch._C._VariableFunctions.{name}"
        for name in dir(native)
        if not name.startswith("__")
    ]
    for module in _MODULES:
        members = vars(getattr(torch._C, module))
        paths += [f"torch._C.{module}.{name}" for name in members if type(members[name]) is types.BuiltinFunctionType]
    return paths


def _methods() -> list[str]:
    members = vars(next(base for base in torch.Tensor.__mro__ if base.__module__ == "torch._C"))
    names = [name for name in members if type(members[name]) is types.MethodDescriptorType]
    return [f"torch.Tensor.{name}" for name in (*names, "__getitem__", "__setitem__")]


def name_of(path: str) -> str:
    return path.rpartition(".")[2]


FUNCTIONS = tuple(_functions())
"""Every native function. Only these can take `out=`."""

EVERYTHING = (*FUNCTIONS, *_methods())
"""Every native function, method and operator."""

OPERATIONS = tuple(filter(touches_data, EVERYTHING))
"""Those that may read or write the data of its operands."""

IN_PLACE = tuple(path for path in OPERATIONS if is_in_place(name_of(path)))
"""Those that write to their first operand."""

DLPACK_EXPORTS = ("torch._C._to_dlpack", "torch._C._to_dlpack_versioned")
EXPORTS = ("torch.Tensor.numpy", "torch.Tensor.__deepcopy__", "torch.Tensor._reduce_ex_internal", *DLPACK_EXPORTS)
"""Ways for data to leave a tensor without an operation."""

SAVE = ("torch.save", "torch.serialization.save")
SHARING = ("torch.UntypedStorage._share_fd_cpu_", "torch.UntypedStorage._share_filename_cpu_")
STORAGE_METHODS = tuple(
    f"torch.UntypedStorage.{name}"
    for name in "_get_filename _share_fd_cpu_ _share_filename_cpu_ copy_ data_ptr fill_ is_shared resize_".split()
)
COMPILED_RESIZES = tuple(f"torch.ops.inductor.resize_storage_bytes_{overload}._op" for overload in ("", ".default"))
"""How compiled code frees and regrows a storage."""
