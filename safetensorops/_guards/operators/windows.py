"""The geometry of sliding windows, in Python integers, which cannot wrap round."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from safetensorops._operators.call import Call
from safetensorops._operators.integers import INT32_MAX

Sizes = tuple[int, ...]


def for_axes(*patterns: str, axes: Sizes = (1, 2, 3)) -> list[str]:
    """The names of a family of operators, such as "aten::conv{}d"."""
    return [pattern.format(count) for pattern in patterns for count in axes]


def axes_of(call: Call) -> int:
    """The 2 of `max_pool2d`."""
    return next(count for count in (2, 1, 3) if f"{count}d" in call.operator)


def per_axis(sizes: Sizes, dims: int) -> Sizes:
    """One for each axis, where a single one stands for all. Empty if torch would not read `sizes` so."""
    return tuple(sizes) * (dims // len(sizes)) if len(sizes) in (1, dims) else ()


class Window(NamedTuple):
    """A window that slides along one axis."""

    kernel_size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self._asdict().items())

    @property
    def extent(self) -> int:
        """The distance from the first tap to the last, both included."""
        return self.dilation * (self.kernel_size - 1) + 1

    @property
    def nonsense(self) -> str | None:
        """What keeps this from being a window at all. The methods below assume that nothing does."""
        for name, value in zip(self._fields, self, strict=True):
            if value < 0 or (value == 0 and name != "padding"):
                return f"{name} is {value}, but must be {'0 or more' if name == 'padding' else 'positive'}"
        return None

    def positions(self, size: int, ceil_mode: bool = False) -> int:
        """In how many places it stops on an axis of this size; less than 1 if it does not fit."""
        room = size + 2 * self.padding - self.extent
        if not ceil_mode:
            return room // self.stride + 1
        last = -(-room // self.stride)
        return last if last * self.stride >= size + self.padding else last + 1  # none starts in the far padding

    def overflow(self, size: int, ceil_mode: bool = False) -> str | None:
        """A complaint if it is too long for the axis, and so long that torch's 32-bit check may not notice."""
        if self.extent <= INT32_MAX or self.positions(size, ceil_mode) > 0:
            return None
        return f"the window ({self}) spans {self.extent} elements of {size}, and torch's size check overflows"

    def first_miss(self, size: int, ceil_mode: bool) -> int | None:
        """The first position at which the taps step right over the axis, and see only padding."""
        if self.dilation <= size:
            return None
        # After `size` positions that hit, the taps fall as they did at one of those.
        starts = range(-self.padding, 0, self.stride)[: min(max(self.positions(size, ceil_mode), 0), size + 1)]
        return next((position for position, start in enumerate(starts) if start % self.dilation >= size), None)


def windows_of(dims: int, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[Window]:
    """The window of each axis; none at all if some argument has the wrong length. No stride means the kernel size."""
    return list(
        map(Window, *(per_axis(sizes, dims) for sizes in (kernel_size, stride or kernel_size, padding, dilation)))
    )


class Pooling(NamedTuple):
    """One call of a max or average pool."""

    input: Tensor
    windows: Sequence[Window]
    ceil_mode: bool

    @classmethod
    def of(cls, call: Call, input: Tensor) -> Pooling | None:
        """None if torch will reject the number of dimensions, or the length of an argument."""
        dims, dilation = axes_of(call), call.arguments.get("dilation", (1,))
        windows = windows_of(dims, call["kernel_size"], call["stride"], call["padding"], dilation)
        return cls(input, windows, call["ceil_mode"]) if windows and input.dim() > dims else None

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
