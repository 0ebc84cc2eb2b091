"""Triggers: tests, run in C, that keep Python out of safe calls. A trigger may fire needlessly.

Each names the arguments that it looks at, by their names or by their role in the operator's schema, and fires if any
of them qualifies. Those on tensors look into lists, and without a name they look at all whose data may be touched.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from safetensorops._operators.schemas import Role
from safetensorops._operators.selectors import ANY_ARGUMENT, NOTHING, Argument, Selector

READ, WRITTEN, OUT, MUTATED = Role.READ, Role.WRITTEN, Role.OUT, Role.MUTATED
_COMBINATIONS = ("any_of", "all_of", "none_of")


@dataclass(frozen=True, eq=False)
class Trigger:
    kind: str
    first: Any = NOTHING
    """A tuple of arguments, and once the trigger is placed a Selector."""
    second: Any = NOTHING
    low: int = 0
    high: int = 0
    subject: Any = None
    reads_tensors: bool = False

    def __or__(self, other: Trigger) -> Trigger:
        return _combined("any_of", [self, other])

    def __and__(self, other: Trigger) -> Trigger:
        return _combined("all_of", [self, other])

    def __invert__(self) -> Trigger:
        """Only for a trigger that never fires needlessly."""
        if self.kind == "nonempty":
            return replace(self, kind="empty")
        return _combined("none_of", [self])

    @property
    def parts(self) -> tuple[Trigger, ...]:
        return self.subject if self.kind in _COMBINATIONS else ()

    @property
    def needs_layout(self) -> bool:
        return self.reads_tensors or any(part.needs_layout for part in self.parts)

    @property
    def names(self) -> set[str]:
        own = {name for name in (*self.first, *self.second) if isinstance(name, str) and name != ANY_ARGUMENT}
        return own.union(*(part.names for part in self.parts))

    def placed(self, select: Callable[[tuple[Argument, ...]], Selector]) -> Trigger:
        """For one callable. It is NEVER if that takes none of the arguments that it needs."""
        if self.kind in _COMBINATIONS:
            return _combined(self.kind, [part.placed(select) for part in self.parts])
        if isinstance(self.first, Selector):
            return self
        if (first := select(self.first)) == NOTHING:
            return NEVER
        if self.kind == "takes":
            return ALWAYS
        second = self.second if isinstance(self.second, Selector) else select(self.second)
        return Trigger(self.kind, first, second, self.low, self.high, self.subject, self.reads_tensors)

    def may_fire(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A coarser test in Python, for want of the native core."""
        if self.kind == "any_of":
            return any(part.may_fire(args, kwargs) for part in self.parts)
        if self.kind == "all_of":
            return all(part.may_fire(args, kwargs) for part in self.parts)
        if self.kind in ("is_true", "given"):
            values = self.first.pick(args, kwargs)
            return any(value is True if self.kind == "is_true" else value is not None for value in values)
        return len(self.subject) > 0 if self.kind in ("nonempty", "watched") else True


ALWAYS, NEVER = Trigger("all_of", subject=()), Trigger("any_of", subject=())


def _combined(kind: str, sides: list[Trigger]) -> Trigger:
    """Flat, which is faster, and without the parts that make no difference."""
    neutral, decisive = (ALWAYS, NEVER) if kind == "all_of" else (NEVER, ALWAYS)
    is_negated = kind == "none_of"
    parts = [
        part
        for side in sides
        for part in (side.parts if side.kind == ("any_of" if is_negated else kind) else (side,))
        if part is not neutral
    ]
    if decisive in parts or not parts:
        constant = decisive if parts else neutral
        return (ALWAYS if constant is NEVER else NEVER) if is_negated else constant
    return parts[0] if len(parts) == 1 and not is_negated else Trigger(kind, subject=tuple(parts))


def _on_tensors(kind: str, arguments: tuple[Argument, ...], **fields: Any) -> Trigger:
    return Trigger(kind, arguments or (READ, WRITTEN), reads_tensors=True, **fields)


# State


def nonempty(addresses: Any) -> Trigger:
    """An AddressSet has members."""
    return Trigger("nonempty", subject=addresses)


def has_other_threads() -> Trigger:
    """As `threading.active_count() > 1`."""
    return Trigger("holds_several", (ANY_ARGUMENT,), subject=getattr(threading, "_active", None))


# Plain arguments


def takes(*arguments: Argument) -> Trigger:
    """The callable has such a parameter. This is settled once, and costs a call nothing."""
    return Trigger("takes", arguments)


def given(*arguments: Argument) -> Trigger:
    """The argument is there and is not None."""
    return Trigger("given", arguments)


def is_true(*arguments: Argument) -> Trigger:
    """The argument is True. Torch accepts no other value for a flag such as non_blocking."""
    return Trigger("is_true", arguments)


def is_text(argument: Argument, text: str) -> Trigger:
    return Trigger("is_text", (argument,), subject=text)


def is_instance(argument: Argument, kind: type) -> Trigger:
    return Trigger("is_instance", (argument,), subject=kind)


def other_than(argument: Argument, *choices: object) -> Trigger:
    """The argument is there, and is none of these values and of none of these exact types."""
    return Trigger("other_than", (argument,), subject=choices)


def option_is_false(field: str) -> Trigger:
    """One of torch's objects of options, such as a collective takes, has False in this field."""
    return Trigger("option_is_false", (ANY_ARGUMENT,), subject=field)


def outside(argument: Argument, low: int, high: int) -> Trigger:
    """The argument, or an item of it, is anything but a plain integer from `low` to `high`."""
    return Trigger("outside", (argument,), low=low, high=high)


def product_outside(argument: Argument, low: int, high: int) -> Trigger:
    """The same, or the product of the items other than 0 is above `high`."""
    return Trigger("product_outside", (argument,), low=low, high=high)


# Storages, and the tensors that lie in them


def watched(addresses: Any, *arguments: Argument) -> Trigger:
    """The storage is in an AddressSet."""
    return _on_tensors("watched", arguments, subject=addresses)


def watched_on_device(addresses: Any, *arguments: Argument) -> Trigger:
    """The same, and it is not host memory: for a set whose members may have died and left their address to another."""
    return _on_tensors("watched_on_device", arguments, subject=addresses)


def in_spans(spans: list[Any], stops: list[int], *arguments: Argument, whole_storage: bool = False) -> Trigger:
    """Its addresses, or all those of its storage, meet one of the spans. `Spans.touched` makes these."""
    return _on_tensors("in_spans", arguments, subject=(spans, stops), low=int(whole_storage))


def has_no_allocator(*arguments: Argument) -> Trigger:
    """The memory is borrowed, mapped or shared: torch has no allocator to resize it with."""
    return _on_tensors("has_no_allocator", arguments)


def has_no_memory(*arguments: Argument) -> Trigger:
    """The storage's pointer is null, as behind a wrapper."""
    return _on_tensors("has_no_memory", arguments)


def not_resizable(*arguments: Argument) -> Trigger:
    """It has no allocator, or says that it may not be resized."""
    return _on_tensors("not_resizable", arguments)


def on_device(*arguments: Argument) -> Trigger:
    """It is not host memory."""
    return _on_tensors("on_device", arguments)


def shrinks(storage: Argument, nbytes: Argument) -> Trigger:
    """`nbytes` is anything but a plain size that is at least the storage's present one."""
    return _on_tensors("shrinks", (storage,), second=(nbytes,))


# Tensors


def unstrided(*arguments: Argument) -> Trigger:
    """The tensor has no storage: it is sparse or opaque."""
    return _on_tensors("unstrided", arguments)


def held(argument: Argument, *, owners: int = 1) -> Trigger:
    """It has more than so many owners. Its Python object is one; graphs and views are others."""
    return _on_tensors("held", (argument,), low=owners)


def has_elements(*arguments: Argument) -> Trigger:
    return _on_tensors("has_elements", arguments)


def not_contiguous(*arguments: Argument) -> Trigger:
    return _on_tensors("not_contiguous", arguments)


def overruns(*arguments: Argument) -> Trigger:
    """It reaches beyond the end of its storage."""
    return _on_tensors("overruns", arguments)


def leaves_room(*arguments: Argument) -> Trigger:
    """Its storage goes on after its last element."""
    return _on_tensors("leaves_room", arguments)


def misaligned(itemsize: int, *arguments: Argument) -> Trigger:
    """Its elements have this size, and their addresses are no multiples of it."""
    return _on_tensors("misaligned", arguments, low=itemsize)


def other_shape(first: Argument, second: Argument) -> Trigger:
    """Two tensors differ in shape."""
    return _on_tensors("other_shape", (first,), second=(second,))


def other_kind(first: Argument, second: Argument) -> Trigger:
    """Two tensors differ in dtype or in their dispatch keys, such as that of lazy conjugation."""
    return _on_tensors("other_kind", (first,), second=(second,))


# Shared bytes


def may_overlap(first: Argument, *second: Argument, unless_same: bool = False) -> Trigger:
    """One of `first` may share bytes with another, or with one of `second` that is not excused as the same view."""
    return _on_tensors("may_overlap", (first,), second=second, low=int(unless_same))


def selection_may_overlap(tensor: Argument, index: Argument, value: Argument) -> Trigger:
    """What the index selects may share bytes with the value, and be another view than it; or with an advanced index."""
    return _on_tensors("selection_may_overlap", (tensor,), second=(index, value))


def overlaps_itself(*arguments: Argument) -> Trigger:
    """Two of its elements may lie in one place, as in an expanded view."""
    return _on_tensors("overlaps_itself", arguments)


# Borrowed memory


def read_only(argument: Argument, *, owner: type | None = None) -> Trigger:
    """An array or buffer may not be written. With `owner`, only if its memory belongs to an object of that type."""
    return _on_tensors("read_only", (argument,), subject=owner)


def borrowed_read_only(*arguments: Argument, owner: type | None = None) -> Trigger:
    """A tensor has borrowed from such an array or buffer."""
    return _on_tensors("borrowed_read_only", arguments, subject=owner)


def in_unknown_mmap(known: Any, argument: Argument) -> Trigger:
    """An array or buffer may lie in an mmap whose id is not in an AddressSet."""
    return _on_tensors("in_unknown_mmap", (argument,), subject=(known, mmap.mmap))


def lost_its_buffer(*arguments: Argument) -> Trigger:
    """A tensor has borrowed from a buffer, other than an array, that no longer holds all of that memory."""
    return _on_tensors("lost_its_buffer", arguments)


# Values. They are scanned only in host memory that has an allocator: for any other, these fire.


def holds_outside(argument: Argument, low: int, high: int) -> Trigger:
    """An integer, or some element of a host tensor of signed integers, is not from `low` to `high`."""
    return _on_tensors("holds_outside", (argument,), low=low, high=high)


def holds_beyond(values: Argument, tensor: Argument, dim: int, *, as_lengths: bool = False) -> Trigger:
    """`values` is not a host tensor of indices into a dimension of `tensor`, or of lengths along it."""
    return _on_tensors("holds_beyond", (values,), second=(tensor,), low=dim, high=int(as_lengths))


def holds_beyond_plane(values: Argument, tensor: Argument, dims: int) -> Trigger:
    """`values` is not a host tensor of indices into the last so many dimensions of `tensor`, flattened."""
    return _on_tensors("holds_beyond_plane", (values,), second=(tensor,), low=dims)


def out_of_order(argument: Argument, *, ascending: bool) -> Trigger:
    """A host vector of signed integers is not sorted. Neighbours may be equal."""
    return _on_tensors("out_of_order", (argument,), low=int(ascending))
