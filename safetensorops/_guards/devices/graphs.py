"""A captured graph keeps addresses, not tensors. What it uses must still be there whenever it is replayed."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import autograd, storages, streams
from safetensorops._compat.streams import Backend
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import places
from safetensorops._guards.devices.allocations import LIKE_FACTORIES, MAY_ALLOCATE, MODELLED_ON_DEVICE, new_memory
from safetensorops._guards.devices.arrays import FILLED_UNSEEN
from safetensorops._guards.devices.blocking import NON_BLOCKING
from safetensorops._guards.devices.deaths import Deaths, Watch
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._guards.devices.ledger.book import BATCH_BYTES
from safetensorops._guards.devices.ledger.records import REPLAYED, Entry, Span
from safetensorops._guards.devices.operands import Operand, operands_of
from safetensorops._guards.devices.owners import mortal_owner
from safetensorops._hooks import AddressSet
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.kernel_log import next_tick
from safetensorops._hooks.triggers import OUT, nonempty, watched
from safetensorops._memory import entry_points
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.regions import Region
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.call import Call
from safetensorops._system import frames

STALE_GRAPH = Rule(
    "stale-graph",
    summary="A CUDA graph is replayed after memory that it uses has been freed, moved or replaced.",
    explanation="A graph records addresses. If an input is rebound, a weight is replaced by `.data =` or a workspace "
    "grows, the replay goes on reading and writing the old memory, which may by then belong to another tensor. The "
    "guard notes what the capture uses from outside the graph's own pool, and holds the host end of a captured copy "
    "for as long as the graph lives.",
    remedy="copy new values into the captured tensor with copy_(), or capture the graph again",
    unsupported=storages.why_no_lasting_objects,
)


class _Used(NamedTuple):
    """Memory that a captured operator has used."""

    storage: weakref.ref[UntypedStorage]
    owner: Watch
    """The storage again, or the array from which it has borrowed."""
    address: int
    device: torch.device
    description: str
    location: causes.CodeLocation

    def what_happened(self) -> str | None:
        if self.owner() is None:
            return "has been freed"
        storage = self.storage()
        return None if storage is None or storage.data_ptr() == self.address else "has been resized or moved"


@dataclass(eq=False)
class _Capture:
    graph: weakref.ref[Any]
    place: str | None
    used: dict[int, _Used] = field(default_factory=dict)
    """By the address of the storage."""
    parameters: dict[int, int] = field(default_factory=dict)
    """The address of each parameter's storage at the capture, by the parameter's identity."""
    replaced: dict[int, tuple[int, weakref.ref[UntypedStorage]]] = field(default_factory=dict)
    """Likewise, that address and the present storage, for those that have since been given another."""
    host_ends: list[UntypedStorage] = field(default_factory=list)
    backend: Backend | None = None
    """That of the copies whose host ends are held."""
    lost: list[_Used] = field(default_factory=list)
    """What died during the capture, and left the address of its storage to another."""


_captures: dict[int, _Capture] = {}  # by the id of the graph
_recording = AddressSet()  # the captures in progress, by thread
_suspects = AddressSet()  # the ids of the graphs that must be looked at before their next replay
_holding = AddressSet()  # and of those that hold host memory
_deaths = Deaths[None]()
_something_moved = Flag()

_in_graphs: Watchlist[bool] = Watchlist()
_from_pools: Watchlist[bool] = Watchlist()


# Capturing


@STALE_GRAPH.after(*streams.CAPTURE_BEGINS)
def begin_capture(_: object, graph: object, /, *__: Any, **___: Any) -> None:
    forget_graph(None, graph)
    if not any(map(frames.innermost_of, streams.GRAPH_RUNNERS)):
        capture = _Capture(weakref.ref(graph, partial(_captures.pop, id(graph))), causes.here())
        _captures[id(graph)] = capture
        _recording[threading.get_ident()] = weakref.ref(capture)


@STALE_GRAPH.after(*streams.CAPTURE_ENDS, lingers_while=lambda: bool(_recording))
@STALE_GRAPH.failed(*streams.CAPTURE_ENDS, lingers_while=lambda: bool(_recording))
def end_capture(*_: Any, **__: Any) -> None:
    _recording.discard(threading.get_ident())


@STALE_GRAPH.after(*streams.RESETS)
def forget_graph(_: object, graph: object, /) -> None:
    _captures.pop(id(graph), None)
    _suspects.discard(id(graph))
    _holding.discard(id(graph))


def _present_capture() -> _Capture | None:
    """This thread's; or the only one, for a thread such as autograd's."""
    recording: dict[int, weakref.ref[_Capture]] = _recording.copy()
    reference = next(iter(recording.values())) if len(recording) == 1 else recording.get(threading.get_ident())
    return None if reference is None else reference()


@STALE_GRAPH.before(EVERY_OPERATOR, when=nonempty(_recording) & (MAY_ALLOCATE | NON_BLOCKING))
@STALE_GRAPH.before(*LIKE_FACTORIES, when=nonempty(_recording) & MODELLED_ON_DEVICE)
def note_operands(call: Call, /) -> Followup | None:
    if (capture := _present_capture()) is None:
        return None
    captured = [
        each for each in operands_of(call) if each.backend and streams.is_capturing(each.backend.current_stream())
    ]
    find_new = new_memory(call.tensors())

    def note(result: Any) -> None:
        for operand in captured:
            _note_operand(capture, operand)
        for tensor in find_new(result):
            if (backend := streams.backend_of(tensor.device)) and streams.is_capturing(backend.current_stream()):
                _from_pools.put(tensor.untyped_storage(), True)

    return Followup(after=note)


def _note_operand(capture: _Capture, operand: Operand) -> None:
    tensor = operand.tensor
    if (storage := storage_of(tensor)) is None or not tensor.numel() or storage in _from_pools:
        return
    key = storages.address(storage)
    if isinstance(tensor, torch.nn.Parameter):
        capture.parameters[autograd.identity(tensor)] = key
    if tensor.is_cpu and operand.is_written:
        FILLED_UNSEEN.put(storage, True)
    if (former := capture.used.get(key)) is not None:
        if former.storage() is storage:
            return
        capture.lost.append(capture.used.pop(key))
    if tensor.is_cpu and STALE_GRAPH.may_repair() and (graph := capture.graph()) is not None:
        capture.host_ends.append(storage)
        capture.backend = operand.backend
        if capture.backend is not None and storages.allocator_of(storage) != capture.backend.pinned_allocator:
            _holding.add(id(graph))
    # Memory without an allocator, such as an alias that an extension has made, may well outlive its storage.
    if (owner := mortal_owner(storage)) is not None:
        description = f"a tensor of size {tuple(tensor.shape)} on {tensor.device}"
        watch = _deaths.watch(owner, None)
        capture.used[key] = _Used(
            weakref.ref(storage), watch, storage.data_ptr(), tensor.device, description, causes.now()
        )
        _in_graphs.put(storage, True)


# What may happen to the memory


@on_access(STALE_GRAPH, Kind.MOVE, partial(watched, _in_graphs.addresses))
def note_move(_: list[Access]) -> None:
    _something_moved.set(True)


@STALE_GRAPH.after(EVERY_OPERATOR, when=watched(_in_graphs.addresses, OUT), outcome=Outcome.RESHAPED)
def note_resized_out() -> None:
    _something_moved.set(True)


@STALE_GRAPH.before(entry_points.SET_DATA, when=watched(_in_graphs.addresses, "tensor", "value"))
def note_new_data(tensor: Tensor, value: Any = None, /) -> None:
    """The old memory may live on, as in a state_dict, but the graph no longer sees the parameter."""
    identity, present = autograd.identity(tensor), storage_of(value)
    for capture in list(_captures.values()):
        if present is not None and (captured := capture.parameters.get(identity)) is not None:
            capture.replaced[identity] = captured, weakref.ref(present)
            _something_moved.set(True)


# Replaying


@STALE_GRAPH.before(*streams.REPLAYS, when=_deaths.some | _something_moved.when_set | nonempty(_suspects))
def check_replay(graph: object, /) -> None:
    if _deaths.take() or _something_moved:
        _something_moved.set(False)
        for key in list(_captures):
            _suspects.add(key)
    for key in _suspects.copy().keys() - _captures.keys():
        _suspects.discard(key)
    if (capture := _captures.get(id(graph))) is None or id(graph) not in _suspects:
        return
    if (fault := _find_fault(capture)) is None:
        _suspects.discard(id(graph))
        return
    used, what_happened = fault
    STALE_GRAPH.flag(
        f"the graph that was captured at {capture.place} uses {used.description}, at "
        f"{places.format_location(*used.location)}, whose memory {what_happened} since",
        cause=capture.place,
    )


def _find_fault(capture: _Capture) -> tuple[_Used, str] | None:
    for captured, reference in capture.replaced.values():
        # A parameter that alternates between buffers, each with a graph of its own, is not stale.
        if (present := reference()) is not None and present not in _in_graphs and captured in capture.used:
            return capture.used[captured], "has been replaced by `.data =`"
    faults = [(used, what) for used in (*capture.lost, *capture.used.values()) if (what := used.what_happened())]
    pools = {
        device: streams.graph_pools(device) for device in {used.device for used, _ in faults} if device.type != "cpu"
    }
    for used, what in faults:
        owned = pools.get(used.device, [])
        if owned is not None and not any(used.address in pool for pool in owned):
            return used, what
    # All of it is from a pool, which only graphs hand out again.
    capture.lost.clear()
    capture.used = {key: used for key, used in capture.used.items() if used.what_happened() is None}
    return None


@STALE_GRAPH.after(*streams.REPLAYS, when=nonempty(_holding))
def hold_during_replay(_: object, graph: object, /) -> None:
    """The graph itself may die before its replay has run."""
    for key in _holding.copy().keys() - _captures.keys():
        _holding.discard(key)
    if id(graph) in _holding and (capture := _captures.get(id(graph))) is not None and capture.backend is not None:
        entry = Entry(None, Span(REPLAYED, id(graph), Region(0, 0)), None, capture.host_ends, next_tick(), None, 0)
        LEDGER.add([entry], BATCH_BYTES, 0, capture.backend)
