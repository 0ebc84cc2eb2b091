"""Which stream device memory belongs to. Once it is freed, the allocator hands it out again on that stream at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from safetensorops import _hooks
from safetensorops._checking.guards import aten
from safetensorops._compat import streams
from safetensorops._compat.streams import Stream, StreamKey
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._hooks.triggers import MUTATED, READ, given, on_device, other_than
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.call import tensors_in

WATCHED_CALLS = 1000
"""A job that computes on side streams should not run Python for every operator, so the watch ends after so many."""

# A dtype stands where another overload of `to` has its device.
MAY_ALLOCATE = on_device(READ, MUTATED) | other_than("device", None, "cpu", torch.device("cpu"), torch.dtype)
LIKE_FACTORIES = aten(
    "empty_like full_like ones_like rand_like randn_like zeros_like new_empty new_full new_ones new_zeros"
)
MODELLED_ON_DEVICE = on_device("self") & ~given("device")
"""For those factories, which read no operand."""


def new_memory(operands: list[Tensor]) -> Callable[[Any], list[Tensor]]:
    """Before a call: a function that finds, in its result, the device tensors whose memory it has allocated."""
    known = {streams.memory_address(tensor) for tensor in _on_devices(operands)}
    return lambda result: [
        each for each in _on_devices(tensors_in([result])) if streams.memory_address(each) not in known
    ]


def _on_devices(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not tensor.is_cpu and storage_of(tensor) is not None]


class Homes:
    """Memory belongs to a default stream unless it was seen to be allocated on another."""

    def __init__(self) -> None:
        self.switched = _hooks.AddressSet()
        """Has a member, for triggers to see, once the program has switched streams."""
        self.watched_threads = _hooks.AddressSet()
        """Those that are on a side stream, while the watch lasts."""
        self._calls_left = WATCHED_CALLS
        self._notes: Watchlist[tuple[int, StreamKey]] = Watchlist()

    def may_matter(self, stream: Stream) -> bool:
        """False while there has only ever been the default stream."""
        return bool(stream.stream_id or self.switched)

    def note_switch(self, stream: Stream | None) -> None:
        if not self.switched:
            LEDGER.memo.forget()
            self.switched.add(id(self))
        if stream is not None and stream.stream_id and self._calls_left > 0:
            self.watched_threads.add(threading.get_ident())
        else:
            self.watched_threads.discard(threading.get_ident())

    def count_call(self) -> None:
        self._calls_left -= 1
        if self._calls_left <= 0:
            self.end_watch()

    def end_watch(self) -> None:
        self._calls_left = 0
        for thread in self.watched_threads.copy():
            self.watched_threads.discard(thread)

    def note_allocations(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (backend := streams.backend_of(tensor.device)) is not None:
                note = streams.memory_address(tensor), streams.key_of(backend.current_stream())
                self._notes.put(tensor.untyped_storage(), note)

    def share(self, stream: Stream, tensor: Tensor) -> None:
        """Tell the allocator that a stream uses this memory, unless it is known to be that stream's own.

        Only a call for another stream delays reuse. The allocator ignores one for the memory's own.
        """
        if not (self._is_at_home(tensor, stream) or (LEDGER.captures and streams.is_capturing(stream))):
            streams.record_stream(tensor, stream)

    def _is_at_home(self, tensor: Tensor, stream: Stream) -> bool:
        if self._calls_left <= 0:
            return False
        note = self._notes.get(tensor.untyped_storage())
        if note is None or note[0] != streams.memory_address(tensor):
            return not stream.stream_id
        return note[1] == streams.key_of(stream)


HOMES = Homes()
