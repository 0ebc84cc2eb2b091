"""Pooling at the call. The dense kernels check most things themselves, and those are left to them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import PASS_UNCACHED, Fault, Repair, Rule, Verdict
from safetensorops._findings import UnsafeValueError
from safetensorops._guards.operators.contracts.clauses import condition, contract
from safetensorops._guards.operators.pool_backward import check_misses
from safetensorops._guards.operators.windows import Pooling, Sizes, axes_of, for_axes, per_axis
from safetensorops._operators.call import Call
from safetensorops._operators.integers import INT32_MAX, INT64_MAX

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


def _judge(pooling: Pooling | None, find_own_fault: Callable[[Pooling], Verdict]) -> Verdict:
    if pooling is None:
        return None
    fault: Verdict = pooling.nonsense
    if fault is None:
        fault = _wrapped_size(pooling) or find_own_fault(pooling)
    elif not (pooling.input.is_mkldnn or pooling.input.is_quantized):
        return None
    if fault is None and not _is_ordinary(pooling):
        return PASS_AT_THESE_SIZES
    return Fault(fault, error=UnsafeValueError) if isinstance(fault, str) else fault


def _is_ordinary(pooling: Pooling) -> bool:
    """Whether its windows are too small for any of the faults here, whatever the size of the input."""
    area = math.prod(window.kernel_size for window in pooling.windows)
    return max(area, *map(max, pooling.windows)) < _ORDINARY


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


# Max pooling


@by_relations()
def check_max_pool(call: Call, /, input: Tensor) -> Verdict:
    pooling = Pooling.of(call, input)
    fault = _judge(pooling, lambda pooling: _max_pool_fault(pooling, call.operator.endswith("_with_indices")))
    if fault not in (None, PASS_AT_THESE_SIZES) or not input.is_quantized or not call.operator.endswith("max_pool2d"):
        return fault
    if not (short := [name for name in ("kernel_size", "padding", "dilation") if len(call[name]) == 1]):
        return fault
    if _uses_qnnpack(input):
        return PASS_UNCACHED  # it rejects them
    return Repair(
        "the quantized kernel reads two entries from a tuple of one",
        {name: call[name] * 2 for name in short},
        remedy="give one integer, or one for each axis",
    )


_MAX_POOLS = for_axes("max_pool{}d", "max_pool{}d_with_indices") + for_axes("mkldnn_max_pool{}d", axes=(2, 3))
_ANY_LAYOUT = condition(POOL_WINDOW, any_layout=True)(check_max_pool)
contract(" ".join(_MAX_POOLS), _ANY_LAYOUT, check_misses)
contract("quantized_max_pool1d quantized_max_pool2d", _ANY_LAYOUT)
contract("quantized_max_pool3d", condition(POOL_WINDOW)(check_max_pool))


def _max_pool_fault(pooling: Pooling, returns_indices: bool) -> Verdict:
    input, windows = pooling.input, pooling.windows
    if input.is_mkldnn:
        if blind := next((window for window in windows if window.padding >= window.kernel_size), None):
            return f"a window ({blind}) lies wholly in the padding"
        return _endless(pooling, pooling.outputs * math.prod(window.kernel_size for window in windows))
    with_indices = _endless(pooling, pooling.outputs * sum(window.padding // window.dilation for window in windows))
    if len(windows) > 1 or returns_indices or input.is_quantized:
        return with_indices
    without_indices = _endless(pooling, pooling.planes * windows[0].kernel_size)
    if input.requires_grad and (with_indices or without_indices):
        return (with_indices if torch.is_grad_enabled() else without_indices) or PASS_UNCACHED
    return without_indices


# Average pooling


@POOL_WINDOW.requires(*for_axes("aten::avg_pool{}d"), any_layout=True)
@by_relations()
def check_average_pool(
    call: Call, /, input: Tensor, count_include_pad: bool, divisor_override: int | None = None
) -> Verdict:
    return _judge(Pooling.of(call, input), lambda pooling: _divisor_fault(pooling, count_include_pad, divisor_override))


def _divisor_fault(pooling: Pooling, count_include_pad: bool, divisor: int | None) -> Verdict:
    input = pooling.input
    if input.is_mkldnn:
        divisor = math.prod(window.kernel_size for window in pooling.windows)
    elif not input.is_quantized:
        return None
    elif divisor is None:
        divisor = math.prod(
            min(window.kernel_size, size + 2 * window.padding * count_include_pad) for size, window in pooling.axes
        )
    if abs(divisor) <= INT32_MAX:
        return None
    fault = f"this backend cannot hold the divisor of the average, {divisor}, in 32 bits"
    return fault if pooling.outputs else PASS_AT_THESE_SIZES


@POOL_WINDOW.requires(*for_axes("aten::adaptive_avg_pool{}d", axes=(1, 2)), "aten::_adaptive_avg_pool2d")
@by_relations()
def check_output_size(call: Call, /, input: Tensor, output_size: Sizes) -> Verdict:
    if input.dtype != torch.quint8 or input.dim() <= (dims := axes_of(call)):
        return None
    # QNNPACK is used if each output size divides its input size, which is tested axis by axis.
    for size, output in zip(input.shape[-dims:], per_axis(output_size, dims), strict=False):
        if output == 0:
            fault = Fault(f"the qnnpack engine divides by output_size={output_size}", "ask for a positive size")
            return fault if _uses_qnnpack(input) else PASS_UNCACHED
        if size % output:
            break
    return PASS_AT_THESE_SIZES if 0 in output_size else None


# Fractional pooling


@condition(POOL_WINDOW)
@by_relations()
def check_fractional_kernel(call: Call, /, kernel_size: Sizes) -> Fault | None:
    if all(0 < size <= INT32_MAX for size in per_axis(kernel_size, axes_of(call))):
        return None
    return Fault(f"kernel_size={kernel_size} must be positive and fit the input", error=UnsafeValueError)
