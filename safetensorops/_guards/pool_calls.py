"""Pooling at the call. The dense kernels check most things themselves, and those are left to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetensorops._backward import check_before_backward, has_backward, refuse_backward
from safetensorops._compat import kernels
from safetensorops._compat.tensors import is_real, unobserved
from safetensorops._findings import UnsafeValueError
from safetensorops._geometry import INT64_MAX
from safetensorops._hooks.operands import one_tuple
from safetensorops._hooks.triggers import Trigger, on_host, outside, unstrided
from safetensorops._rule import Followup, Rule
from safetensorops._values import can_scan, entry, first
from safetensorops._windows import INT32_MAX, Window, as_integer, per_axis, windows_of

POOL_WINDOW = Rule(
    "pool-window",
    summary="A pooling kernel is given a window that it cannot handle.",
    explanation="Torch's size check wraps round for huge windows, some kernels walk such a window tap by tap, and "
    "the oneDNN, quantized and fractional kernels skip checks that the dense ones make. The call then crashes, "
    "never returns, or gives garbage.",
    remedy="give a positive kernel size and stride, and a window that fits the padded input",
)

POOL_EMPTY_WINDOW = Rule(
    "pool-empty-window",
    summary="Backward passes through a max-pool window that saw only padding.",
    explanation="A dilation wider than the input lets a window step over all of it. Forward gives minus infinity "
    "and saves an index that lies outside the input; backward writes the gradient to that index.",
    remedy="use a dilation no larger than the input, or pad the input before pooling",
)

POOL_INDICES = Rule(
    "pool-indices",
    summary="The indices that a max pool returned are out of range by the time of backward.",
    explanation="The returned indices are the very tensor that backward uses as addresses. Autograd does not "
    "notice an edit through NumPy or .data.",
    remedy="edit a clone() of the indices",
    strict=True,
)

_ORDINARY = 1 << 15  # no product of two such sizes wraps, and no kernel spins on them
_ENDLESS = 1 << 32  # idle steps: many seconds at the least


class _Pooling(NamedTuple):
    """One call of a max or average pool."""

    input: Tensor
    windows: Sequence[Window]
    ceil_mode: bool

    @classmethod
    def of(cls, input: Any, dims: int, ceil_mode: Any, *window: Any) -> _Pooling | None:
        if not is_real(input) or input.is_nested or input.dim() <= dims:
            return None
        windows = windows_of(dims, *window)
        return cls(input, windows, bool(ceil_mode)) if windows else None

    @property
    def axes(self) -> list[tuple[int, Window]]:
        return list(zip(self.input.shape[-len(self.windows) :], self.windows, strict=True))

    @property
    def nonsense(self) -> str | None:
        return next(filter(None, (window.nonsense for window in self.windows)), None)

    @property
    def planes(self) -> int:
        return math.prod(self.input.shape[: -len(self.windows)])

    @property
    def outputs(self) -> int:
        return self.planes * math.prod(max(window.positions(size, self.ceil_mode), 0) for size, window in self.axes)


def _check(pooling: _Pooling, find_own_fault: Callable[[], str | None]) -> None:
    fault = pooling.nonsense
    if fault is None:
        fault = _wrapped_size(pooling) or find_own_fault()
    elif not (pooling.input.is_mkldnn or pooling.input.is_quantized):
        return
    if fault is not None:
        POOL_WINDOW.report(fault, error=UnsafeValueError)


def _uses_qnnpack(input: Tensor) -> bool:
    return input.dtype == torch.quint8 and torch.backends.quantized.engine == "qnnpack"


def _wrapped_size(pooling: _Pooling) -> str | None:
    input = pooling.input
    for size, window in pooling.axes:
        if fault := window.overflow(size, pooling.ceil_mode):
            return fault
        if input.is_mkldnn and window.stride % (1 << 32) == 0:
            return f"oneDNN cuts stride {window.stride} to 32 bits, and divides by the zero that is left"
        if input.is_quantized and size + window.dilation > INT64_MAX:
            return f"a step of dilation {window.dilation} overflows 64 bits"
    return None


def _endless(pooling: _Pooling, idle_steps: int) -> str | None:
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

_PADDED = outside(3, "padding", 0, 0)
_ODD_MAX_WINDOW = _odd_window(_ORDINARY) | outside(4, "dilation", 1, _ORDINARY) | (_PADDED & unstrided(0, "input"))
_SHORT_TUPLE = one_tuple(1, "kernel_size") | one_tuple(3, "padding") | one_tuple(4, "dilation")


def _max_pool_fault(pooling: _Pooling, returns_indices: bool) -> str | None:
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
        if pooling := _Pooling.of(input, dims, ceil_mode, kernel_size, stride, padding, dilation):
            _check(pooling, lambda: _max_pool_fault(pooling, returns_indices))

    @POOL_EMPTY_WINDOW.after(*targets, when=outside(4, "dilation", 1, 1) & _PADDED & on_host(0, "input"))
    def check_misses(
        result: Any,
        input: Tensor,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
        **_: Any,
    ) -> None:
        values = result[0] if returns_indices else result
        if has_backward(values) and values.is_cpu and values.numel():
            pooling = _Pooling.of(input, dims, ceil_mode, kernel_size, stride, padding, dilation)
            if pooling and not pooling.nonsense and (fault := _missed_axis(pooling)):
                refuse_backward(POOL_EMPTY_WINDOW, values, fault)


def _missed_axis(pooling: _Pooling) -> str | None:
    for size, window in pooling.axes:
        if (position := window.first_miss(size, pooling.ceil_mode)) is not None:
            return f"in forward, window {position} ({window}) stepped over a whole axis of size {size}"
    return None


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


def _guard_indices(dims: int, targets: Sequence[str]) -> None:
    @POOL_INDICES.after(*targets)
    def watch_indices(result: tuple[Tensor, Tensor], input: Tensor, *args: Any, **kwargs: Any) -> None:
        values, indices = result
        if not has_backward(values):
            return
        with unobserved():
            alias, plane = indices.detach(), math.prod(input.shape[-dims:])
        if not alias.is_cpu or _stray_index(alias, plane) is None:  # or else a window was empty, and nobody edited
            check_before_backward(POOL_INDICES, values, lambda: _stray_index(alias, plane))


def _stray_index(indices: Tensor, plane: int) -> str | None:
    with unobserved():
        stray = first((indices < 0) | (indices >= plane)) if can_scan(indices) else None
        return None if stray is None else f"{entry('indices', indices, stray)}, but a plane has {plane} elements"


# Average pooling


def _average_pool_fault(pooling: _Pooling, count_include_pad: bool, divisor: int | None) -> str | None:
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
        if pooling := _Pooling.of(input, dims, ceil_mode, kernel_size, stride, padding):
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
    _guard_indices(_dims, [_pools.max_with_indices, _pools.adaptive_max, _pools.fractional])
    _guard_average_pool(_dims, _pools.average)
    _guard_fractional_pool(_dims, _pools.fractional)
    if _dims < 3:
        _guard_adaptive_pool(_dims, _pools.adaptive_average)
