"""The lowest integer divided by minus one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from safetensorops._checking.relations import by_relations
from safetensorops._checking.rule import PASS_UNCACHED, Rule, Verdict
from safetensorops._checking.scanning import attempt, can_scan_on_host
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real
from safetensorops._guards.operators.windows import axes_of
from safetensorops._hooks.triggers import NEVER, holds_outside, is_text
from safetensorops._operators.call import Call
from safetensorops._operators.integers import INT32_MAX, INT64_MAX, as_integer

DIVISION_OVERFLOW = Rule(
    "division-overflow",
    summary="The lowest int32 or int64 is divided by minus one.",
    explanation="The quotient is one more than the type can hold. An x86 processor traps on it, which kills the "
    "process. The lowest integer is a common marker, and is what NaN becomes when it is converted.",
    remedy="mask or clamp the lowest value first, or divide in a wider type",
)

# Whether the lowest integer and -1 kill the process cannot be probed from inside it.
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
REMAINDER_TRAPS, FLOOR_DIVISION_TRAPS = _RELEASE < (2, 10), _RELEASE < (2, 13)

_TRAPS = is_text("rounding_mode", "trunc") | (is_text("rounding_mode", "floor") if FLOOR_DIVISION_TRAPS else NEVER)
# A divisor beyond 32 bits can become -1 when it is converted to the type of the dividend.
_MAY_BE_MINUS_ONE = holds_outside("other", 0, INT32_MAX)


def _and_in_place(*names: str) -> list[str]:
    return [f"aten::{name}{suffix}" for name in names for suffix in ("", "_")]


# Devices do not trap, so these read values on the host only, in either tier.
@DIVISION_OVERFLOW.requires(
    *_and_in_place("div", "divide"), when=_TRAPS & _MAY_BE_MINUS_ONE, cache_by_signature=False, any_layout=True
)
def check_rounded_division(input: Any, other: Any, rounding_mode: str | None) -> str | None:
    traps = rounding_mode == "trunc" or (rounding_mode == "floor" and FLOOR_DIVISION_TRAPS)
    return check_division(input, other) if traps else None


def check_division(input: Any, other: Any) -> str | None:
    with no_modes_no_grad():
        dividend, divisor = _operand(input), _operand(other)
        if dividend is None or divisor is None:
            return None
        if (dtype := torch.result_type(dividend, divisor)) not in (torch.int32, torch.int64):
            return None
        is_minus_one = torch.as_tensor(divisor, device="cpu").to(dtype) == -1
        if not is_minus_one.any():
            return None
        lowest = torch.iinfo(dtype).min
        overflows = attempt(
            torch.logical_and, torch.as_tensor(dividend, device="cpu").to(dtype) == lowest, is_minus_one
        )
        return f"{lowest} divided by -1 does not fit in {dtype}" if overflows is not None and overflows.any() else None


for _names, _traps in ((["floor_divide"], FLOOR_DIVISION_TRAPS), (["remainder", "fmod"], REMAINDER_TRAPS)):
    if _traps:
        DIVISION_OVERFLOW.requires(
            *_and_in_place(*_names), when=_MAY_BE_MINUS_ONE, cache_by_signature=False, any_layout=True
        )(check_division)


@DIVISION_OVERFLOW.requires(
    *_and_in_place("lcm"), when=holds_outside("self", -INT32_MAX, INT64_MAX), cache_by_signature=False
)
def check_common_multiple(input: Tensor, other: Tensor) -> str | None:
    # Torch divides the input by the gcd, which for the lowest integer can come out as -1.
    is_readable = can_scan_on_host(input) and can_scan_on_host(other)
    return check_division(input, attempt(torch.gcd, input, other)) if is_readable else None


@DIVISION_OVERFLOW.requires("aten::avg_pool2d", "aten::avg_pool3d")
@by_relations()
def check_average(call: Call, /, input: Tensor, divisor_override: int | None) -> Verdict:
    if divisor_override != -1 or input.dtype != torch.int64 or not input.is_cpu:
        return None
    pool = getattr(functional, f"avg_pool{axes_of(call)}d")
    window = [call[name] for name in ("kernel_size", "stride", "padding", "ceil_mode")]
    sums = attempt(pool, input, *window, divisor_override=1) if can_scan_on_host(input) else None
    return check_division(sums, -1) or PASS_UNCACHED


def _operand(value: Any) -> Tensor | int | None:
    """A host tensor or a 64-bit integer; None for anything else."""
    if not isinstance(value, Tensor):
        number = as_integer(value)
        return number if number is not None and -INT64_MAX - 1 <= number <= INT64_MAX else None
    if is_real(value) and value.is_sparse:
        value = value.coalesce().values()
    return value if can_scan_on_host(value) else None
