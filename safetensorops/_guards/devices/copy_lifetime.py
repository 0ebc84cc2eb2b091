"""Non-blocking copies: memory must stay alive, and stay where it is, until the stream has passed the copy."""

from __future__ import annotations

from typing import Any

from torch import UntypedStorage

from safetensorops import _hooks
from safetensorops._checking import access
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import catalog, storages, streams
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.ledger import LEDGER, in_flight
from safetensorops._guards.devices.ledger.tracking import ONE_STREAM, is_non_blocking, notice_switch, track
from safetensorops._guards.memory.resizing import RESIZE, RESIZE_TO_MATCH, SET, STORAGE_RESIZE, reallocation
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.positional import OUTGROWS_STORAGE, TRUE_FLAG, nonempty, on_device, unstrided


def _assume_switches_if_blind(_: bool) -> None:
    if not _hooks.backend().is_native:  # wrapt cannot hook `with stream:`
        notice_switch()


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


def _methods(names: str) -> list[str]:
    return [f"torch.Tensor.{name}" for name in names.split()]


# freed-in-flight: every route that takes the flag. Module.to and the methods of other backends end in these.

_CONVERSIONS = _methods("to cuda xpu mtia ipu type")
_CROSSES = TRUE_FLAG & (on_device() | unstrided())


@FREED_IN_FLIGHT.after(*_CONVERSIONS, when=TRUE_FLAG, outcome=Outcome.NOT_SELF, core=True, bare=True)
def track_conversion(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    if kwargs.get("non_blocking") or is_non_blocking(args, kwargs):
        track(args[0], result, True)


@FREED_IN_FLIGHT.after("torch.Tensor.copy_", when=_CROSSES, core=True, bare=True)
def track_copy(args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
    if kwargs.get("non_blocking") or is_non_blocking(args[2:], kwargs):
        track(args[1] if len(args) > 1 else kwargs.get("other"), args[0], False)


@FREED_IN_FLIGHT.after("torch.UntypedStorage.copy_", when=_CROSSES, core=True)
def track_storage_copy(_: Any, destination: UntypedStorage, /, src: Any, non_blocking: Any = False) -> None:
    if non_blocking:
        track(storages.untyped(src), destination, False)


@FREED_IN_FLIGHT.after("torch._foreach_copy_", when=_CROSSES, core=True)
def track_copies(_: Any, /, self: Any, src: Any, non_blocking: Any = False) -> None:
    if non_blocking:
        for destination, source in zip(self, src, strict=True):
            track(source, destination, False)


@FREED_IN_FLIGHT.before(*streams.SWITCHES, when=nonempty(ONE_STREAM))
def notice_other_streams(*_: Any, **__: Any) -> None:
    notice_switch()


# freed-in-flight: letting go

_IN_FLIGHT = nonempty(LEDGER.busy)
_UNTIL_IDLE: dict[str, Any] = {"lingers_while": LEDGER.is_busy, "core": True}
_READBACKS = _methods("item cpu tolist __bool__ __float__ __int__")
_ALLOCATIONS = (
    *(f"torch.{name}{like}" for name in "empty zeros ones full rand randn".split() for like in ("", "_like")),
    *("torch.cat", "torch.stack", "torch.clone", *_methods("clone pin_memory new_empty new_zeros")),
)


@FREED_IN_FLIGHT.before(*streams.MARKS, *streams.WAITS, when=_IN_FLIGHT, **_UNTIL_IDLE)
def seal(*_: Any, **__: Any) -> None:
    LEDGER.seal()


@FREED_IN_FLIGHT.after(*streams.WAITS, *streams.QUERIES, when=_IN_FLIGHT, **_UNTIL_IDLE)
@FREED_IN_FLIGHT.after(*_READBACKS, when=_IN_FLIGHT & on_device(0), lingers_while=LEDGER.is_busy)
@FREED_IN_FLIGHT.before(*streams.CACHE_FLUSHES, when=_IN_FLIGHT, **_UNTIL_IDLE)
def release(*_: Any, **__: Any) -> None:
    LEDGER.release_finished()


@FREED_IN_FLIGHT.before(*_ALLOCATIONS, when=nonempty(LEDGER.large), lingers_while=LEDGER.is_busy)
def make_room(*_: Any, **__: Any) -> None:
    LEDGER.make_room()


@FREED_IN_FLIGHT.before(*streams.CAPTURE_BEGINS, **_UNTIL_IDLE)
def begin_capture(graph: object, /, *_: Any, **__: Any) -> Followup | None:
    if not LEDGER.begin_capture(graph):
        return None
    return Followup(failed=lambda _: LEDGER.end_capture(graph))


@FREED_IN_FLIGHT.after(*streams.CAPTURE_ENDS, **_UNTIL_IDLE)
@FREED_IN_FLIGHT.failed(*streams.CAPTURE_ENDS, **_UNTIL_IDLE)
def end_capture(_: object, graph: object, /, *__: Any, **___: Any) -> None:
    LEDGER.end_capture(graph)


# moved-in-flight

_STORAGE_MOVES = [
    f"torch._C.StorageBase.{name}" for name in "_share_fd_cpu_ _share_filename_cpu_ _resize_with_addr_".split()
]


@MOVED_IN_FLIGHT.before(RESIZE, when=in_flight(0) & OUTGROWS_STORAGE, **_UNTIL_IDLE)
@MOVED_IN_FLIGHT.before(*RESIZE_TO_MATCH, SET, when=in_flight(), **_UNTIL_IDLE)
def wait_before_growth(*args: Any, **kwargs: Any) -> None:
    if (request := reallocation(args, kwargs)) is not None:
        _wait_before_move(request.storage)


@MOVED_IN_FLIGHT.before(*_STORAGE_MOVES, when=in_flight(0), lingers_while=LEDGER.is_busy)
@MOVED_IN_FLIGHT.before(STORAGE_RESIZE, when=in_flight(0), **_UNTIL_IDLE)
def wait_before_storage_move(storage: UntypedStorage, /, *_: Any, **__: Any) -> None:
    if not storages.is_shared_host_memory(storage):
        _wait_before_move(storage)


@MOVED_IN_FLIGHT.before(*catalog.FUNCTIONS, when=in_flight(keyword="out"), lingers_while=LEDGER.is_busy)
def wait_before_out(*_: Any, out: Any = None, **__: Any) -> None:
    # An empty `out` is there to be resized. A write to the memory in flight is the business of another rule.
    for tensor in access.tensors_in([out]):
        if (storage := storage_of(tensor)) is not None and not tensor.numel():
            _wait_before_move(storage)


def _wait_before_move(storage: UntypedStorage) -> None:
    # A source that is not held is one whose old block torch keeps until the copy has run.
    copies = [copy for copy in LEDGER.copies_on(storage) if copy.is_held or copy.arrives]
    if copies and (pending := LEDGER.wait_for(copies)) is not None:
        MOVED_IN_FLIGHT.repaired(
            f"a storage of {storage.nbytes()} bytes was about to move under a copy in flight, which was waited for",
            cause=pending.place,
        )
