"""Non-blocking copies: memory must stay alive, and stay where it is, until the stream has passed the copy."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking.access import on_access
from safetensorops._checking.containment import contain
from safetensorops._checking.guards import EVERY_OPERATOR, Operator, Order, aten
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import storages, streams
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import places
from safetensorops._guards.devices.allocations import LIKE_FACTORIES
from safetensorops._guards.devices.blocking import NAMES_DEVICE, NON_BLOCKING, READBACKS, at_blocking_operators
from safetensorops._guards.devices.device_memory import HOLDS
from safetensorops._guards.devices.ledger import BUSY, LEDGER, UNTIL_IDLE, in_flight
from safetensorops._guards.devices.operands import COLLECTIVES, CONVERSIONS, COPIES
from safetensorops._guards.devices.order_tracking import STREAM_ORDER
from safetensorops._guards.devices.tracking import FREED_TOO_SOON, WATCHING, Verdict, track
from safetensorops._guards.devices.waits import SYNCHRONISE, wait_for_copies
from safetensorops._hooks.copies import CachedCopyPlan, Exemption
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import OUT, nonempty, on_device, unstrided, watched
from safetensorops._memory.access import Access, Kind
from safetensorops._operators import transfers
from safetensorops._operators.call import Call, tensors_in

FREED_IN_FLIGHT = Rule(
    "freed-in-flight",
    summary="One end of a non-blocking copy is freed before the device has run the copy.",
    explanation="A queued copy knows only addresses. If the host tensor dies first, the device reads or writes "
    "memory that belongs to something else; device memory that was copied on a side stream is handed out again "
    "just as early. The guard holds the host memory until the stream has passed the copy, and the device memory "
    "until its own stream follows the copy. The other rules on copies see only what this one has tracked.",
    remedy="keep both tensors until the stream is synchronised",
    needs=(STREAM_ORDER,),
)

MOVED_IN_FLIGHT = Rule(
    "moved-in-flight",
    summary="Host memory is reallocated while a non-blocking copy uses it.",
    explanation="Growing a tensor, resizing its storage or sharing it moves the data and frees the old block, "
    "whose address the queued copy still has. The guard waits for that copy first.",
    remedy=SYNCHRONISE,
)


# freed-in-flight: tracking

_CROSSES = NON_BLOCKING & (on_device() | unstrided())
_TRACKING: dict[str, Any] = {"native_fast_path": LEDGER.memo.track, "runs_on_fallback": True}


@FREED_IN_FLIGHT.after(*CONVERSIONS, when=NON_BLOCKING, outcome=Outcome.NOT_SELF, **_TRACKING)
def track_conversion(result: Any, /, self: Any, non_blocking: Any) -> Verdict:
    return _contained(track(self, result, is_fresh=True)) if non_blocking else None


@FREED_IN_FLIGHT.after(*aten("copy_"), when=_CROSSES, **_TRACKING)
def track_copy(self: Any, src: Any, non_blocking: Any) -> Verdict:
    return _contained(track(src, self)) if non_blocking else None


def _contained(verdict: Verdict) -> Verdict:
    """The native core will call its functions directly."""
    safely = partial(contain, FREED_IN_FLIGHT.name, even_if_off=True)
    if isinstance(verdict, CachedCopyPlan):
        return verdict._replace(
            keep=safely(verdict.keep) if verdict.is_held else verdict.keep,
            follow_up=verdict.follow_up and safely(verdict.follow_up),
            when_full=safely(verdict.when_full),
        )
    return verdict and Exemption(safely(verdict.unless))


@FREED_IN_FLIGHT.after(*aten("_foreach_copy_"), when=_CROSSES, runs_on_fallback=True)
def track_copies(self: Any, src: Any, non_blocking: Any) -> None:
    for source, destination in zip(src, self, strict=True) if non_blocking else ():
        track(source, destination)


@FREED_IN_FLIGHT.after(*map(Operator, transfers.FUNCTIONAL_COPIES), when=NON_BLOCKING)
def track_functional_copies(result: Any, /, src: Any, non_blocking: Any) -> None:
    for source, destination in zip(tensors_in([src]), tensors_in([result]), strict=False) if non_blocking else ():
        track(source, destination, is_fresh=True)


@FREED_IN_FLIGHT.after(transfers.STORAGE_COPY, when=_CROSSES, runs_on_fallback=True)
def track_storage_copy(_: Any, destination: UntypedStorage, /, src: Any, non_blocking: Any = False) -> None:
    if non_blocking:
        track(storages.untyped(src), destination)


# freed-in-flight: device memory


@STREAM_ORDER.after(*aten("record_stream"))
def note_record_stream(self: Tensor, s: streams.Stream) -> None:
    if (storage := storage_of(self)) is not None:
        HOLDS.note_record_stream(storage, streams.key_of(s))


@on_access(FREED_IN_FLIGHT, Kind.MOVE, partial(watched, HOLDS.addresses), runs_on_fallback=True, **UNTIL_IDLE)
def protect_moving_device_memory(accesses: list[Access]) -> None:
    for storage in (access.storage for access in accesses):
        if not (queues := HOLDS.unsafe_streams(storage)):
            continue
        if FREED_IN_FLIGHT.may_repair():
            HOLDS.hand_over_to_allocator(storage, queues)
        else:
            FREED_IN_FLIGHT.report(
                f"{storage.nbytes()} bytes were about to be freed under a copy on {queues[0].timeline}"
            )


# freed-in-flight: with repairs off


@FREED_IN_FLIGHT.before(EVERY_OPERATOR, when=FREED_TOO_SOON.some, order=Order.FIRST)
def report_deaths() -> None:
    for (nbytes, is_on_host, location), _ in FREED_TOO_SOON.take()[:1]:
        FREED_IN_FLIGHT.report(
            f"{nbytes} bytes on the {'host' if is_on_host else 'device'} have been freed under a copy in flight",
            cause=places.format_location(*location),
        )


@FREED_IN_FLIGHT.before(*streams.WAITS, when=FREED_TOO_SOON.some)
def report_deaths_before_wait(*_: Any, **__: Any) -> None:
    report_deaths()


# freed-in-flight: letting go

_OPEN = LEDGER.open_batches.when_set
_RELEASING: dict[str, Any] = {"native_fast_path": LEDGER.memo.release, **UNTIL_IDLE}
_ALLOCATIONS = aten("cat clone empty full ones pin_memory rand randn stack zeros")


@FREED_IN_FLIGHT.before(*streams.RECORDS, *streams.WAITS, when=_OPEN, runs_on_fallback=True, **UNTIL_IDLE)
@FREED_IN_FLIGHT.before(*streams.SWITCHES, transfers.BARRIER, when=_OPEN, **UNTIL_IDLE)
def record_events(*_: Any, **__: Any) -> None:
    LEDGER.record_events()


# An event that was recorded after these would also stand for later work, which may in turn wait for another rank.
@FREED_IN_FLIGHT.before(*COLLECTIVES, when=_OPEN, **UNTIL_IDLE)
@at_blocking_operators(FREED_IN_FLIGHT.before, _OPEN, **UNTIL_IDLE)
def record_events_before_blocking() -> None:
    LEDGER.record_events()


@FREED_IN_FLIGHT.after(*streams.WAITS, *streams.QUERIES, when=BUSY, runs_on_fallback=True, **_RELEASING)
@FREED_IN_FLIGHT.before(*streams.CACHE_FLUSHES, when=BUSY, runs_on_fallback=True, **UNTIL_IDLE)
@FREED_IN_FLIGHT.after("torch.Tensor.cpu", when=BUSY & on_device(), **_RELEASING)
def release(*_: Any, **__: Any) -> None:
    LEDGER.release_finished()


@FREED_IN_FLIGHT.after(*READBACKS, when=BUSY & on_device(), **_RELEASING)
@FREED_IN_FLIGHT.after(*COPIES, when=BUSY & ~NON_BLOCKING & on_device("src") & ~on_device("self"), **_RELEASING)
@FREED_IN_FLIGHT.after(
    *CONVERSIONS, when=BUSY & ~NON_BLOCKING & on_device("self") & NAMES_DEVICE, outcome=Outcome.NOT_SELF, **_RELEASING
)
@at_blocking_operators(FREED_IN_FLIGHT.after, BUSY & (WATCHING.when_set | nonempty(HOLDS.addresses)), **UNTIL_IDLE)
def release_after_readback() -> None:
    LEDGER.release_finished()


@FREED_IN_FLIGHT.before(*_ALLOCATIONS, *LIKE_FACTORIES, when=nonempty(LEDGER.large), **UNTIL_IDLE)
def make_room() -> None:
    LEDGER.make_room()


@FREED_IN_FLIGHT.before(*streams.CAPTURE_BEGINS, runs_on_fallback=True, **UNTIL_IDLE)
def begin_capture(graph: object, /, *_: Any, **__: Any) -> Followup | None:
    if not LEDGER.begin_capture(graph):
        return None
    return Followup(failed=lambda _: LEDGER.end_capture(graph))


@FREED_IN_FLIGHT.after(*streams.CAPTURE_ENDS, runs_on_fallback=True, **UNTIL_IDLE)
@FREED_IN_FLIGHT.failed(*streams.CAPTURE_ENDS, runs_on_fallback=True, **UNTIL_IDLE)
def end_capture(_: object, graph: object, /, *__: Any, **___: Any) -> None:
    LEDGER.end_capture(graph)


# moved-in-flight


@on_access(MOVED_IN_FLIGHT, Kind.MOVE, in_flight, order=Order.FIRST, runs_on_fallback=True, **UNTIL_IDLE)
def wait_before_move(accesses: list[Access]) -> None:
    for access in accesses:
        if not storages.is_shared_host_memory(access.storage):
            _wait_before_move(access.storage)


@MOVED_IN_FLIGHT.before(EVERY_OPERATOR, when=in_flight(OUT), **UNTIL_IDLE)
def wait_before_out(call: Call, /) -> None:
    # An empty `out` is there to be resized. While another rule is on, it is that one which reports a write.
    for tensor in call.outs:
        if (storage := storage_of(tensor)) is not None and not tensor.numel():
            _wait_before_move(storage)


def _wait_before_move(storage: UntypedStorage) -> None:
    # Torch keeps the old block of a source that it protects until the copy has run.
    copies = [copy for copy in LEDGER.copies_on(storage) if copy.side.is_written or not copy.is_protected_by_torch]
    wait_for_copies(
        MOVED_IN_FLIGHT, copies, f"a storage of {storage.nbytes()} bytes was about to move under a copy in flight"
    )
