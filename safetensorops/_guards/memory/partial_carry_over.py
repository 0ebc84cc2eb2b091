"""`.data =`, set_ and a sparse resize_ each take over only part of a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Rule
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_functional, is_real, layers_of, storage_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.memory.reallocation import SET
from safetensorops._hooks.triggers import has_no_allocator, has_no_memory, other_kind, unstrided
from safetensorops._memory import entry_points
from safetensorops._memory.resizing import sizes_asked
from safetensorops._operators.call import Call

PARTIAL_ASSIGNMENT = Rule(
    "partial-assignment",
    summary="`.data =` or set_ would carry over only part of its source.",
    explanation="`.data =` on a compressed sparse tensor takes the new shape and dtype but keeps the old indices "
    "and values. set_ drops lazy conjugation and negation, and with explicit sizes it reinterprets the bytes "
    "of another dtype. Inside torch.func's transforms, `.data =` takes a wrapper's flags without what it wraps, and "
    "the next use of the tensor crashes.",
    remedy="bind a new tensor or Parameter instead",
)

SPARSE_SHRINK = Rule(
    "sparse-shrink",
    summary="resize_ would drop rows of a compressed sparse tensor that have entries.",
    explanation="Torch cuts the row pointers short but keeps the entries, which then land in the last row "
    "that is kept, or outside the matrix.",
    remedy="build a new tensor from the rows to keep, for instance through to_sparse_coo().narrow_copy()",
)

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED = (*_BY_ROWS, torch.sparse_csc, torch.sparse_bsc)


def _parts(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if tensor.layout in _BY_ROWS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


@PARTIAL_ASSIGNMENT.before(entry_points.SET_DATA, when=unstrided("tensor"), runs_on_fallback=True)
def check_compressed_assignment(tensor: Tensor, value: Any, /) -> None:
    if not (is_real(tensor) and is_real(value) and tensor.layout in _COMPRESSED and value.layout in _COMPRESSED):
        return
    is_whole = True
    with tolerating(RuntimeError), no_modes_no_grad():
        trial = tensor.detach()  # some releases may do it properly
        trial.data = value
        is_whole = trial.layout == value.layout and all(map(_is_same, _parts(trial), _parts(value)))
    if not is_whole:
        PARTIAL_ASSIGNMENT.report(f"a {tensor.layout} tensor would keep its old indices and values")


_MAY_BE_A_WRAPPER = (
    unstrided("tensor", "value") | has_no_allocator("tensor", "value") | has_no_memory("tensor", "value")
)


@PARTIAL_ASSIGNMENT.before(entry_points.SET_DATA, when=other_kind("tensor", "value") & _MAY_BE_A_WRAPPER)
def check_wrapper_assignment(tensor: Tensor, value: Any, /) -> None:
    if not isinstance(value, Tensor):
        return
    if is_real(tensor) and (is_functional(value) or len(layers_of(value)) > 1):
        fault = "the new value was made inside a transform such as torch.func.grad, but the tensor lives outside it"
    elif is_real(value) and is_functional(tensor):
        fault = "the tensor was made inside functionalize(), but the new value lives outside it"
    else:
        return
    remedy = (
        "return the value from the transformed function and assign it afterwards, or use torch.func.functional_call"
    )
    PARTIAL_ASSIGNMENT.report(fault, remedy=remedy)


def _is_same(kept: Tensor, wanted: Tensor) -> bool:
    if (kept.shape, kept.dtype, kept.device) != (wanted.shape, wanted.dtype, wanted.device):
        return False
    return kept.data_ptr() == wanted.data_ptr() or (kept.is_cpu and torch.equal(kept, wanted))


@PARTIAL_ASSIGNMENT.before(*SET, when=other_kind("self", "source"), runs_on_fallback=True)
def check_set(input: Tensor, source: Any, size: Any = None) -> None:
    if storage_of(source) is None or storage_of(input) is None or source.numel() == 0:
        return
    if source.dtype is not input.dtype:
        if size is not None:  # without one torch checks the dtype itself
            PARTIAL_ASSIGNMENT.report(
                f"the bytes of a {source.dtype} tensor would be read as {input.dtype}",
                remedy="convert the source with to(); to reinterpret it on purpose, pass its untyped_storage()",
            )
    elif (source.is_conj(), source.is_neg()) != (input.is_conj(), input.is_neg()):
        PARTIAL_ASSIGNMENT.report(
            f"the source has is_conj={source.is_conj()} and is_neg={source.is_neg()}, but the tensor would keep "
            f"is_conj={input.is_conj()} and is_neg={input.is_neg()}",
            remedy="call resolve_conj() and resolve_neg() on both first, or assign to .data",
        )


@SPARSE_SHRINK.before(*aten("resize_ resize_as_"), when=unstrided("self"))
def check_sparse_resize(call: Call, /) -> None:
    tensor, sizes = call["self"], sizes_asked(call)
    if sizes is None or len(sizes) < 2 or not is_real(tensor) or tensor.layout not in _COMPRESSED:
        return
    rows = sizes[-2]
    if tensor.dim() != 2 or not tensor.is_cpu or not 0 <= rows < tensor.shape[0]:
        return
    with no_modes_no_grad():
        pointers, indices, values = _parts(tensor)
        kept = -(-rows // (values.shape[1] if values.dim() == 3 else 1))  # in blocks
        if tensor.layout == torch.sparse_csr:  # torch keeps no more entries than the new size has places
            strays = min(len(indices), rows * sizes[-1]) - int(pointers[kept])
        else:
            strays = int(pointers[-1] - pointers[kept] if tensor.layout in _BY_ROWS else (indices >= kept).sum())
    if strays > 0:
        SPARSE_SHRINK.report(f"{strays} entries would outlive their rows, from size {tuple(tensor.shape)} to {sizes}")
