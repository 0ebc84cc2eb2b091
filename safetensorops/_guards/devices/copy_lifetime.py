"""Non-blocking copies: memory must stay alive, and stay where it is, until the stream has passed the copy."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import UntypedStorage

from safetensorops import _hooks
from safetensorops._checking.containment import contain
from safetensorops._checking.guards import EVERY_OPERATOR, Operator, aten
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import storages, streams
from safetensorops._compat.parts import parts_of
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.accesses import COLLECTIVES, CONVERSIONS, COPIES
from safetensorops._guards.devices.homes import HOMES, LIKE_FACTORIES, MAY_ALLOCATE, MODELLED_ON_DEVICE, new_memory
from safetensorops._guards.devices.ledger import BUSY, LEDGER, UNTIL_IDLE, in_flight
from safetensorops._guards.devices.tracking import track
from safetensorops._guards.memory.reallocation import Reallocation, before_reallocation
from safetensorops._hooks.copies import Exemption, Recipe
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import OUT, given, is_instance, is_true, nonempty, on_device, unstrided
from safetensorops._memory import entry_points
from safetensorops._operators import transfers
from safetensorops._operators.call import Call, tensors_in


def _assume_switches_if_blind(_: bool) -> None:
    if not _hooks.backend().is_native:  # wrapt cannot hook `with stream:`
        HOMES.end_watch()
        HOMES.note_switch(None)


FREED_IN_FLIGHT = Rule(
    "freed-in-flight",
    summary="One end of a non-blocking copy is freed before the device has run the copy.",
    explanation="A queued copy knows only addresses. If the host tensor dies first, the device reads or writes "
    "memory that belongs to something else; device memory that was copied on a side stream is handed out again "
    "just as early. The guard holds the host memory until the stream has passed the copy, and tells the device's "
    "allocator of the stream. The other rules on copies see only what this one has tracked.",
    remedy="keep both tensors until the stream is synchronised",
    on_switch=_assume_switches_if_blind,
)

MOVED_IN_FLIGHT = Rule(
    "moved-in-flight",
    summary="Host memory is reallocated while a non-blocking copy uses it.",
    explanation="Growing a tensor, resizing its storage or sharing it moves the data and frees the old block, "
    "whose address the queued copy still has. The guard waits for that copy first.",
    remedy="synchronise the stream, or an event recorded after the copy, first",
)


# freed-in-flight: tracking

_NON_BLOCKING = is_true("non_blocking")
_CROSSES = _NON_BLOCKING & (on_device() | unstrided())
_TRACKING: dict[str, Any] = {"native_fast_path": LEDGER.memo.track, "runs_on_fallback": True}


@FREED_IN_FLIGHT.after(*CONVERSIONS, when=_NON_BLOCKING, outcome=Outcome.NOT_SELF, **_TRACKING)
def track_conversion(result: Any, /, self: Any, non_blocking: Any) -> Recipe | Exemption | None:
    return _contained(track(self, result, is_fresh=True)) if non_blocking else None


@FREED_IN_FLIGHT.after(*aten("copy_"), when=_CROSSES, **_TRACKING)
def track_copy(self: Any, src: Any, non_blocking: Any) -> Recipe | Exemption | None:
    return _contained(track(src, self)) if non_blocking else None


def _contained(recipe: Recipe | Exemption | None) -> Recipe | Exemption | None:
    """The native core will call its functions directly."""
    safely = partial(contain, FREED_IN_FLIGHT.name, even_if_off=True)
    if isinstance(recipe, Recipe):
        return recipe._replace(share=recipe.share and safely(recipe.share), when_full=safely(recipe.when_full))
    return recipe and Exemption(safely(recipe.unless))


@FREED_IN_FLIGHT.after(*aten("_foreach_copy_"), when=_CROSSES, runs_on_fallback=True)
def track_copies(self: Any, src: Any, non_blocking: Any) -> None:
    for source, destination in zip(src, self, strict=True) if non_blocking else ():
        track(source, destination)


@FREED_IN_FLIGHT.after(*map(Operator, transfers.FUNCTIONAL_COPIES), when=_NON_BLOCKING)
def track_functional_copies(result: Any, /, src: Any, non_blocking: Any) -> None:
    for source, destination in zip(tensors_in([src]), tensors_in([result]), strict=False) if non_blocking else ():
        track(source, destination, is_fresh=True)


@FREED_IN_FLIGHT.after(transfers.STORAGE_COPY, when=_CROSSES, runs_on_fallback=True)
def track_storage_copy(_: Any, destination: UntypedStorage, /, src: Any, non_blocking: Any = False) -> None:
    if non_blocking:
        track(storages.untyped(src), destination)


# freed-in-flight: which stream device memory belongs to

_WATCHING = nonempty(HOMES.watched_threads)


@FREED_IN_FLIGHT.after(*streams.SWITCHES, **UNTIL_IDLE)
def notice_switch(*_: Any, **__: Any) -> None:
    HOMES.note_switch(streams.current_stream())


@FREED_IN_FLIGHT.before(EVERY_OPERATOR, when=_WATCHING & MAY_ALLOCATE)
@FREED_IN_FLIGHT.before(*LIKE_FACTORIES, when=_WATCHING & MODELLED_ON_DEVICE)
def notice_allocations(call: Call, /) -> Followup:
    HOMES.count_call()
    find_new = new_memory(call.tensors())
    return Followup(after=lambda result: HOMES.note_allocations(find_new(result)))


@FREED_IN_FLIGHT.after(entry_points.STORAGE_RESIZE, when=_WATCHING & on_device("storage"))
def notice_reallocation(_: Any, storage: UntypedStorage, /, *__: Any, **___: Any) -> None:
    HOMES.count_call()
    HOMES.note_allocations(parts_of(storage))


# freed-in-flight: letting go

_UNSEALED = nonempty(LEDGER.unsealed)
_NAMES_DEVICE = is_instance("device", torch.device) | is_instance("device", str)
_READBACKS = [*map(Operator, transfers.READBACKS)]
_ALLOCATIONS = aten("cat clone empty full ones pin_memory rand randn stack zeros")


@FREED_IN_FLIGHT.before(*streams.MARKS, *streams.WAITS, when=_UNSEALED, runs_on_fallback=True, **UNTIL_IDLE)
@FREED_IN_FLIGHT.before(*streams.SWITCHES, transfers.BARRIER, when=_UNSEALED, **UNTIL_IDLE)
def seal(*_: Any, **__: Any) -> None:
    LEDGER.seal()


# An event that was recorded after these would also stand for later work, which may in turn wait for another rank.
@FREED_IN_FLIGHT.before(*COLLECTIVES, when=_UNSEALED, **UNTIL_IDLE)
@FREED_IN_FLIGHT.before(
    *_READBACKS, *map(Operator, transfers.SIZED_BY_VALUES), when=_UNSEALED & on_device(), **UNTIL_IDLE
)
@FREED_IN_FLIGHT.before(*aten("__getitem__"), when=_UNSEALED & on_device("index"), **UNTIL_IDLE)
@FREED_IN_FLIGHT.before(
    *CONVERSIONS,
    *COPIES,
    *aten("__setitem__ as_tensor new_tensor"),
    when=_UNSEALED & ~_NON_BLOCKING & (on_device("self", "src", "other", "value") | _NAMES_DEVICE | ~given("dtype")),
    **UNTIL_IDLE,
)
def seal_before_blocking() -> None:
    LEDGER.seal()


@FREED_IN_FLIGHT.after(*streams.WAITS, *streams.QUERIES, when=BUSY, runs_on_fallback=True, **UNTIL_IDLE)
@FREED_IN_FLIGHT.before(*streams.CACHE_FLUSHES, when=BUSY, runs_on_fallback=True, **UNTIL_IDLE)
@FREED_IN_FLIGHT.after("torch.Tensor.cpu", when=BUSY & on_device(), **UNTIL_IDLE)
def release(*_: Any, **__: Any) -> None:
    LEDGER.release_finished()


@FREED_IN_FLIGHT.after(*_READBACKS, when=BUSY & on_device(), **UNTIL_IDLE)
@FREED_IN_FLIGHT.after(*COPIES, when=BUSY & ~_NON_BLOCKING & on_device("src") & ~on_device("self"), **UNTIL_IDLE)
@FREED_IN_FLIGHT.after(
    *CONVERSIONS,
    when=BUSY & ~_NON_BLOCKING & on_device("self") & _NAMES_DEVICE,
    outcome=Outcome.NOT_SELF,
    **UNTIL_IDLE,
)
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


@before_reallocation(MOVED_IN_FLIGHT, in_flight, runs_on_fallback=True, **UNTIL_IDLE)
def wait_before_reallocation(reallocation: Reallocation) -> None:
    wait_before_storage_move(reallocation.storage)


@MOVED_IN_FLIGHT.before(*transfers.STORAGE_MOVES, when=in_flight("storage"), **UNTIL_IDLE)
def wait_before_storage_move(storage: UntypedStorage, /, *_: Any, **__: Any) -> None:
    if not storages.is_shared_host_memory(storage):
        _wait_before_move(storage)


@MOVED_IN_FLIGHT.before(EVERY_OPERATOR, when=in_flight(OUT), **UNTIL_IDLE)
def wait_before_out(call: Call, /) -> None:
    # An empty `out` is there to be resized. While another rule is on, it is that one which reports a write.
    for tensor in call.outs:
        if (storage := storage_of(tensor)) is not None and not tensor.numel():
            _wait_before_move(storage)


def _wait_before_move(storage: UntypedStorage) -> None:
    # A source that is not held is one whose old block torch keeps until the copy has run.
    copies = [copy for copy in LEDGER.copies_on(storage) if copy.is_held or copy.side.is_written]
    if copies and (pending := LEDGER.wait_for(copies)) is not None:
        MOVED_IN_FLIGHT.repaired(
            f"a storage of {storage.nbytes()} bytes was about to move under a copy in flight, which was waited for",
            cause=pending.place,
        )
