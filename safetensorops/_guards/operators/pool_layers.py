"""Pooling layers that are built with arguments that no forward call can accept.

The checks read a layer's attributes once torch has stored them, so they consume no iterator and see the same
thing however a subclass passes its arguments on. What they cannot read, such as None for a placeholder, passes.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral, Number, Real
from typing import Any

from torch import nn

from safetensorops._checking.rule import Rule
from safetensorops._findings import UnsafeTypeError, UnsafeValueError, UnsafeZeroDivisionError
from safetensorops._guards.operators.windows import windows_of
from safetensorops._operators.integers import INT32_MAX, INT64_MAX, as_integer, as_integers

POOL_ARGUMENTS = Rule(
    "pool-arguments",
    summary="A pooling layer is built with impossible arguments.",
    explanation="Torch's pooling layers store whatever they are given. A negative size, a stride of zero or a "
    "float fails only in forward, far from the line at fault, and on some backends it crashes or gives garbage.",
    remedy="correct the argument where the layer is built",
)


class _Layer:
    """A pooling layer as the constructor of one of torch's classes has left it."""

    def __init__(self, module: nn.Module, kind: type[nn.Module], dims: int) -> None:
        self.module, self.dims, self.has_reported = module, dims, False
        # A subclass with its own forward may give its own meaning to "same", a ratio or a wide padding.
        self.has_torch_forward = type(module).forward is kind.forward

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self.module).get(name, default)

    def items(self, name: str, default: Any = None) -> list[Any]:
        value = self.get(name, default)
        return list(value) if isinstance(value, (tuple, list)) else [value]

    def report(self, name: str, fault: str, **options: Any) -> None:
        if not self.has_reported:  # under `warn`, the first fault often brings others with it
            self.has_reported = True
            POOL_ARGUMENTS.report(f"{name}={self.get(name)!r} {fault}", **{"error": UnsafeValueError, **options})

    def require_range(self, name: str, low: int, high: int = INT64_MAX) -> None:
        numbers = [number for number in map(as_integer, self.items(name)) if number is not None]
        if any(number < low for number in numbers):
            self.report(name, "must be positive" if low else "must not be negative")
        elif any(number > high for number in numbers):
            self.report(name, f"does not fit in {high.bit_length() + 1} bits")

    def require_integers(self, name: str) -> None:
        items = self.items(name)
        is_wrong = any(isinstance(item, (Number, str)) and not isinstance(item, Integral) for item in items)
        # Torch takes a bool for an integer anywhere but in the first place.
        if self.has_torch_forward and (is_wrong or (items and isinstance(items[0], bool))):
            remedy = "give integers; to compute a size, divide with // and not with /"
            self.report(name, "must consist of integers", remedy=remedy, error=UnsafeTypeError)

    def require_length(self, name: str, *lengths: int) -> None:
        value = self.get(name)
        if self.has_torch_forward and isinstance(value, (tuple, list)) and len(value) not in lengths:
            self.report(name, f"has {len(value)} entries, but the layer pools over {self.dims} axes")

    def require_sizes(self, name: str, *, low: int, high: int = INT64_MAX, lengths: tuple[int, ...]) -> None:
        self.require_integers(name)
        self.require_length(name, *lengths)
        self.require_range(name, low, high)


def _on_construction(*families: str) -> Callable[[Callable[[_Layer], None]], Callable[[_Layer], None]]:
    """Run a check whenever the 1d, 2d or 3d layer of one of these families has been initialised."""

    def declare(check: Callable[[_Layer], None], name: str, dims: int) -> None:
        @POOL_ARGUMENTS.after(f"torch.nn.{name}.__init__", runs_on_fallback=True)
        def check_layer(_: None, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            check(_Layer(module, getattr(nn, name), dims))

    def register(check: Callable[[_Layer], None]) -> Callable[[_Layer], None]:
        for family in families:
            for dims in (2, 3) if family == "FractionalMaxPool" else (1, 2, 3):
                declare(check, f"{family}{dims}d", dims)
        return check

    return register


def _check_window(layer: _Layer, high: int) -> None:
    layer.require_sizes("kernel_size", low=1, high=high, lengths=(1, layer.dims))
    layer.require_sizes("stride", low=1, high=high, lengths=(0, 1, layer.dims))
    layer.require_sizes("padding", low=0, high=high, lengths=(1, layer.dims))
    layer.require_sizes("dilation", low=1, high=high, lengths=(1, layer.dims))
    kernel_size = layer.get("kernel_size")
    defaults = {"kernel_size": None, "padding": 0, "dilation": 1}
    sizes = {name: as_integers(layer.items(name, default)) or () for name, default in defaults.items()}
    windows = windows_of(layer.dims, stride=(1,), **sizes)
    if any(window.nonsense for window in windows):
        return
    if layer.has_torch_forward and any(window.padding > window.kernel_size // 2 for window in windows):
        layer.report("padding", f"is more than half of kernel_size={kernel_size!r}")
    elif any(window.extent > high for window in windows):
        layer.report("dilation", f"makes the extent of kernel_size={kernel_size!r} overflow")


@_on_construction("MaxPool")
def check_max_pool(layer: _Layer) -> None:
    _check_window(layer, INT64_MAX if layer.dims == 1 else INT32_MAX)


@_on_construction("AvgPool")
def check_average_pool(layer: _Layer) -> None:
    _check_window(layer, INT32_MAX)
    layer.require_integers("divisor_override")
    if as_integer(layer.get("divisor_override")) == 0:
        layer.report("divisor_override", "must not be zero")


@_on_construction("LPPool")
def check_lp_pool(layer: _Layer) -> None:
    _check_window(layer, INT32_MAX)
    norm = layer.get("norm_type")
    if isinstance(norm, Real) and norm == 0:
        layer.report("norm_type", "must not be zero", error=UnsafeZeroDivisionError)


@_on_construction("AdaptiveAvgPool", "AdaptiveMaxPool")
def check_adaptive_pool(layer: _Layer) -> None:
    layer.require_sizes("output_size", low=0, lengths=(layer.dims,))


@_on_construction("FractionalMaxPool")
def check_fractional_pool(layer: _Layer) -> None:
    layer.require_sizes("kernel_size", low=1, lengths=(layer.dims,))
    layer.require_sizes("output_size", low=0, lengths=(layer.dims,))


@_on_construction("MaxUnpool")
def check_unpool(layer: _Layer) -> None:
    # These only estimate the size of the output, so floats and negative padding can work.
    layer.require_length("kernel_size", layer.dims)
    layer.require_range("kernel_size", 1)
    layer.require_range("stride", 1)
