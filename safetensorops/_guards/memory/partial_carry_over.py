"""`.data =`, set_ and a sparse resize_ each take over only part of a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.geometry import asked_sizes
from safetensorops._checking.rule import Rule
from safetensorops._compat.tensors import is_real, storage_of, unobserved
from safetensorops._guards.memory.resizing import RESIZE, RESIZE_AS, SET
from safetensorops._hooks.triggers import unstrided

PARTIAL_ASSIGNMENT = Rule(
    "partial-assignment",
    summary="`.data =` or set_ would carry over only part of its source.",
    explanation="`.data =` on a compressed sparse tensor takes the new shape and dtype but keeps the old indices "
    "and values. set_ drops lazy conjugation and negation, and with explicit sizes it reinterprets the bytes "
    "of another dtype.",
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


@PARTIAL_ASSIGNMENT.before("torch.Tensor.data", when=unstrided(0), core=True)
def check_compressed_assignment(tensor: Tensor, value: Any, /) -> None:
    if not (is_real(tensor) and is_real(value) and tensor.layout in _COMPRESSED and value.layout in _COMPRESSED):
        return
    with unobserved():
        trial = tensor.detach()  # some releases may do it properly
        try:
            trial.data = value
        except RuntimeError:
            return
        is_whole = trial.layout == value.layout and all(map(_is_same, _parts(trial), _parts(value)))
    if not is_whole:
        PARTIAL_ASSIGNMENT.report(f"a {tensor.layout} tensor would keep its old indices and values")


def _is_same(kept: Tensor, wanted: Tensor) -> bool:
    if (kept.shape, kept.dtype, kept.device) != (wanted.shape, wanted.dtype, wanted.device):
        return False
    return kept.data_ptr() == wanted.data_ptr() or (kept.is_cpu and torch.equal(kept, wanted))


@PARTIAL_ASSIGNMENT.before(SET, core=True)
def check_set(tensor: Tensor, /, source: Any = None, *geometry: Any, **named_geometry: Any) -> None:
    if storage_of(source) is None or storage_of(tensor) is None or source.numel() == 0:
        return
    if source.dtype is not tensor.dtype:
        if geometry or named_geometry:  # without them torch checks the dtype itself
            PARTIAL_ASSIGNMENT.report(
                f"the bytes of a {source.dtype} tensor would be read as {tensor.dtype}",
                remedy="convert the source with to(); to reinterpret it on purpose, pass its untyped_storage()",
            )
    elif (source.is_conj(), source.is_neg()) != (tensor.is_conj(), tensor.is_neg()):
        PARTIAL_ASSIGNMENT.report(
            f"the source has is_conj={source.is_conj()} and is_neg={source.is_neg()}, but the tensor would keep "
            f"is_conj={tensor.is_conj()} and is_neg={tensor.is_neg()}",
            remedy="call resolve_conj() and resolve_neg() on both first, or assign to .data",
        )


@SPARSE_SHRINK.before(RESIZE, when=unstrided(0))
def check_sparse_resize(tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
    sizes = asked_sizes(*args, **kwargs)
    if sizes is None or len(sizes) < 2 or not is_real(tensor) or tensor.layout not in _COMPRESSED:
        return
    rows = sizes[-2]
    if tensor.dim() != 2 or not tensor.is_cpu or not 0 <= rows < tensor.shape[0]:
        return
    with unobserved():
        pointers, indices, values = _parts(tensor)
        kept = -(-rows // (values.shape[1] if values.dim() == 3 else 1))  # in blocks
        dropped = int(pointers[-1] - pointers[kept] if tensor.layout in _BY_ROWS else (indices >= kept).sum())
    if dropped:
        SPARSE_SHRINK.report(f"{dropped} entries lie in the rows that go from size {tuple(tensor.shape)} to {sizes}")


@SPARSE_SHRINK.before(*RESIZE_AS, when=unstrided(0, "input"))
def check_sparse_resize_as(input: Tensor, the_template: Tensor, **_: Any) -> None:
    if is_real(the_template) and not the_template.is_nested:
        check_sparse_resize(input, the_template.shape)
