"""What ATen's kernels make of an output that is strided, or that lies on an operand. No schema says so.

The tables mark what is known to go wrong, and only that is repaired. `python -m tests.aliasing` and
`python -m tests.sweep.outputs` test them against the installed torch.
Names stand for the in-place form too. After a colon come the arguments that are meant, unless all are.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from safetensorops._compat.switches import is_onednn_enabled
from safetensorops._compat.tensors import is_channels_last
from safetensorops._operators.corrections import Arguments
from safetensorops._operators.schemas import Role, Schema


class _Table:
    def __init__(self, *lines: str) -> None:
        entries = (entry.partition(":") for line in lines for entry in line.split())
        self._arguments = {name: arguments and arguments.split(",") for name, _, arguments in entries}

    def has(self, operator: str, argument: str | None = None) -> bool:
        arguments = self._arguments.get(_stem(operator))
        return arguments is not None and (not arguments or argument is None or argument in arguments)


def _stem(operator: str) -> str:
    name = operator.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


_OTHER_KERNELS = {"aten::max.unary_out": "aten::amax", "aten::min.unary_out": "aten::amin"}
_UNTAGGED_ELEMENTWISE = _Table(
    "copy floor_divide complex polar _add_relu hardswish bernoulli absolute negative fix multiply divide subtract",
    "arccos arccosh arcsin arcsinh arctan arctan2 arctanh greater greater_equal less less_equal not_equal",
    "__iand__ __ior__ __ixor__ __ilshift__ __irshift__ __lshift__ __rshift__",
    "special_digamma special_erf special_erfc special_erfinv special_exp2 special_expit special_expm1 special_psi",
    "special_gammainc special_gammaincc special_gammaln special_i0 special_log1p special_logit special_polygamma",
    "special_round special_sinc special_xlogy",
)
_JOINS = "cat concat concatenate stack _stack hstack vstack dstack column_stack row_stack"
_SCATTERS = "scatter scatter_add scatter_reduce index_add index_copy index_reduce"
_REDUCTIONS = "sum nansum mean nanmean prod amax amin std var norm linalg_norm linalg_vector_norm all any"

_SPOILS_OWN_OUTPUT = _Table(
    "mm bmm mv dot vdot matmul linalg_matmul _int_mm _scaled_mm",
    "addmm:mat1,mat2 _addmm_activation:mat1,mat2 addmv:mat,vec addbmm:batch1,batch2 baddbmm:batch1,batch2",
    _REDUCTIONS,
    "lu_solve:LU_data linalg_multi_dot",
    *(f"{name}:weight,bias,running_mean,running_var" for name in ("native_batch_norm", "_native_batch_norm_legit")),
    "linear avg_pool2d avg_pool3d ormqr:self searchsorted:sorted_sequence linalg_ldl_solve linalg_matrix_power",
    "linalg_solve_triangular:self linalg_inv linalg_inv_ex inverse linalg_lstsq:self",
)
_REFUSES_ANY_OVERLAP = _Table(
    _JOINS,
    *(f"{name}:index,src,source" for name in _SCATTERS.split()),
    "index_put _index_put_impl put take index index_select index_fill:index gather:self masked_select nonzero",
    "cross linalg_cross kthvalue:self",
)
_REFUSES_PARTIAL_OVERLAP = _Table(
    *(f"{name}:self" for name in f"{_SCATTERS} addmm addmv addbmm baddbmm".split()),
    "addr outer ger kron gather:index cumsum cumprod logcumsumexp renorm sort msort topk mode aminmax",
)
_EXPANDS_FIRST = _Table("__setitem__ addmm addmv addbmm baddbmm bernoulli")
_READS_FIRST = _Table("fill:value masked_fill:value index_fill:value")
_INDEXED = _Table(_SCATTERS, "index_put _index_put_impl put index_fill masked_fill masked_scatter")
_PICKS = _Table("index_select:self gather:self take:self take_along_dim:self index:self masked_select:self")
_UNIFORM = _Table("fill zero _foreach_zero")

_IGNORES_STRIDES = _Table(
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data col2im im2col narrow_copy",
    *(f"{name} {name}_backward" for name in "avg_pool3d adaptive_avg_pool3d adaptive_max_pool3d".split()),
    *(f"{name} {name}_backward" for name in ("fractional_max_pool2d", "fractional_max_pool3d")),
    "slow_conv_transpose3d upsample_bicubic2d_backward _convert_indices_from_coo_to_csr",
)


@cache
def _tags(operator: str) -> dict[str, set[str]]:
    packet = getattr(torch.ops.aten, operator.removeprefix("aten::"), None)
    names = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return {name: {tag.name for tag in getattr(packet, name).tags} for name in names}


def _has_tag(schema: Schema, tag: str) -> bool:
    return tag in _tags(schema.operator).get(schema.overload or "default", ())


@cache
def _is_elementwise(operator: str) -> bool:
    tags = (each for name in (operator, _stem(operator)) for each in _tags(name).values())
    return _UNTAGGED_ELEMENTWISE.has(operator) or any("pointwise" in each for each in tags)


def _has_kernel_that_writes(schema: Schema) -> bool:
    """Other libraries' operators may mean their aliasing. A generated overload computes apart, and then copies."""
    writes = schema.operator.startswith("aten::") and schema.having(Role.WRITTEN)
    # Python's `mul(x, 2, out=y)` looks like a generated overload, but runs the kernel for two tensors.
    return bool(writes) and (is_elementwise(schema) or not _has_tag(schema, "generated"))


def kernel_of(schema: Schema) -> str:
    """The operator under which the tables know it."""
    return _OTHER_KERNELS.get(str(schema), schema.operator)


def is_elementwise(schema: Schema) -> bool:
    """Whether each element of its one result depends only on the operands' elements at the same index."""
    return _is_elementwise(kernel_of(schema))


def is_for_lists(operator: str) -> bool:
    return operator.startswith("aten::_foreach_")


def is_indexed(operator: str) -> bool:
    """Whether an index or a mask picks the elements that it writes."""
    return _INDEXED.has(operator)


def draws_numbers(schema: Schema) -> bool:
    return _has_tag(schema, "nondeterministic_seeded") or any(each.type == "Generator" for each in schema.parameters)


# An output that lies on an operand


def may_misread(schema: Schema) -> bool:
    return bool(schema.having(Role.READ)) and _has_kernel_that_writes(schema)


def spoils_own_output(operator: str, argument: str) -> bool:
    """Whether it is known to go wrong if its output is the very same view as this argument."""
    is_reordered = picks_from(operator, argument) or (is_indexed(operator) and argument not in ("self", "mask"))
    return is_reordered or _SPOILS_OWN_OUTPUT.has(operator, argument)


def picks_from(operator: str, argument: str) -> bool:
    """Whether an index or a mask picks the elements that it reads of this argument."""
    return _PICKS.has(operator, argument)


def refuses_overlap(operator: str, argument: str, *, is_aligned: bool) -> bool:
    """Whether it raises if it can see that its output overlaps this argument."""
    if _REFUSES_ANY_OVERLAP.has(operator, argument):
        return True
    is_checked = is_for_lists(operator) or _is_elementwise(operator) or _REFUSES_PARTIAL_OVERLAP.has(operator, argument)
    return is_checked and not is_aligned


def expands_first(operator: str) -> bool:
    """Whether it broadcasts an operand before it looks for overlap, which it then cannot see."""
    return _EXPANDS_FIRST.has(operator)


def reads_first(operator: str, argument: str, tensor: Tensor) -> bool:
    """Whether it is done with this argument before it writes: a single value, or a mask that it turns into indices."""
    is_mask = argument in ("index", "indices") and tensor.dtype in (torch.bool, torch.uint8)
    return is_mask or _READS_FIRST.has(operator, argument)


# An output that is strided


def may_ignore_strides(schema: Schema) -> bool:
    is_listed = _IGNORES_STRIDES.has(schema.operator) or _stem(schema.operator) in _IGNORES_STRIDES_IF
    return is_listed and bool(schema.having(Role.OUT)) and _has_kernel_that_writes(schema)


def ignores_strides(operator: str, arguments: Arguments, out: Tensor) -> bool:
    """Whether the host's kernel is known to write this output, which is not contiguous, wrongly."""
    condition = _IGNORES_STRIDES_IF.get(_stem(operator))
    return out.is_cpu and (condition is None or condition(arguments, out))


def _uses_onednn(arguments: Arguments, _: Tensor) -> bool:
    source = arguments["self"]
    is_eligible = source.is_contiguous() and source.dtype is not torch.float64 and arguments["approximate"] == "none"
    return bool(is_eligible and torch.backends.mkldnn.is_available() and is_onednn_enabled())


def _differs_from_input(arguments: Arguments, out: Tensor) -> bool:
    return not (is_channels_last(arguments["self"]) and is_channels_last(out))


def _confuses_batch_norm(arguments: Arguments, out: Tensor) -> bool:
    source = arguments["input"]
    if source.is_contiguous():
        return is_channels_last(out)
    return out.dim() > 1 and bool(arguments.get("training", True)) and not is_channels_last(source)


_IGNORES_STRIDES_IF: dict[str, Callable[[Arguments, Tensor], bool]] = {
    "gelu": _uses_onednn,
    "slow_conv_transpose2d": _differs_from_input,
    **dict.fromkeys(("tril", "triu", "linalg_lu", "lu_unpack"), lambda _, out: not _has_one_batch_stride(out)),
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"), _confuses_batch_norm),
    **dict.fromkeys(
        (f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic", "lanczos")),
        lambda _, out: not is_channels_last(out),
    ),
}


def _has_one_batch_stride(matrices: Tensor) -> bool:
    """Whether the stride of the last batch dimension leads from each matrix to the next."""
    sizes, strides = matrices.shape[:-2], matrices.stride()[:-2]
    return all(size == 1 or strides[dim] == strides[-1] * sizes[dim + 1 :].numel() for dim, size in enumerate(sizes))


def may_vary(schema: Schema) -> bool:
    """Whether it may write differing values."""
    return not _UNIFORM.has(schema.operator) and _has_kernel_that_writes(schema)
