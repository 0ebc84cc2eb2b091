"""What checks that read the values of an operand have in common.

Reading a device tensor waits for the device. So each such check serves two rules: its own, by default, for host
tensors, and the strict `device-values` for all others.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real
from safetensorops._findings.interruptions import tolerating
from safetensorops._hooks.flag import Flag
from safetensorops._memory.geometry import is_in_memory

Result = TypeVar("Result")

READING_DEVICES = Flag()
"""Set while `device-values` is on."""


DEVICE_VALUES = Rule(
    "device-values",
    summary="A tensor on a device holds values that a kernel will use as addresses, or cannot work with.",
    explanation="The default rules read labels, offsets, indices and pivots only on the host, because reading them "
    "on a device waits for all the work that is queued there. This rule applies the same checks on devices.",
    remedy="correct the values before the call",
    strict=True,
    on_switch=READING_DEVICES.set,
)

UNREADABLE: list[Callable[[Tensor], object]] = []
"""What the guards of memory and copies know: tests for a tensor whose values are gone, or have yet to arrive."""


def can_scan(value: Any) -> bool:
    """Whether this is an ordinary tensor whose values it is safe to look at."""
    if not is_in_memory(value):
        return False  # memory that has been freed is for other rules to report
    if any(is_unreadable(value) for is_unreadable in UNREADABLE):
        return False
    return not (value.is_cuda and torch.cuda.is_current_stream_capturing())


def can_read(tensor: Tensor) -> bool:
    """The same as `can_scan`, for a tensor of any layout."""
    return can_scan(tensor) if tensor.layout == torch.strided else is_real(tensor)


def can_scan_on_host(value: Any) -> bool:
    return can_scan(value) and value.is_cpu


def attempt(operation: Callable[..., Result], *args: Any, **kwargs: Any) -> Result | None:
    """None if torch rejects the operands, as it is about to do for the user's call too."""
    with tolerating(RuntimeError, TypeError, IndexError), no_modes_no_grad():
        return operation(*args, **kwargs)
    return None


def first(mask: Tensor) -> tuple[int, ...] | None:
    """The index of the first element that is true, if there is one."""
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None


def entry(name: str, tensor: Tensor, index: tuple[int, ...]) -> str:
    """One element, for a message: "offsets[2] is 7"."""
    return f"{name}{list(index) if index else ''} is {tensor[index].item()}"


def values_of(vector: Tensor) -> list[Any]:
    with no_modes_no_grad():
        return vector.tolist()
