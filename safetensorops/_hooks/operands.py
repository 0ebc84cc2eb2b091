"""Triggers for the operands of kernels: their options, their shapes, and the integers that they hold.

As in `triggers`, an argument is given by position and keyword. A list of tensors has the shape of its first.
"""

from __future__ import annotations

from safetensorops._hooks.triggers import Trigger, _on

Argument = tuple[int, str]


def absent(position: int, keyword: str) -> Trigger:
    """The argument is left out, or is None."""
    return _on("absent", position, keyword)


def is_false(position: int, keyword: str) -> Trigger:
    """The argument is False."""
    return _on("is_false", position, keyword)


def is_text(position: int, keyword: str, text: str) -> Trigger:
    """The argument is this string."""
    return _on("is_text", position, keyword, subject=text)


def one_tuple(position: int, keyword: str) -> Trigger:
    """The argument is a tuple or list of one item."""
    return _on("one_tuple", position, keyword)


def is_empty(position: int, keyword: str) -> Trigger:
    """A tensor has no elements."""
    return _on("is_empty", position, keyword, reads_tensors=True)


def more_dims(position: int, keyword: str, than: int) -> Trigger:
    """A tensor has more than so many dimensions."""
    return _on("more_dims", position, keyword, low=than, reads_tensors=True)


def size_at_most(position: int, keyword: str, dim: int, size: int = 0) -> Trigger:
    """A tensor is no longer than this along a dimension."""
    return _on("size_at_most", position, keyword, low=dim, high=size, reads_tensors=True)


def sizes_differ(first: Argument, second: Argument, dim: int, second_dim: int | None = None) -> Trigger:
    """Two tensors differ in size along a dimension, or one of them lacks it."""
    parts = size_at_most(*first, dim), size_at_most(*second, dim if second_dim is None else second_dim)
    return Trigger("sizes_differ", subject=parts, reads_tensors=True)


def count_differs(vector: Argument, tensor: Argument, dim: int) -> Trigger:
    """`vector` is not a tensor with one element for each index along a dimension of `tensor`."""
    return Trigger("count_differs", subject=(is_empty(*vector), size_at_most(*tensor, dim)), reads_tensors=True)


def odd_recurrence(gates: int) -> Trigger:
    """For torch.lstm and torch.gru: anything but padded input with states and weights of the usual shapes."""
    return Trigger("odd_recurrence", low=gates, reads_tensors=True)


def holds_outside(position: int, keyword: str, low: int, high: int) -> Trigger:
    """An integer, or some element of a host tensor of signed integers, is not from `low` to `high`."""
    return _on("holds_outside", position, keyword, low=low, high=high, reads_tensors=True)


def holds_beyond(values: Argument, tensor: Argument, dim: int, *, as_lengths: bool = False) -> Trigger:
    """`values` is not a host tensor of indices into a dimension of `tensor`, or of lengths along it."""
    parts = is_empty(*values), size_at_most(*tensor, dim)
    return Trigger("holds_beyond", high=int(as_lengths), subject=parts, reads_tensors=True)


def out_of_order(position: int, keyword: str, *, ascending: bool) -> Trigger:
    """A host vector of signed integers is not sorted. Neighbours may be equal."""
    return _on("out_of_order", position, keyword, low=int(ascending), reads_tensors=True)
