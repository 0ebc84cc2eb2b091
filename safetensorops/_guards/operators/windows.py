"""The geometry of sliding windows, in Python integers, which cannot wrap round."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops._checking.integers import INT32_MAX, as_integers
from safetensorops._compat.tensors import is_real, layers_of


def per_axis(value: Any, dims: int) -> tuple[int, ...] | None:
    """One integer for each axis; a single one stands for all. None if torch would not read `value` so."""
    numbers = as_integers(value if isinstance(value, (tuple, list)) else [value])
    if numbers is None or len(numbers) not in (1, dims):
        return None
    return numbers * (dims // len(numbers))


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
        for name, value in self._asdict().items():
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
        starts = range(-self.padding, 0, self.stride)[: max(self.positions(size, ceil_mode), 0)]
        return next((position for position, start in enumerate(starts) if start % self.dilation >= size), None)


def windows_of(dims: int, kernel_size: Any, stride: Any, padding: Any = 0, dilation: Any = 1) -> Sequence[Window]:
    """The window of each axis; none at all if some argument cannot be read. No stride means the kernel size."""
    if stride is None or (isinstance(stride, (tuple, list)) and not stride):
        stride = kernel_size
    columns = [per_axis(value, dims) for value in (kernel_size, stride, padding, dilation)]
    return () if None in columns else list(map(Window, *filter(None, columns)))


class Pooling(NamedTuple):
    """One call of a max or average pool."""

    input: Tensor
    windows: Sequence[Window]
    ceil_mode: bool

    @classmethod
    def of(
        cls,
        dims: int,
        input: Any,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
        **_: Any,
    ) -> Pooling | None:
        """Read the arguments of a max pool. None if the input has no values, or the window cannot be read."""
        if not is_real(layers_of(input)[-1]) or input.is_nested or input.dim() <= dims:
            return None
        windows = windows_of(dims, kernel_size, stride, padding, dilation)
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
