"""The native core's help for preconditions and for the guards of compiled graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safetensorops._hooks.core import AddressSet, from_core, native
from safetensorops._hooks.triggers import Trigger
from safetensorops._operators.selectors import EVERYTHING, Argument, Selector

_MOST_KEYS = 2048  # then it starts afresh


class Passes:
    """The calls of one callable that a check has passed, known by the relations among their sizes.

    Two calls count as one if they differ only in sizes from 2 to 2**31 - 1, and the same pairs of sizes are equal in
    both. Of a tensor's strides it counts whether it is contiguous, and whether its last stride is 1. The tensors
    among the `exact` arguments count with their very sizes and strides. With `is_coarse`, integers count as sizes do,
    and an object that cannot be hashed counts by its type.
    """

    def __init__(self, exact: Selector, *, with_floats: bool, is_coarse: bool = False) -> None:
        self._keys = AddressSet()
        self._options = exact, with_floats, is_coarse
        self.unseen = Trigger("unseen", EVERYTHING, exact, with_floats, is_coarse, self._keys, True)
        """Fires unless such a call has been added."""

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """False if an argument is of a kind that cannot be hashed."""
        if len(self._keys) >= _MOST_KEYS:
            for old in self._keys.copy():
                self._keys.discard(old)
        if (key := native and native.relations(args, kwargs, *self._options)) is not None:
            self._keys.add(key)
        return key is not None


def ends_before(offsets: Argument, items: Argument) -> Trigger:
    """The last element of a host tensor of integers is less than the number of elements of another tensor."""
    return Trigger("ends_before", (offsets,), (items,), reads_tensors=True)


written_may_overlap: Callable[[tuple[Any, ...], bytes], bool] = from_core("written_may_overlap", lambda *_: True)
"""`written_may_overlap(values, is_written)`: whether a tensor that is marked may share bytes with any other."""
