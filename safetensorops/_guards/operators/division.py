"""The lowest integer divided by minus one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from safetensorops._checking.integers import INT32_MAX, INT64_MAX, as_integer
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan
from safetensorops._compat import kernels
from safetensorops._compat.tensors import is_real, unobserved
from safetensorops._hooks.positional import holds_outside, is_text, outside

DIVISION_OVERFLOW = Rule(
    "division-overflow",
    summary="The lowest int32 or int64 is divided by minus one.",
    explanation="The quotient is one more than the type can hold. An x86 processor traps on it, which kills the "
    "process. The lowest integer is a common marker, and is what NaN becomes when it is converted.",
    remedy="mask or clamp the lowest value first, or divide in a wider type",
)


def _spellings(*names: str) -> list[str]:
    return [path for name in names for path in (f"torch.{name}", f"torch.Tensor.{name}", f"torch.Tensor.{name}_")]


_TRAPPING_MODES = ("trunc", "floor") if kernels.FLOOR_DIVISION_TRAPS else ("trunc",)
_TRAPPING_FUNCTIONS = []
if kernels.FLOOR_DIVISION_TRAPS:
    _TRAPPING_FUNCTIONS += [*_spellings("floor_divide"), "torch.Tensor.__ifloordiv__"]
if kernels.REMAINDER_TRAPS:
    _TRAPPING_FUNCTIONS += [*_spellings("remainder", "fmod"), "torch.Tensor.__mod__", "torch.Tensor.__imod__"]

# A divisor beyond 32 bits can become -1 when it is converted to the type of the dividend.
_MAY_BE_MINUS_ONE = holds_outside(1, "other", 0, INT32_MAX)


def _guard_rounding_mode(mode: str) -> None:
    @DIVISION_OVERFLOW.before(*_spellings("div", "divide"), when=is_text(-1, "rounding_mode", mode) & _MAY_BE_MINUS_ONE)
    def check_rounded_division(input: Any, other: Any, *, rounding_mode: Any = None, **_: Any) -> None:
        if rounding_mode == mode:
            check_division(input, other)


def check_division(input: Any, other: Any, **_: Any) -> None:
    dividend, divisor = _operand(input), _operand(other)
    if dividend is None or divisor is None:
        return
    with unobserved():
        dtype = torch.result_type(dividend, divisor)
        if dtype not in (torch.int32, torch.int64):
            return
        is_minus_one = torch.as_tensor(divisor, device="cpu").to(dtype) == -1
        if not is_minus_one.any():
            return
        lowest = torch.iinfo(dtype).min
        is_lowest = torch.as_tensor(dividend, device="cpu").to(dtype) == lowest
        overflows = _attempt(torch.logical_and, is_lowest, is_minus_one)
        if overflows is not None and overflows.any():
            DIVISION_OVERFLOW.report(f"{lowest} divided by -1 does not fit in {dtype}")


@DIVISION_OVERFLOW.before(*_spellings("lcm"), when=holds_outside(0, "input", -INT32_MAX, INT64_MAX))
def check_common_multiple(input: Tensor, other: Tensor, **_: Any) -> None:
    # Torch divides the input by the gcd, which for the lowest integer can come out as -1.
    if all(can_scan(each) and each.is_cpu for each in (input, other)):
        check_division(input, _attempt(torch.gcd, input, other))


def _attempt(operation: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor | None:
    """None if torch rejects the operands, as it is about to do for the user's call too."""
    try:
        with unobserved():
            return operation(*args, **kwargs)
    except (RuntimeError, TypeError, IndexError):
        return None


def _operand(value: Any) -> Tensor | int | None:
    """A host tensor or a 64-bit integer; None for anything else."""
    if not isinstance(value, Tensor):
        number = as_integer(value)
        return number if number is not None and -INT64_MAX - 1 <= number <= INT64_MAX else None
    if is_real(value) and value.is_sparse:
        with unobserved():
            value = value.coalesce().values()
    return value if can_scan(value) and value.is_cpu else None


def _guard_average_pool(dims: int) -> None:
    pool = getattr(functional, f"avg_pool{dims}d")

    @DIVISION_OVERFLOW.before(kernels.pools(dims).average, when=outside(6, "divisor_override", 0, INT32_MAX))
    def check_average(input: Tensor, *args: Any, divisor_override: Any = None, out: Any = None, **kwargs: Any) -> None:
        divisor = args[5] if len(args) > 5 else divisor_override
        if as_integer(divisor) == -1 and can_scan(input) and input.is_cpu and input.dtype == torch.int64:
            check_division(_attempt(pool, input, *args[:5], **kwargs, divisor_override=1), -1)


for _mode in _TRAPPING_MODES:
    _guard_rounding_mode(_mode)
for _dims in (2, 3):
    _guard_average_pool(_dims)
DIVISION_OVERFLOW.before(*_TRAPPING_FUNCTIONS, when=_MAY_BE_MINUS_ONE)(check_division)
