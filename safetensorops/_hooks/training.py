"""The triggers and notes of the rules on training. They see torch's Python code by the native calls that it makes."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Size, Tensor

from safetensorops._compat import loop
from safetensorops._hooks.core import AddressSet, CodeLocation, from_core, native
from safetensorops._hooks.triggers import Trigger
from safetensorops._operators.selectors import EVERYTHING, Argument


def _on_the_stack(kind: str, **fields: Any) -> Trigger:
    return Trigger(kind, EVERYTHING, reads_tensors=True, **fields)


# Callers

_MOST_COUNTS = 4096


def called_from(code: CodeType | None, *, depth: int = 0) -> Trigger:
    """This code makes the call, or with a depth of 1 has called the function that does."""
    return _on_the_stack("called_from", low=depth, subject=code)


class ClearedPlaces:
    """The instructions whose calls a check need not see again. One is forgotten when its code dies."""

    def __init__(self) -> None:
        self.addresses = AddressSet()
        self._looks: Counter[int] = Counter()
        self.elsewhere = _on_the_stack("at_uncleared_place", subject=self.addresses)
        """The trigger for a call from any other instruction."""

    def add(self, frame: FrameType) -> None:
        self.add_place(place_key(frame), frame.f_code)

    def add_place(self, key: int, code: CodeType) -> None:
        self.addresses[key] = weakref.ref(code, partial(self.addresses.discard, key))

    def count_look(self, frame: FrameType, most: int) -> None:
        """Clear a place once it has been looked at so often."""
        if len(self._looks) > _MOST_COUNTS:
            self._looks.clear()
        self._looks[key := place_key(frame)] += 1
        if self._looks[key] >= most:
            del self._looks[key]
            self.add(frame)

    def restart_counts(self) -> None:
        """For when a look has found something."""
        self._looks.clear()


place_key: Callable[[FrameType], int] = from_core("place_key")


def listen_to_legacy_constructors(callback: Callable[[Tensor], None] | None, cleared: ClearedPlaces) -> None:
    """Show the results of `torch.Tensor(2, 3)`, `torch.FloatTensor(2, 3)` and the like to a callback, or to none."""
    listener = () if callback is None else (callback, cleared.addresses, Size, loop.typed_constructors())
    from_core("listen_to_constructors")(*listener)


# Owners. The first three never fire needlessly: a check cannot count references once the call has been handed to it.


def writes_temporary(argument: Argument, cleared: ClearedPlaces, cleared_for_views: ClearedPlaces) -> Trigger:
    """Nothing but the call holds the tensor, and its memory is from torch's allocator.

    That has no other owner, or just one if the tensor may be a view. It is one trigger, since every write pays for it.
    """
    subject = cleared.addresses, cleared_for_views.addresses
    return Trigger("writes_temporary", (argument,), subject=subject, reads_tensors=True)


def temporary_base(base: Argument, view: Argument) -> Trigger:
    """Nothing but the call holds a tensor and its only view, as at the end of `x[mask][0] += 1`."""
    return Trigger("temporary_base", (base,), (view,), low=loop.references_from_a_view(), reads_tensors=True)


def initialises_temporary(argument: Argument, file: str) -> Trigger:
    """The functions of a file make the call, and only they hold the tensor, which is its memory's only owner."""
    return Trigger("initialises_temporary", (argument,), subject=file, reads_tensors=True)


def shares_storage(argument: Argument, *, unless_at: ClearedPlaces | None = None) -> Trigger:
    """The tensor's storage has another owner, if only its own Python object."""
    return Trigger("shares_storage", (argument,), subject=unless_at and unless_at.addresses, reads_tensors=True)


storage_key: Callable[[Any], int] = from_core("storage_key")
"""The address by which triggers know a tensor's storage, or 0. Unlike `untyped_storage()` it adds no owner."""


def live_instances(*kinds: type) -> list[Any]:
    """These classes and all their instances, found by a walk of the heap. What `gc.freeze` has hidden is left out."""
    return list(native.instances_among(gc.get_objects, kinds))


# History. The core keeps a few thousand recent events of each kind.


class Event(NamedTuple):
    time: int
    location: CodeLocation


class SnapshotEvents(NamedTuple):
    own: Event | None
    """When this very tensor was detached from a parameter, or another that had its address."""
    latest: Event | None
    """When that last happened to its storage."""
    edit: Event | None
    """The latest time at which its storage can have been written through any such tensor."""
    step: Event | None
    """The latest step on its storage that was an optimizer's first since some snapshot or edit."""


def creation_of(parameter: Tensor) -> Event | None:
    found = native.parameter_event(parameter)
    return found and Event(*found)


def snapshot_events(tensor: Tensor) -> SnapshotEvents:
    return SnapshotEvents(*(found and Event(*found) for found in native.snapshot_events(tensor)))


def may_alias_snapshot(argument: Argument) -> Trigger:
    """It is no parameter, and `note_snapshot` has been shown a tensor on its storage."""
    return Trigger("may_alias_snapshot", (argument,), reads_tensors=True)


def follows_new_parameter(argument: Argument) -> Trigger:
    """It is a plain tensor that requires grad, and among the first few such to be tested since a parameter was made."""
    return Trigger("follows_new_parameter", (argument,), reads_tensors=True)


tick: Callable[[], int] = from_core("tick")
latest_parameter_time: Callable[[], int] = from_core("latest_parameter_time")
snapshots_forgotten_until: Callable[[], int] = from_core("forgotten_until")
forget_snapshots: Callable[[], None] = from_core("forget_snapshots")

note_parameter = from_core("note_parameter")
"""For `Rule.notes`: the result is a new parameter. This is news."""

note_snapshot = from_core("note_snapshot")
"""(source): the result is an alias of this parameter, or of this other alias. It dates from when the latter does."""

note_edit = from_core("note_edit")
"""(target): this snapshot has been written."""


# Datasets


def unless_new_among(classes: Any, argument: Argument) -> Trigger:
    """Fires unless the id of its class is in an AddressSet, and this trigger has not met the object before."""
    return Trigger("unless_new_among", (argument,), subject=classes)


# Steps

LAST_STEPS = AddressSet()
"""The time of each optimizer's latest step, by its id. Whoever has steps noted must remove the dead."""

if native:
    native.keep_steps_in(LAST_STEPS, loop.STEP_CODE)

note_step = from_core("note_step")

announce_news: Callable[[], None] = from_core("announce_news")

ENDS_STEP = _on_the_stack("ends_step")
ENDS_STEP_AFTER_NEWS = _on_the_stack("ends_step_after_news")
"""It is the optimizer's first, or its first since a parameter was made or `announce_news` was called."""
ENDS_STEP_WITH_CACHED_CASTS = _on_the_stack("ends_step_with_cached_casts")
"""One of the optimizer's parameters is `weakly_held`."""

weakly_held: Callable[[Tensor], bool] = from_core("weakly_held")
"""Whether C++ has a weak pointer to the tensor, as autocast's cache has to each weight that it has cast."""
