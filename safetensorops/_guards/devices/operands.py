"""Who touches each operand of a call: the host, at once, or a device, when its current stream gets there."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from safetensorops._checking.guards import Operator
from safetensorops._compat.streams import Backend, backend_of
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real
from safetensorops._findings.interruptions import tolerating
from safetensorops._operators import corrections, transfers
from safetensorops._operators.call import Call, tensors_in

CONVERSIONS, COPIES, COLLECTIVES = (
    [*map(Operator, names)] for names in (transfers.CONVERSIONS, transfers.COPIES, transfers.COLLECTIVES)
)


class Operand(NamedTuple):
    tensor: Tensor
    is_written: bool
    backend: Backend | None
    """None for the host."""


def operands_of(call: Call) -> list[Operand]:
    reads, writes = call.reads, [*filter(is_real, call.writes)]
    if call.operator in transfers.COPIES and writes:
        pairs = zip(tensors_in([call["src"]]), tensors_in([call["self"]]), strict=False)
        found = [operand for pair in pairs for operand in _of_copy(*pair, bool(call["non_blocking"]))]
    else:
        found = [Operand(tensor, False, _reader(call, tensor)) for tensor in reads]
        found += [
            Operand(tensor, True, _device_of(call) if tensor.is_cpu else backend_of(tensor.device)) for tensor in writes
        ]
    return [operand for operand in found if operand.tensor.is_cpu or operand.backend]


def touches_part(call: Call) -> bool:
    """Whether it may use only part of an operand: an index picks the elements, or the kernel is not torch's."""
    return call.is_selective or not call.operator.startswith(("aten::", "c10d::", "_c10d_functional::"))


def _of_copy(source: Tensor, destination: Tensor, non_blocking: bool) -> list[Operand]:
    near, far = backend_of(source.device), backend_of(destination.device)
    reader = near or _uploader(far, source, destination, non_blocking)
    return [] if destination.is_meta else [Operand(source, False, reader), Operand(destination, True, far or near)]


def _uploader(backend: Backend | None, source: Tensor, destination: Tensor, non_blocking: bool) -> Backend | None:
    if backend is None or source.layout is not torch.strided or source.is_nested:
        return backend
    return None if backend.traits.reads_at_once(source, destination, non_blocking=non_blocking) else backend


def _reader(call: Call, tensor: Tensor) -> Backend | None:
    if not tensor.is_cpu:
        return backend_of(tensor.device)
    backend = _device_of(call)
    if backend is None or (tensor.dim() == 0 and not _converts(call)):
        return None  # a kernel takes a single number by value
    with tolerating(RuntimeError, TypeError), no_modes_no_grad():
        dtype = corrections.destination_of(call.arguments)[1] if _converts(call) else None
        layout = call.arguments.get("memory_format") or torch.preserve_format
        result = torch.empty_like(tensor, dtype=dtype, device="meta", memory_format=layout)
        return _uploader(backend, tensor, result, bool(call.arguments.get("non_blocking")))
    return backend


def _converts(call: Call) -> bool:
    return call.operator in (*transfers.CONVERSIONS, "aten::as_tensor") and isinstance(call["self"], Tensor)


def _device_of(call: Call) -> Backend | None:
    """That to which the call takes its host operands."""
    if not _converts(call):
        return next((backend_of(tensor.device) for tensor in call.tensors() if not tensor.is_cpu), None)
    with (
        tolerating(RuntimeError, TypeError, AssertionError, ImportError),
        no_modes_no_grad(),
    ):  # torch will raise too
        device = corrections.destination_of(call.arguments)[0]
        return None if device.type == "cpu" else backend_of(torch.empty(0, device=device).device)
    return None
