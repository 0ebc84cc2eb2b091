"""What is known of the integers on a device without asking it: the extremes that were seen on the host.

The native core keeps one note for each storage. It is a hint, since not every write is seen and a view may leave the
extremes out.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from safetensorops._compat.switches import torch_function_guard
from safetensorops._compat.tensors import is_function_mode_on
from safetensorops._hooks.core import AddressSet, CodeLocation, from_core, native
from safetensorops._hooks.triggers import Trigger
from safetensorops._operators.selectors import Argument

NOTED = AddressSet()
"""The storages that have a note. One leaves when it dies."""

if native:
    _switch = type(torch_function_guard())
    native.keep_bounds_in(
        NOTED,
        NOTED.discard,
        Tensor.untyped_storage,
        torch_function_guard,
        _switch.__enter__,
        _switch.__exit__,
        is_function_mode_on,
    )


class Bounds(NamedTuple):
    extremes: tuple[int, int, int, int]
    """The least two and the greatest two of the values, cut to 32 bits."""
    moment: CodeLocation
    """When they left the host, if they have."""


_describe = from_core("describe_bounds")


def bounds_of(values: object) -> Bounds | None:
    """From the note of a device tensor, or by scanning a host tensor, an array or a list."""
    found = _describe(values)
    return None if found is None else Bounds(*found)


# For `Rule.notes`, with the arguments that each is to be shown.

note_result = from_core("note_result")
"""(source): the result holds the values of this argument."""

note_write = from_core("note_write")
"""(source, destination): so does the second, or each tensor of a list those of its counterpart."""

note_progression = from_core("note_progression")
"""(both ends, start, step): the result counts in steps, from 0 if only one end is given."""

forget_written = from_core("forget_written")
"""(written): their notes are out of date."""


# Triggers


def has_bounds(*arguments: Argument) -> Trigger:
    """A device tensor has a note, or a host tensor holds integers that are few enough to scan."""
    return Trigger("has_bounds", arguments, reads_tensors=True)


def _beyond(kind: str, index: str, limit: tuple[str, ...], default: int, wraps: bool = False) -> Trigger:
    return Trigger(kind, (index,), limit, default, int(wraps), NOTED, reads_tensors=True)


def indices_beyond(index: str, tensor: str, dim: str | int, *, wraps: bool = False) -> Trigger:
    """The note of `index` reaches beyond a dimension, which is fixed or an argument. If it `wraps`, -1 is the last."""
    limit, default = ((tensor, dim), 0) if isinstance(dim, str) else ((tensor,), dim)
    return _beyond("indices_beyond", index, limit, default, wraps)


def positions_beyond(index: str, count: str, *, wraps: bool = False) -> Trigger:
    """The same for a tensor's number of elements, or for an integer, which sets no limit if absent or negative."""
    return _beyond("positions_beyond", index, (count,), -1, wraps)


def labels_beyond(labels: str, scores: str, ignored: str, default: int) -> Trigger:
    """The same for dimension 1, or that of a vector, but one value is let off."""
    return _beyond("labels_beyond", labels, (scores, ignored), default)


def subscripts_beyond(index: str, tensor: str, *, in_brackets: bool) -> Trigger:
    """The same for each subscript, be it on the host or a device. Outside brackets, None skips a dimension."""
    return Trigger("subscripts_beyond", (index,), (tensor,), int(in_brackets), reads_tensors=True)
