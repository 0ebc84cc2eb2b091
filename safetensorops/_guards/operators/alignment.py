"""Elements at addresses that the processor's aligned loads and stores do not accept."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.triggers import misaligned
from safetensorops._operators.call import Call

MISALIGNED_MEMORY = Rule(
    "misaligned-memory",
    summary="A complex128 tensor lies at an address that is no multiple of 16.",
    explanation="A tensor that borrows a buffer or an array can start at any byte. The CPU kernels move a complex128 "
    "with instructions that trap unless it is aligned, so that even clone() can kill the process. The guard has "
    "operators read an aligned copy, and refuses to let them write.",
    remedy="copy the data before borrowing it, or put it at an offset that is a multiple of 16",
)

_ALIGNMENT = 16  # narrower dtypes are moved with instructions that take any address


@MISALIGNED_MEMORY.before(EVERY_OPERATOR, when=misaligned(_ALIGNMENT))
def align_operands(call: Call, /) -> Followup | None:
    if (written := next(filter(_is_misaligned, call.writes), None)) is not None:
        MISALIGNED_MEMORY.report(f"{_described(written)}, and is to be written")
        return None
    read = {id(tensor): tensor for tensor in call.reads if _is_misaligned(tensor)}
    if not read or MISALIGNED_MEMORY.goes_unrepaired(fault := _described(next(iter(read.values())))):
        return None
    MISALIGNED_MEMORY.repaired(f"{fault}, so a copy is read")
    copies = {key: _aligned_copy(tensor) for key, tensor in read.items()}
    kwargs = {name: _replaced(value, copies) for name, value in call.kwargs.items()}
    return Followup(_replaced(call.args, copies), kwargs)


def _is_misaligned(tensor: Tensor) -> bool:
    if tensor.dtype != torch.complex128 or not tensor.is_cpu or (storage := storage_of(tensor)) is None:
        return False
    return tensor.numel() > 0 and storage.data_ptr() % _ALIGNMENT != 0


def _described(tensor: Tensor) -> str:
    excess = tensor.untyped_storage().data_ptr() % _ALIGNMENT
    return f"a complex128 tensor of size {tuple(tensor.shape)} starts {excess} bytes past a multiple of {_ALIGNMENT}"


def _aligned_copy(tensor: Tensor) -> Tensor:
    if tensor.is_conj():
        return _aligned_copy(tensor.conj()).conj()
    return torch.view_as_complex(torch.view_as_real(tensor).clone(memory_format=torch.contiguous_format))


def _replaced(value: Any, copies: dict[int, Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, copies) for item in value)
    return copies.get(id(value), value)
