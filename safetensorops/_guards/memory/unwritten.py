"""Memory is used that nobody has written.

Fresh storages are watched until they are first written or used. Hooks miss some writes, so on the host a stamp has the
last word. A device would have to be waited for, so there whatever could lead to an unseen write ends the watch.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, nn

from safetensorops._checking import causes
from safetensorops._checking.guards import EVERY_OPERATOR, aten
from safetensorops._checking.rule import PASS_UNCACHED, Followup, Rule
from safetensorops._compat.switches import torch_function_disabled
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import places
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.memory.stamps import Stamp, stamp_for
from safetensorops._hooks import AddressSet
from safetensorops._hooks.triggers import nonempty, on_device, watched
from safetensorops._memory import entry_points
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators import fresh_memory
from safetensorops._operators.call import Call, tensors_in


@dataclass
class _Origin:
    """Shared by a storage and its copies."""

    moment: causes.CodeLocation
    name: str | None = None
    """Of the parameter or buffer, if to_empty() has made it."""
    is_told: bool = False


class _Note(NamedTuple):
    origin: _Origin
    stamp: Stamp | None
    """None on a device."""


_fresh: Watchlist[_Note] = Watchlist()
_emptying = AddressSet()
"""For each thread that is inside to_empty(), the storages that it has made."""


def _forget_devices(_: bool) -> None:
    """Writes go unseen while the guards are off."""
    for address, note in _fresh.items():
        if note.stamp is None:
            _fresh.addresses.discard(address)


UNWRITTEN_PARAMETER = Rule(
    "unwritten-parameter",
    summary="A parameter or buffer is used that nothing has written since to_empty() or skip_init.",
    explanation="to_empty() gives a module memory without values. A layer that the checkpoint lacks, a buffer that is "
    "not persistent, or a weight whose tie it has broken, then computes with whatever lay there. People do time "
    "models with such weights, so this makes a finding and never raises.",
    remedy="load or initialise it first; load_state_dict() skips buffers that are not persistent",
    on_switch=_forget_devices,
)

UNWRITTEN_MEMORY = Rule(
    "unwritten-memory",
    summary="The result of torch.empty, of one of its relatives or of to_empty() is used before it is written.",
    explanation="Such memory holds whatever lay there, often zeros in a short test and NaN in a long job. Programs "
    "that only want a shape or a timing get away with it, so this is a strict rule.",
    remedy="write it first, or start from torch.zeros",
    strict=True,
    on_switch=_forget_devices,
)


@UNWRITTEN_MEMORY.after(*aten(fresh_memory.NEWER_FACTORIES), raw_args=True)
@UNWRITTEN_MEMORY.after(*aten(fresh_memory.FACTORIES), raw_args=True)
def watch_result(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    with torch_function_disabled():
        # On a device, extensions fill such tensors all the time, and nothing could confirm that they had not.
        if (tensor := _made_by(args, kwargs, result)) is not None and tensor.is_cpu:
            _watch(tensor)


# Memory is stamped where it is made, not when to_empty() ends: by then a module's own _apply may have filled it.
@UNWRITTEN_PARAMETER.after(*aten("empty_like"), when=nonempty(_emptying))
@UNWRITTEN_MEMORY.after(*aten("empty_like"), when=nonempty(_emptying))
def watch_emptied(call: Call, result: Any, /) -> None:
    made = _emptying.get(threading.get_ident())
    if made is not None and (tensor := _made_by(call.args, call.kwargs, result)) is not None:
        _watch(tensor)
        made.append(tensor.untyped_storage())


@UNWRITTEN_PARAMETER.before("torch.nn.Module.to_empty")
@UNWRITTEN_MEMORY.before("torch.nn.Module.to_empty")
def name_emptied(module: nn.Module, /, *_: Any, **__: Any) -> Followup | None:
    thread = threading.get_ident()
    if _emptying.get(thread) is not None:
        return None
    made: list[UntypedStorage] = []

    def finish(_: object) -> None:
        _emptying.discard(thread)
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            found = _find(fresh_memory.local_part(tensor))
            if found is not None and (origin := found[1].origin).name is None:
                origin.name = f"{type(module).__name__}.{name}"
        for storage in made:
            if (note := _fresh.get(storage)) is not None and note.origin.name is None:
                _fresh.discard(storage)

    _emptying[thread] = made
    return Followup(after=finish, failed=finish)


def _made_by(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Tensor | None:
    if not isinstance(result, Tensor) or kwargs.get("out") is not None or not fresh_memory.is_left_undefined():
        return None
    model = args[0] if args else kwargs.get("input")
    if isinstance(model, Tensor) and fresh_memory.local_part(model) is None:
        return None
    tensor = fresh_memory.local_part(result)
    storage = storage_of(tensor)
    return tensor if storage is not None and storage.nbytes() > 0 else None


def _watch(tensor: Tensor) -> None:
    storage, stamp = tensor.untyped_storage(), None
    if _fresh.get(storage) is not None:
        return
    if tensor.is_cpu:
        if (stamp := stamp_for(tensor, storage)) is None:
            return
        stamp.put_on(storage)
    _fresh.put(storage, _Note(_Origin(causes.now()), stamp))


@UNWRITTEN_PARAMETER.before(*aten(fresh_memory.FILLERS), when=watched(_fresh.addresses, "self"), raw_args=True)
@UNWRITTEN_MEMORY.before(*aten(fresh_memory.FILLERS), when=watched(_fresh.addresses, "self"), raw_args=True)
def note_filling(args: tuple[Any, ...], kwargs: dict[str, Any], _: None) -> None:
    with torch_function_disabled():
        _release(args[0] if args else kwargs.get("input", kwargs.get("self")))


@UNWRITTEN_PARAMETER.before(EVERY_OPERATOR, when=watched(_fresh.addresses), cache_by_signature=True)
def check_parameters(call: Call, /) -> Any:
    return PASS_UNCACHED if UNWRITTEN_MEMORY.is_on() and not _only_fills(call) else check_use(call)


@UNWRITTEN_MEMORY.before(EVERY_OPERATOR, when=watched(_fresh.addresses), cache_by_signature=True)
def check_use(call: Call, /) -> Any:
    if _only_fills(call):
        return None  # remembered, so that note_filling alone runs from now on
    followup = None
    if fresh_memory.only_carries(call.operator, call.arguments):
        followup = _follow_copy(call)
    else:
        _report_use(call)
    for tensor in call.writes:
        _release(tensor)
    return followup or PASS_UNCACHED


def _only_fills(call: Call) -> bool:
    return call.operator.removeprefix("aten::") in fresh_memory.FILLERS.split() and len(call.tensors()) == 1


_POINTER_LEAVES = (*entry_points.POINTER_USERS, *entry_points.DLPACK_EXPORTS)
_IS_UNSTAMPED = watched(_fresh.addresses, "owner") & on_device("owner")


@UNWRITTEN_PARAMETER.before(*_POINTER_LEAVES, when=_IS_UNSTAMPED)
@UNWRITTEN_MEMORY.before(*_POINTER_LEAVES, when=_IS_UNSTAMPED)
def lose_track(owner: Any, /, *_: Any, **__: Any) -> None:
    storage = owner if isinstance(owner, UntypedStorage) else storage_of(owner)
    if storage is not None and storage.device.type != "cpu":
        _fresh.discard(storage)


def _report_use(call: Call) -> None:
    ignored = tensors_in([fresh_memory.ignored_operand(call.operator, call.arguments)])
    used = [tensor for tensor in call.reads if _find(tensor) and not any(tensor is each for each in ignored)]
    if not used or fresh_memory.is_being_printed():
        return
    origins = [note.origin for each in used if (note := _note_if_unwritten(each)) and _is_sure(call, each, note)]
    if origins:
        names = dict.fromkeys(origin.name for origin in origins if origin.name is not None)
        message = f"nothing has written {' or '.join(names) or 'an operand'} since it was made empty"
        cause = places.format_location(*origins[0].moment)
        if UNWRITTEN_MEMORY.is_on():
            UNWRITTEN_MEMORY.report(message, cause=cause, remedy=UNWRITTEN_PARAMETER.remedy if names else None)
        else:
            UNWRITTEN_PARAMETER.notice(message, cause=cause)
    for origin in origins:
        origin.is_told = True
    for tensor in used:
        _release(tensor)


def _is_sure(call: Call, tensor: Tensor, note: _Note) -> bool:
    """A parameter is loaded whole. Other memory may be an extension's scratch, or have been filled unseen in part."""
    if note.origin.name is not None:
        return True
    if note.stamp is None or not UNWRITTEN_MEMORY.is_on() or not call.operator.startswith("aten::"):
        return False
    picks_elements = call.is_selective and not call.writes
    return note.stamp.is_whole or (note.stamp.reaches(tensor) and not picks_elements)


def _follow_copy(call: Call) -> Followup | None:
    """A cast of an empty module is as empty as the module was."""
    name = call.operator.removeprefix("aten::")
    source = call["src"] if name == "copy_" else call["self"] if name in fresh_memory.CASTS.split() else None
    if not isinstance(source, Tensor) or (note := _note_if_unwritten(source)) is None:
        return None
    origin = note.origin

    def watch_copy(copy: Any) -> None:
        storage = storage_of(copy)
        if storage is None or _fresh.get(storage) is not None:
            return
        if not copy.is_cpu:
            if origin.name is not None:
                _fresh.put(storage, _Note(origin, None))
        elif (stamp := stamp_for(copy, storage)) is not None and stamp.is_on(storage):
            _fresh.put(storage, _Note(origin, stamp))

    return Followup(after=watch_copy)


def _note_if_unwritten(tensor: Tensor) -> _Note | None:
    if (found := _find(tensor)) is None:
        return None
    storage, (origin, stamp) = found
    with tolerating(RuntimeError):  # the storage has been marked as freed
        is_intact = not fresh_memory.has_been_versioned(tensor) if stamp is None else stamp.is_on(storage)
        if is_intact and not origin.is_told:
            return found[1]
    _fresh.discard(storage)
    return None


def _find(tensor: Any) -> tuple[UntypedStorage, _Note] | None:
    storage = storage_of(tensor)
    return None if storage is None or (note := _fresh.get(storage)) is None else (storage, note)


def _release(tensor: Any) -> None:
    if (storage := storage_of(tensor)) is not None:
        _fresh.discard(storage)
