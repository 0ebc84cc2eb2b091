"""Following streams through events: when those may be recorded, asked about and waited for.

A signal handler may raise between any two steps here. So each step leaves a state that the next poll can go on from,
and nothing is counted that can be worked out.
"""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter

from safetensorops import _hooks
from safetensorops._compat import streams
from safetensorops._compat.streams import Backend, Event, StreamKey
from safetensorops._compat.tensors import base_of, is_function_mode_on
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.devices.ledger.records import Entry, RecordedEvent, Span, StreamQueue, Use
from safetensorops._hooks.copies import CopyMemo, EventCalls
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.kernel_log import next_tick
from safetensorops._memory.regions import Region
from safetensorops._system import raw_memory

_POOLED_EVENTS = 64
_KEPT_QUEUES = 64  # as many as torch has streams on a device


class Progress:
    """Entries, which leave only when their stream is known to have passed them."""

    def __init__(self) -> None:
        self.open_batches = Flag()
        """Set while some entry may be without an event."""
        self.memo = CopyMemo(is_function_mode_on, streams.untyped_storage, base_of, Entry, Span, Region)
        self.captures = _hooks.AddressSet()
        """The graphs that are being captured, by their ids."""
        self.awaiting_release = _hooks.AddressSet()
        """While it has members, `after_release` must hear of every poll."""
        self.after_release: Callable[[], None] = lambda: None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.queues: dict[StreamKey, StreamQueue] = {}
        self._lock = threading.RLock()  # re-entrant for finalizers and signal handlers
        self._waiters: dict[int, threading.RLock] = {}  # by thread, and held during its waits
        self._awaited: set[int] = set()  # the ids of events that some thread may be about to wait for
        self._pools: defaultdict[Backend, list[Event]] = defaultdict(list)
        for graph in self.captures.copy():
            self.captures.discard(graph)

    def _new_queue(self, backend: Backend) -> StreamQueue:
        queue, pool = StreamQueue(backend, backend.stream_for_events()), self._pools[backend]
        with tolerating(RuntimeError):  # the backend has no events after all
            methods, is_capturing = (
                streams.native_event_methods(backend.new_event()),
                streams.capture_test(queue.stream),
            )
            if methods and is_capturing and not queue.timeline.is_external:
                current_device = streams.current_cuda_device if backend.cuda_index else None
                queue.event_calls = EventCalls(
                    *methods, is_capturing, current_device, backend.cuda_index, queue.stream, pool
                )
        return queue

    def is_busy(self) -> bool:
        return bool(self.captures) or any(queue.entries for queue in list(self.queues.values()))

    def may_ask(self) -> bool:
        """Whether events may be queried or waited for, which is illegal while any stream is captured."""
        busy = (queue for queue in list(self.queues.values()) if queue.entries and not queue.timeline.is_external)
        return not self.captures and not any(queue.is_capturing() for queue in busy)

    def record_events(self) -> None:
        """Put an event behind every entry, so that any later point in a stream vouches for it."""
        with self._lock:
            if not self.captures:
                for queue in list(self.queues.values()):
                    queue.room = 0
                    self._record_event(queue)
                self.open_batches.set(False)

    def release_finished(self) -> bool:
        """Release what has finished. False if the devices could not be asked, as during a graph capture."""
        finished: list[list[Entry]] = []  # dropped outside the lock: freeing can take long, and can run finalizers
        with self._lock:
            has_asked = self._poll(finished)
        if self.awaiting_release:
            self.after_release()
        return has_asked

    def unfinished(self, uses: Iterable[Use]) -> tuple[list[Use], list[Use]]:
        """The last of these uses on each stream, unless finished; and those of them all that are proven not to be."""
        with self._lock:
            if not self.release_finished():
                return [], []
            uses = sorted((use for use in uses if not use.is_finished), key=attrgetter("position"))
            return list({use.queue: use for use in uses}.values()), [use for use in uses if use.is_surely_pending]

    def wait_for(self, uses: Iterable[Use]) -> Use | None:
        """Make the host wait. Returns a use that is proven not to have finished before, if there is any."""
        last, proven = self.unfinished(uses)
        waited = [self._wait(use.queue, use.position) for use in last]
        return proven[-1] if proven and all(waited) else None

    def queue_wait(self, use: Use, backend: Backend) -> int:
        """Make a device's current stream wait. Returns the tick before which it will follow the use's stream."""
        with self._lock, tolerating(RuntimeError):
            if (recorded := self._event_after(use.queue, use.position)) is not None and recorded.event is not None:
                recorded.event.wait(backend.stream_for_events())
                return recorded.tick
        return 0

    def drain(self) -> None:
        _hooks.call_as("drain", self._drain)

    def _drain(self) -> None:
        for queue in list(self.queues.values()):
            self._wait(queue, queue.count - 1)

    def begin_capture(self, graph: object) -> bool:
        """False if this graph is already being captured."""
        key = id(graph)
        with self._lock:
            if key in self.captures:
                return False
            self.captures[key] = weakref.ref(graph, partial(self.captures.discard, key))
            self.memo.forget()
        for waiter in list(self._waiters.values()):
            with waiter:
                pass
        return True

    def end_capture(self, graph: object) -> None:
        self.captures.discard(id(graph))

    def abandon(self) -> None:
        """Forget every entry but never free its memory or its event, as a forked child or a dying process must."""
        self.memo.forget()
        if self.queues:
            raw_memory.keep_for_ever(
                (self.queues, self._pools, [queue.release(queue.count) for queue in self.queues.values()])
            )
        self.open_batches.set(False)
        self._start_afresh()

    def _wait(self, queue: StreamQueue, position: int) -> bool:
        """Wait without the lock, so that other threads can go on copying. False if waiting is not allowed."""
        # The error is that of a capture that we could not see, or of a device that has failed and will say so itself.
        with self._waiters.setdefault(threading.get_ident(), threading.RLock()), tolerating(RuntimeError):
            with self._lock:
                if position < queue.released:
                    return True
                if (recorded := self._event_after(queue, position)) is None:
                    return False
                self._awaited.add(id(recorded.event))
            if recorded.event is not None:
                queue.backend.on_its_device(recorded.event.synchronize)
            self.release_finished()
            return True
        return False

    # The rest runs under the lock.

    def _active(self) -> list[StreamQueue]:
        return [queue for queue in list(self.queues.values()) if queue.entries or queue.events]

    def _event_after(self, queue: StreamQueue, position: int) -> RecordedEvent | None:
        if position < queue.released or not self.may_ask():
            return None
        if not queue.events or queue.events[-1].end <= position:
            self._record_event(queue)
        index = bisect_right(queue.events, position, key=attrgetter("end"))
        return queue.events[index] if index < len(queue.events) else None

    def _record_event(self, queue: StreamQueue, *, tight: int = 0) -> None:
        """End the open batch. `tight` says how many entries have only just been queued."""
        if not queue.has_open_batch or queue.is_capturing():
            return
        end, tick, pool, recorded = queue.count, next_tick(), self._pools[queue.backend], None
        with tolerating(RuntimeError):  # the backend has no events after all
            event = pool.pop() if pool else queue.backend.new_event()
            event.record(queue.stream)
            recorded = event
        queue.events.append(RecordedEvent(end, recorded, end - tight, tick))

    def _poll(self, finished: list[list[Entry]]) -> bool:
        if not self.may_ask():
            return False
        with tolerating(RuntimeError):  # as in _wait
            for queue in self._active():
                queue.backend.on_its_device(partial(self._poll_queue, queue, finished))
            if len(self.queues) > _KEPT_QUEUES:
                self.memo.forget()
                for key, queue in list(self.queues.items()):
                    if not (queue.entries or queue.events):
                        self.queues.pop(key, None)
            return True
        return False

    def _poll_queue(self, queue: StreamQueue, finished: list[list[Entry]]) -> None:
        count, events, pool = queue.count, queue.events, self._pools[queue.backend]
        if queue.has_open_batch and queue.backend.is_idle(queue.stream):
            finished.append(queue.release(count))
        while events and ((first := events[0]).end <= queue.released or first.event is None or first.event.query()):
            finished.append(queue.release(first.end))
            if not events or events[0] is not first:
                continue  # a signal handler or a finalizer has polled meanwhile
            del events[0]
            if id(first.event) in self._awaited:  # another thread may be about to wait, so it is not recorded again
                self._awaited.discard(id(first.event))
            elif first.event is not None and len(pool) < _POOLED_EVENTS:
                pool.append(first.event)
        if not queue.entries:
            queue.room = 0
