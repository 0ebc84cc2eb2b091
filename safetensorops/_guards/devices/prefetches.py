"""Batches that a side stream has allocated and uploaded, and whose memory it will hand out again once they die."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from safetensorops._checking import causes
from safetensorops._compat import storages, streams
from safetensorops._compat.streams import StreamKey
from safetensorops._guards.devices.clocks import StreamTimeline
from safetensorops._guards.devices.deaths import Deaths, Watch
from safetensorops._guards.devices.device_memory import recorded_streams
from safetensorops._hooks import kernel_log
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.kernel_log import LoggedAccess


class Batch(NamedTuple):
    timeline: StreamTimeline
    storage: int
    addresses: range
    recorded: set[StreamKey]
    location: causes.CodeLocation


class Prefetches:
    def __init__(self) -> None:
        self._deaths = Deaths[Batch]()
        self._watches: dict[int, Watch] = {}  # by the address of the storage
        self._in_use: list[tuple[Batch, int]] = []  # dead, with the tick of their death
        self._has_some_in_use = Flag()
        self.some_dead = self._deaths.some | self._has_some_in_use.when_set

    def add(self, tensor: Tensor, timeline: StreamTimeline) -> None:
        storage = tensor.untyped_storage()
        address, start = storages.address(storage), streams.memory_address(tensor)
        if storages.OBJECTS_LAST and ((watch := self._watches.get(address)) is None or watch() is None):
            batch = Batch(
                timeline, address, range(start, start + storage.nbytes()), recorded_streams(storage), causes.now()
            )
            self._watches[address] = self._deaths.watch(storage, batch)

    def take_dead(self, timeline: StreamTimeline) -> list[tuple[Batch, list[LoggedAccess]]]:
        """The dead batches of one stream, each with the kernels that its next use of their memory may overtake."""
        fresh = self._deaths.take()
        for batch, _ in fresh:
            if (watch := self._watches.get(batch.storage)) is not None and watch() is None:
                self._watches.pop(batch.storage, None)
        dead = [(batch, death, _overtaken(batch, death)) for batch, death in (*self._in_use, *fresh)]
        self._in_use = [(batch, death) for batch, death, kernels in dead if kernels and batch.timeline is not timeline]
        self._has_some_in_use.set(bool(self._in_use))
        return [(batch, kernels) for batch, _, kernels in dead if kernels and batch.timeline is timeline]


def _overtaken(batch: Batch, death: int) -> list[LoggedAccess]:
    kernels = kernel_log.unordered_kernels(
        batch.timeline, batch.addresses, batch.storage, is_written=True, before=death, allocating=None
    )
    return [kernel for kernel in kernels if kernel.timeline.key not in batch.recorded]


PREFETCHES = Prefetches()
