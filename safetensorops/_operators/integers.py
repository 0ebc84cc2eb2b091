"""Reading arguments as the integers that torch would take them for."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import storage_of
from safetensorops._findings.interruptions import tolerating

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def is_plain_integer(value: Any) -> bool:
    """Whether reading it as an integer runs none of the program's code, which torch will run once and we must not."""
    return isinstance(value, (int, Tensor)) or type(value).__module__ == "numpy"


def as_integer(value: Any) -> int | None:
    """The integer that torch would take `value` for. None if it is none, or cannot be read unnoticed."""
    if type(value) is int:
        return value
    if not is_plain_integer(value):
        return None
    if isinstance(value, Tensor):
        storage = storage_of(value)
        if (
            storage is None
            or not value.is_cpu
            or (value.storage_offset() + 1) * value.element_size() > storage.nbytes()
        ):
            return None
    with tolerating(TypeError), no_modes_no_grad():
        return operator.index(value)
    return None


def as_integers(values: Any) -> tuple[int, ...] | None:
    """The same for each item of a list or tuple. None if `values` is neither, or if any item cannot be read."""
    if not isinstance(values, (tuple, list)):
        return None
    numbers = tuple(number for number in map(as_integer, values) if number is not None)
    return numbers if len(numbers) == len(values) else None
