"""What ATen's kernels make of an output that is strided, or that lies on an operand. No schema says so.

An operator that is named nowhere here gets copies, which is always right. The tables spare the copy where a kernel is
known to cope, and mark what is known to go wrong. `python -m tests.aliasing` tests them against the installed torch.
Names stand for the in-place form too. After a colon come the arguments that are meant, unless all are.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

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
_PRODUCTS = "mm bmm mv dot vdot matmul linalg_matmul addmm addmv addbmm baddbmm _addmm_activation _int_mm _scaled_mm"
_REDUCTIONS = "sum nansum mean nanmean prod amax amin std var norm linalg_norm linalg_vector_norm all any"

_ALLOWS_OWN_OUTPUT = _Table(
    *(f"{name}:self" for name in f"{_SCATTERS} addmm addmv addbmm baddbmm addr _addmm_activation".split()),
    "cumsum cumprod logcumsumexp tril triu renorm sort msort softmax _softmax log_softmax _log_softmax",
    "cholesky linalg_cholesky linalg_cholesky_ex linalg_solve_triangular:B",
)
_SPOILS_OWN_OUTPUT = _Table(
    _PRODUCTS,
    _REDUCTIONS,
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
_UNIFORM = _Table("fill zero _foreach_zero")

_HEEDS_STRIDES = _Table(
    _JOINS,
    _SCATTERS,
    _PRODUCTS,
    _REDUCTIONS,
    "aminmax argmax argmin logsumexp cumsum cumprod sort argsort topk gather index_select addr outer linear",
    "zeros ones full eye empty arange linspace logspace alias_copy split_with_sizes_copy _chunk_cat",
    "cholesky cholesky_solve cholesky_inverse triangular_solve lu_solve qr geqrf svd inverse",
)
_IGNORES_STRIDES = _Table("avg_pool3d gelu narrow_copy tril triu")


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


def allows_own_output(operator: str, argument: str) -> bool:
    """Whether the output may be the very same view as this argument."""
    return is_for_lists(operator) or _is_elementwise(operator) or _ALLOWS_OWN_OUTPUT.has(operator, argument)


def spoils_own_output(operator: str, argument: str) -> bool:
    """Whether it is known that it may not."""
    return _SPOILS_OWN_OUTPUT.has(operator, argument)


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
    operator = kernel_of(schema)
    if not schema.having(Role.OUT) or not _has_kernel_that_writes(schema):
        return False
    if _IGNORES_STRIDES.has(operator):
        return True
    # Linear algebra wants its outputs in column order. Random numbers would land elsewhere in a copy.
    is_exempt = ("linalg_" in operator and operator != "aten::linalg_lu") or draws_numbers(schema)
    return not (is_exempt or _is_elementwise(operator) or _HEEDS_STRIDES.has(operator))


def heeds_strides_this_time(operator: str, arguments: Arguments) -> bool:
    if operator in ("aten::tril", "aten::triu"):
        return not arguments["out"].is_cpu or _has_one_batch_stride(arguments["out"])
    if operator != "aten::gelu":
        return False
    source = arguments["self"]  # only oneDNN ignores them
    uses_onednn = source.is_cpu and source.is_contiguous() and source.dtype is not torch.float64
    return not (uses_onednn and arguments["approximate"] == "none")


def _has_one_batch_stride(matrices: Tensor) -> bool:
    """Whether the stride of the last batch dimension leads from each matrix to the next."""
    sizes, strides = matrices.shape[:-2], matrices.stride()[:-2]
    return all(size == 1 or strides[dim] == strides[-1] * sizes[dim + 1 :].numel() for dim, size in enumerate(sizes))


def ignores_strides(operator: str) -> bool:
    """Whether its kernel for the host is known to."""
    return _IGNORES_STRIDES.has(operator)


def may_vary(schema: Schema) -> bool:
    """Whether it may write differing values."""
    return not _UNIFORM.has(schema.operator) and _has_kernel_that_writes(schema)
