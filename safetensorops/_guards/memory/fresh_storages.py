"""Which storages hold no values yet, or only some.

A storage is watched from its making until it is written. Nothing is ever written to it here. Hooks miss some writes, so
the watch also ends when a version or a fingerprint changes, and when the memory is handed to code that no hook sees.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any

from torch import Tensor, UntypedStorage, nn

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.guards import EVERY_OPERATOR, aten
from safetensorops._checking.rule import Followup, Tracker
from safetensorops._compat.switches import torch_function_disabled
from safetensorops._compat.tensors import storage_of, version_of
from safetensorops._findings import places
from safetensorops._hooks import AddressSet, training
from safetensorops._hooks.triggers import WRITTEN, has_no_memory, nonempty, watched
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.fingerprints import fingerprint_of
from safetensorops._memory.geometry import Geometry
from safetensorops._memory.regions import Region
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators import fresh_memory
from safetensorops._operators.call import Call
from safetensorops._system import frames

_MOST_PARTS = 256
"""A storage that is written in more parts than this is taken for filled."""
_MOST_TENSORS_OF_A_PLACE = 128
"""A constructor that has made so many without a finding is taken to initialise them all."""


class Maker(Enum):
    TO_EMPTY = auto()
    """It is a parameter or buffer."""
    MODEL_CODE = auto()
    """It may have become one: a constructor or a loader has made it."""
    OTHER = auto()


@dataclass
class Origin:
    """Shared by a storage and its copies."""

    maker: Maker
    location: causes.CodeLocation
    name: str | None = None
    """Of the parameter or buffer, once that is known."""
    is_parameter: bool = False
    is_told: bool = False
    place_key: int = 0


@dataclass
class Note:
    origin: Origin
    state: tuple[int, int | None]
    """The storage's size and fingerprint."""
    version: int = 0
    """The highest that a tensor in it can have without an unseen write."""
    written: list[Region] = field(default_factory=list)
    reads_seen: int = 0


WATCHED: Watchlist[Note] = Watchlist()
_shards: Watchlist[None] = Watchlist()
"""Those of the watched storages that lie beneath a DTensor."""
_emptying = AddressSet()
"""For each thread that is inside to_empty(), the storages that it has made."""
_cleared_constructors, _cleared_loaders = training.ClearedPlaces(), training.ClearedPlaces()


def _switch(is_on: bool) -> None:
    for watchlist in WATCHED, _shards:  # writes go unseen while the guards are off
        for address, _ in watchlist.items():
            watchlist.addresses.discard(address)
    callback = FRESH_STORAGES.as_callback(_watch_constructed) if is_on else None
    training.listen_to_legacy_constructors(callback, _cleared_constructors)


FRESH_STORAGES = Tracker("fresh-storages", on_switch=_switch)


# Making


def made_by(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Tensor | None:
    """The plain tensor whose memory a call of a factory has left undefined."""
    if not isinstance(result, Tensor) or kwargs.get("out") is not None or not fresh_memory.is_left_undefined():
        return None
    model = args[0] if args else kwargs.get("input")
    if isinstance(model, Tensor) and fresh_memory.local_part(model) is None:
        return None
    tensor = fresh_memory.local_part(result)
    storage = storage_of(tensor)
    if storage is None or not storage.nbytes():
        return None
    if tensor is not result:
        _shards.put(storage, None)
    return tensor


def watch(tensor: Tensor, origin: Origin, version: int = 0) -> None:
    storage = tensor.untyped_storage()
    WATCHED.put(storage, Note(origin, _state_of(storage), version))


def _state_of(storage: UntypedStorage) -> tuple[int, int | None]:
    return storage.nbytes(), fingerprint_of(storage)


@FRESH_STORAGES.after(*aten(fresh_memory.FACTORIES), when=_cleared_constructors.elsewhere)
def watch_factory(call: Call, result: Any, /) -> None:
    _watch_constructed(result, call.args, call.kwargs)


def _watch_constructed(result: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> None:
    if (frame := frames.of_hooked_call()) is None:
        return
    # Torch's own layers initialise what they make.
    if not places.is_users(frame) or fresh_memory.MAKE_MEMBERS.isdisjoint(frame.f_code.co_names):
        _cleared_constructors.add(frame)
    elif (tensor := made_by(args, kwargs or {}, result)) is not None:
        _cleared_constructors.count_look(frame, _MOST_TENSORS_OF_A_PLACE)
        _watch_for_model_code(tensor, frame)


@FRESH_STORAGES.after(*aten("empty_like"), when=has_no_memory("self") & _cleared_loaders.elsewhere)
def watch_materialised(call: Call, result: Any, /) -> None:
    """A loader gives memory to what it has built on the meta device."""
    if (frame := frames.of_hooked_call()) is None:
        return
    if not places.is_users(frame):
        _cleared_loaders.add(frame)
    elif not call["self"].is_meta:
        _cleared_loaders.count_look(frame, _MOST_TENSORS_OF_A_PLACE)
    elif (tensor := made_by(call.args, call.kwargs, result)) is not None:
        _watch_for_model_code(tensor, frame)


def _watch_for_model_code(tensor: Tensor, frame: FrameType) -> None:
    watch(tensor, Origin(Maker.MODEL_CODE, (frame.f_code, frame.f_lasti), place_key=training.place_key(frame)))


def acquit(origin: Origin) -> None:
    """Its tensor is no module's, so the others from the same line are not worth a walk of the heap either."""
    origin.maker = Maker.OTHER
    if (code := origin.location[0]) is not None:
        for cleared in _cleared_constructors, _cleared_loaders:
            cleared.add_place(origin.place_key, code)


def convict(origin: Origin) -> None:
    origin.is_told = True
    _cleared_constructors.restart_counts()


# Memory is watched from where it is made, not from when to_empty() ends: a module's own _apply may fill it by then.
@FRESH_STORAGES.after(*aten("empty_like"), when=nonempty(_emptying))
def watch_emptied(call: Call, result: Any, /) -> None:
    made = _emptying.get(threading.get_ident())
    if made is not None and (tensor := made_by(call.args, call.kwargs, result)) is not None:
        watch(tensor, Origin(Maker.TO_EMPTY, causes.now()))
        made.append(tensor.untyped_storage())


@FRESH_STORAGES.before("torch.nn.Module.to_empty")
def name_emptied(module: nn.Module, /, *_: Any, **__: Any) -> Followup | None:
    thread = threading.get_ident()
    if _emptying.get(thread) is not None:
        return None
    made: list[UntypedStorage] = []

    def finish(_: object) -> None:
        _emptying.discard(thread)
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            local = fresh_memory.local_part(tensor)
            if local is not None and (note := note_of(local)) is not None and note.origin.name is None:
                note.origin.name = f"{type(module).__name__}.{name}"
                note.origin.is_parameter, note.version = isinstance(tensor, nn.Parameter), version_of(local)
        for storage in made:
            if (note := WATCHED.get(storage)) is not None and note.origin.name is None:
                release(storage)

    _emptying[thread] = made
    return Followup(after=finish, failed=finish)


# Asking


def note_of(tensor: object) -> Note | None:
    storage = storage_of(tensor)
    return None if storage is None else WATCHED.get(storage)


def note_if_unchanged(tensor: Tensor) -> Note | None:
    """Its note, unless there is a sign of a write that no hook has seen."""
    if (note := note_of(tensor)) is None:
        return None
    storage = tensor.untyped_storage()
    if not note.origin.is_told and version_of(tensor) <= note.version and _state_of(storage) == note.state:
        return note
    release(storage)
    return None


def is_whole(tensor: Tensor) -> bool:
    """Whether it covers every byte of its storage."""
    return Geometry.of(tensor).gapless_end * tensor.element_size() >= tensor.untyped_storage().nbytes() and (
        not tensor.storage_offset()
    )


# Writing


def release(storage: UntypedStorage) -> None:
    WATCHED.discard(storage)
    _shards.discard(storage)


def _note_write(tensor: Any, *, is_selective: bool = False) -> None:
    if (note := note_of(tensor)) is None:
        return
    storage, region = tensor.untyped_storage(), Region.of(tensor)
    if not any(each.contains(region) for each in note.written):
        note.written.append(region)
    is_filled = sum(each.nbytes for each in note.written) >= storage.nbytes() or len(note.written) > _MOST_PARTS
    if is_filled or is_selective:
        release(storage)
    else:
        note.state, note.version = _state_of(storage), note.version + 1


@FRESH_STORAGES.after(*aten(fresh_memory.FILLERS), when=watched(WATCHED.addresses, "self"), raw_args=True)
def note_filling(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    with torch_function_disabled():
        _note_write(args[0] if args else kwargs.get("input", kwargs.get("self")))


@FRESH_STORAGES.after(
    EVERY_OPERATOR,
    when=watched(WATCHED.addresses, WRITTEN),
    overload_filter=lambda schema: not fresh_memory.is_filler(schema.operator),
)
def note_writes(call: Call, /) -> None:
    is_exact = call.operator.startswith("aten::") and not call.is_selective  # a collective may not have written yet
    for tensor in call.writes:
        _note_write(tensor, is_selective=not is_exact)


@FRESH_STORAGES.before(EVERY_OPERATOR, when=nonempty(_shards.addresses) & has_no_memory(WRITTEN))
def release_shards(call: Call, /) -> None:
    """A DTensor writes to its shard from C++."""
    for tensor in call.tensors(WRITTEN):
        if (storage := storage_of(fresh_memory.local_part(tensor))) is not None:
            release(storage)


_UNSEEN = Kind.WRITE | Kind.MOVE | Kind.EXPORT | Kind.POINTER


@on_access(FRESH_STORAGES, _UNSEEN, partial(watched, WATCHED.addresses), operators=False)
def lose_track(accesses: list[Access]) -> None:
    for access in accesses:
        if access.kind is not Kind.POINTER or not fresh_memory.only_compares_pointers():
            release(access.storage)
