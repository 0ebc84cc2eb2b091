"""Pooling at the call. The dense kernels check most things themselves, and those are left to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.integers import INT32_MAX, INT64_MAX, as_integer
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import kernels
from safetensorops._compat.tensors import is_real
from safetensorops._findings import UnsafeValueError
from safetensorops._guards.operators.windows import Pooling, per_axis
from safetensorops._hooks.positional import Trigger, one_tuple, outside, unstrided

POOL_WINDOW = Rule(
    "pool-window",
    summary="A pooling kernel is given a window that it cannot handle.",
    explanation="Torch's size check wraps round for huge windows, some kernels walk such a window tap by tap, and "
    "the oneDNN, quantized and fractional kernels skip checks that the dense ones make. The call then crashes, "
    "never returns, or gives garbage.",
    remedy="give a positive kernel size and stride, and a window that fits the padded input",
)

_ORDINARY = 1 << 15  # no product of two such sizes wraps, and no kernel spins on them
_ENDLESS = 1 << 32  # idle steps: many seconds at the least


def _check(pooling: Pooling, find_own_fault: Callable[[], str | None]) -> None:
    fault = pooling.nonsense
    if fault is None:
        fault = _wrapped_size(pooling) or find_own_fault()
    elif not (pooling.input.is_mkldnn or pooling.input.is_quantized):
        return
    if fault is not None:
        POOL_WINDOW.report(fault, error=UnsafeValueError)


def _uses_qnnpack(input: Tensor) -> bool:
    return input.dtype == torch.quint8 and torch.backends.quantized.engine == "qnnpack"


def _wrapped_size(pooling: Pooling) -> str | None:
    input = pooling.input
    for size, window in pooling.axes:
        if fault := window.overflow(size, pooling.ceil_mode):
            return fault
        if input.is_mkldnn and window.stride % (1 << 32) == 0:
            return f"oneDNN cuts stride {window.stride} to 32 bits, and divides by the zero that is left"
        if input.is_quantized and size + window.dilation > INT64_MAX:
            return f"a step of dilation {window.dilation} overflows 64 bits"
    return None


def _endless(pooling: Pooling, idle_steps: int) -> str | None:
    size, window = max(pooling.axes, key=lambda axis: axis[1].kernel_size - axis[0])
    if idle_steps < _ENDLESS or window.kernel_size - size < _ORDINARY or not pooling.input.is_cpu:
        return None
    return f"the kernel would take {idle_steps} steps through windows ({window}) on an axis of only {size}"


def _odd_window(largest_kernel: int) -> Trigger:
    return (
        outside(1, "kernel_size", 1, largest_kernel)
        | outside(2, "stride", 1, INT32_MAX)
        | outside(3, "padding", 0, largest_kernel)
    )


# Max pooling

_ODD_MAX_WINDOW = (
    _odd_window(_ORDINARY)
    | outside(4, "dilation", 1, _ORDINARY)
    | (unstrided(0, "input") & outside(3, "padding", 0, 0))
)
_SHORT_TUPLE = one_tuple(1, "kernel_size") | one_tuple(3, "padding") | one_tuple(4, "dilation")


def _max_pool_fault(pooling: Pooling, returns_indices: bool) -> str | None:
    input, windows = pooling.input, pooling.windows
    if input.is_mkldnn:
        if blind := next((window for window in windows if window.padding >= window.kernel_size), None):
            return f"a window ({blind}) lies wholly in the padding"
        return _endless(pooling, pooling.outputs * math.prod(window.kernel_size for window in windows))
    needs_indices = returns_indices or (input.requires_grad and torch.is_grad_enabled())
    if len(windows) == 1 and not needs_indices and not input.is_quantized:
        return _endless(pooling, pooling.planes * windows[0].kernel_size)
    return _endless(pooling, pooling.outputs * sum(window.padding // window.dilation for window in windows))


def _guard_max_pool(dims: int, targets: Sequence[str], *, returns_indices: bool) -> None:
    @POOL_WINDOW.before(*targets, when=_ODD_MAX_WINDOW)
    def check_window(
        input: Tensor,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
        **_: Any,
    ) -> None:
        if pooling := Pooling.of(dims, input, kernel_size, stride, padding, dilation, ceil_mode):
            _check(pooling, lambda: _max_pool_fault(pooling, returns_indices))


@POOL_WINDOW.before("torch.max_pool2d", "torch.quantized_max_pool2d", when=_SHORT_TUPLE)
def repeat_short_tuples(
    input: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: Any = False
) -> Followup | None:
    if not is_real(input) or not input.is_quantized or _uses_qnnpack(input):  # which rejects them
        return None
    given = kernel_size, padding, dilation
    if not any(isinstance(value, (tuple, list)) and len(value) == 1 for value in given):
        return None
    kernel_size, padding, dilation = (per_axis(value, 2) or value for value in given)
    POOL_WINDOW.repaired(
        "the quantized kernel reads two entries from a tuple of one", remedy="give one integer, or one for each axis"
    )
    return Followup((input, kernel_size, stride, padding, dilation, ceil_mode), {})


# Average pooling


def _average_pool_fault(pooling: Pooling, count_include_pad: bool, divisor: int | None) -> str | None:
    input = pooling.input
    if input.is_mkldnn:
        divisor = math.prod(window.kernel_size for window in pooling.windows)
    elif not input.is_quantized:
        return None
    elif divisor is None:
        divisor = math.prod(
            min(window.kernel_size, size + 2 * window.padding * count_include_pad) for size, window in pooling.axes
        )
    if abs(divisor) > INT32_MAX and pooling.outputs:
        return f"this backend cannot hold the divisor of the average, {divisor}, in 32 bits"
    return None


def _guard_average_pool(dims: int, target: str) -> None:
    largest_kernel = min(1 << (30 // dims), _ORDINARY)

    @POOL_WINDOW.before(target, when=_odd_window(largest_kernel) | outside(6, "divisor_override", 1, INT32_MAX))
    def check_window(
        input: Tensor,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: Any = False,
        count_include_pad: Any = True,
        divisor_override: Any = None,
        **_: Any,
    ) -> None:
        if pooling := Pooling.of(dims, input, kernel_size, stride, padding, ceil_mode=ceil_mode):
            _check(pooling, lambda: _average_pool_fault(pooling, bool(count_include_pad), as_integer(divisor_override)))


def _guard_adaptive_pool(dims: int, targets: Sequence[str]) -> None:
    @POOL_WINDOW.before(*targets, when=outside(1, "output_size", 1, INT64_MAX))
    def check_output_size(input: Tensor, output_size: Any, **_: Any) -> None:
        sizes = per_axis(output_size, dims)
        if not (sizes and is_real(input) and _uses_qnnpack(input) and input.dim() > dims):
            return
        # QNNPACK is used if each output size divides its input size, which is tested axis by axis.
        for size, output in zip(input.shape[-dims:], sizes, strict=True):
            if output == 0:
                POOL_WINDOW.report(
                    f"the qnnpack engine divides by output_size={output_size!r}", remedy="ask for a positive size"
                )
            if output == 0 or size % output:
                return


# Fractional pooling


def _guard_fractional_pool(dims: int, target: str) -> None:
    @POOL_WINDOW.before(target, when=outside(1, "kernel_size", 1, INT32_MAX))
    def check_kernel(input: Tensor, kernel_size: Any, *args: Any, **kwargs: Any) -> None:
        sizes = per_axis(kernel_size, dims)
        if is_real(input) and sizes and not all(0 < size <= INT32_MAX for size in sizes):
            POOL_WINDOW.report(
                f"kernel_size={kernel_size!r} must be positive and fit the input", error=UnsafeValueError
            )


for _dims in (1, 2, 3):
    _pools = kernels.pools(_dims)
    _guard_max_pool(_dims, _pools.max, returns_indices=False)
    _guard_max_pool(_dims, [_pools.max_with_indices], returns_indices=True)
    _guard_average_pool(_dims, _pools.average)
    _guard_fractional_pool(_dims, _pools.fractional)
    if _dims < 3:
        _guard_adaptive_pool(_dims, _pools.adaptive_average)
