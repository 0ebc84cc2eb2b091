"""The native core's log of the device memory that recent kernels use, with stand-ins for when there is no core.

Ticks number all the work on devices in the order in which the host queues it. A timeline stands for one stream.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from enum import IntEnum
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensorops._hooks.core import from_core, native
from safetensorops._hooks.triggers import Trigger
from safetensorops._operators.selectors import Argument


class Timeline:
    def __init__(self) -> None:
        self.may_follow: dict[Any, int] = {}
        """For each other timeline, the tick before which its work may come ahead of this stream's next."""
        self.settled = 0
        """Its kernels before this tick have finished, or any stream may follow them."""


class Work(IntEnum):
    """What a call does on a device."""

    KERNEL = 0
    SELECTIVE = 1
    """It may use only part of each operand."""
    COPY = 2
    """Between the host and a device it blocks, unless its option is True."""
    INDEXING = 3
    """Its option is an index."""
    ALLOCATION = 4
    HOST_WAIT = 5


class LoggedAccess(NamedTuple):
    timeline: Any
    start: int
    stop: int
    length: int
    """That of each unbroken run of bytes between the two addresses."""
    stride: int
    """0 if there is only one run."""
    is_written: bool
    is_selective: bool
    code: CodeType | None
    instruction: int


next_tick: Callable[[], int] = from_core("next_tick", itertools.count(1).__next__)

introduce_streams_by = from_core("introduce_streams_by")
"""(function): given a tensor, it returns its backend's `stream_token` and the current timeline, or Nones."""

note_work = from_core("note_work")
"""For `Rule.notes`, after a Work: (reads, writes, option)."""

note_host_wait = from_core("note_host_wait")
"""(): the host has waited for the current streams."""

note_fresh_memory = from_core("note_fresh_memory")
"""(tensor): the current stream has allocated its memory."""

limit_logged_calls = from_core("limit_logged_calls")
"""(count, callback): call back after so many more calls, or never if the count is negative."""

forget_kernels = from_core("forget_kernels")

allocating_timeline = from_core("allocating_timeline")
"""(tensor or storage): the timeline that was seen to allocate its memory, or None."""

unless_ordered = from_core("unless_ordered")
"""A fast path, after a flag that says whether the first argument is written. It passes what overtakes nothing."""

if_between_devices = from_core("if_between_devices")
"""A fast path, which passes a copy unless its ends are on two devices."""

_unordered_kernels = from_core("unordered_kernels", lambda *_: [])


def unordered_kernels(
    timeline: Timeline, addresses: range, storage: int, *, is_written: bool, before: int, allocating: Timeline | None
) -> list[LoggedAccess]:
    """The accesses before a tick that conflict with a use of some addresses, and that this timeline may overtake."""
    found = _unordered_kernels(timeline, addresses.start, addresses.stop, storage, is_written, before, allocating)
    return list(map(LoggedAccess._make, found))


def _note_death(deaths: Any, reference: object) -> None:
    deaths[id(reference)] = reference, next_tick()


note_death = from_core("note_death", _note_death)
"""(address set, weak reference): a callback that runs no Python, which would swallow a signal handler's exception."""


def other_allocator(allocators: Any, *arguments: Argument) -> Trigger:
    """A trigger: host memory has an allocator that is not in this AddressSet, as pinned memory does."""
    return Trigger("other_allocator", arguments, subject=allocators, reads_tensors=True)


if native is not None and not TYPE_CHECKING:
    Timeline = native.Timeline
