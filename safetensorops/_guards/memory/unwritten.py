"""Memory is used that nobody has written."""

from __future__ import annotations

from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from safetensorops._checking import causes
from safetensorops._checking.guards import EVERY_OPERATOR, aten
from safetensorops._checking.modules import Census
from safetensorops._checking.rule import PASS_UNCACHED, Followup, Rule
from safetensorops._compat.switches import no_modes_no_grad, torch_function_disabled
from safetensorops._compat.tensors import base_of, storage_of, version_of
from safetensorops._findings import places
from safetensorops._guards.memory import fresh_storages
from safetensorops._guards.memory.fresh_storages import FRESH_STORAGES, WATCHED, Maker, Note, Origin
from safetensorops._hooks.training import storage_key
from safetensorops._hooks.triggers import watched
from safetensorops._memory.geometry import is_in_memory
from safetensorops._memory.regions import Region
from safetensorops._operators import fresh_memory
from safetensorops._operators.call import Call, tensors_in

UNWRITTEN_PARAMETER = Rule(
    "unwritten-parameter",
    summary="A parameter or buffer is used that was made without values, and that nothing has written.",
    explanation="torch.empty, torch.Tensor(n, m), to_empty() and loaders such as from_pretrained give a module memory "
    "without values. A weight that no initialiser covers, a layer or a row that the checkpoint lacks, or a buffer that "
    "is not persistent, then computes with whatever lay there. People do time models with such weights, so this makes "
    "a finding and never raises.",
    remedy="load or initialise it first; load_state_dict() skips buffers that are not persistent",
    needs=(FRESH_STORAGES,),
)

UNWRITTEN_MEMORY = Rule(
    "unwritten-memory",
    summary="The result of torch.empty, of one of its relatives or of to_empty() is used before it is written.",
    explanation="Such memory holds whatever lay there, often zeros in a short test and NaN in a long job. Programs "
    "that only want a shape or a timing get away with it, so this is a strict rule.",
    remedy="write it first, or start from torch.zeros",
    strict=True,
    needs=(FRESH_STORAGES,),
)

_MOST_READS = 16
"""Of the written part of a tensor. After so many, the rest is taken for padding."""
_MOST_ROWS = 256


@UNWRITTEN_MEMORY.after(*aten(fresh_memory.NEWER_FACTORIES), raw_args=True)
@UNWRITTEN_MEMORY.after(*aten(fresh_memory.FACTORIES), raw_args=True)
def watch_result(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    with torch_function_disabled():
        # On a device, extensions fill such tensors all the time, and nothing could confirm that they had not.
        tensor = fresh_storages.made_by(args, kwargs, result) if getattr(result, "is_cpu", False) else None
        if tensor is not None and tensor.untyped_storage() not in WATCHED:
            fresh_storages.watch(tensor, Origin(Maker.OTHER, causes.now()))


@UNWRITTEN_PARAMETER.before(EVERY_OPERATOR, when=watched(WATCHED.addresses), cache_by_signature=True)
def check_parameters(call: Call, /) -> Any:
    return PASS_UNCACHED if UNWRITTEN_MEMORY.is_on() and not _only_fills(call) else check_use(call)


@UNWRITTEN_MEMORY.before(EVERY_OPERATOR, when=watched(WATCHED.addresses), cache_by_signature=True)
def check_use(call: Call, /) -> Any:
    if _only_fills(call):
        return None  # remembered, so that the tracker alone runs from now on
    if not fresh_memory.only_carries(call.operator, call.arguments):
        _report_use(call)
    elif (source := _unwritten_source(call)) is not None:
        return Followup(after=partial(_watch_copy, source))
    return PASS_UNCACHED


def _only_fills(call: Call) -> bool:
    return fresh_memory.is_filler(call.operator) and len(call.tensors()) == 1


def _unwritten_source(call: Call) -> Note | None:
    name = call.operator.removeprefix("aten::")
    source = call["src"] if name == "copy_" else call["self"] if name in fresh_memory.CASTS.split() else None
    note = fresh_storages.note_if_unchanged(source) if isinstance(source, Tensor) else None
    return None if note is None or note.written else note


def _watch_copy(source: Note, copy: Any) -> None:
    """A cast of an empty module is as empty as the module was."""
    storage = storage_of(copy)
    if storage is None or storage in WATCHED or not (copy.numel() and fresh_storages.is_whole(copy)):
        return
    if copy.is_cpu or source.origin.maker is not Maker.OTHER:
        fresh_storages.watch(copy, source.origin, max(source.version, version_of(copy)))


def _report_use(call: Call) -> None:
    ignored = tensors_in(fresh_memory.ignored_operands(call.operator, call.arguments))
    used = [each for each in call.reads if fresh_storages.note_of(each) and not any(each is it for it in ignored)]
    if not used or fresh_memory.is_used_only_for_show():
        return
    notes = [(each, note) for each in used if (note := fresh_storages.note_if_unchanged(each)) is not None]
    if not call.writes and fresh_memory.is_in_initialiser():  # it may want a shape, as in `ones_like(weight + offset)`
        notes = [(tensor, note) for tensor, note in notes if note.origin.maker is Maker.OTHER]
    suspects = [(tensor, note) for tensor, note in notes if _reads_unwritten_part(call, tensor, note)]
    _name_members(suspects)
    if faults := [note for _, note in suspects if _is_sure(call, note)]:
        _tell(faults)
    for tensor, note in notes:
        note.reads_seen += 1
        if not note.written or note.reads_seen == _MOST_READS or any(note is each for _, each in suspects):
            fresh_storages.release(tensor.untyped_storage())


def _tell(faults: list[Note]) -> None:
    names = dict.fromkeys(
        f"a part of {note.origin.name or 'an operand'}" if note.written else note.origin.name or "an operand"
        for note in faults
    )
    message = f"nothing has written {' or '.join(names)} since it was made empty"
    cause = places.format_location(*faults[0].origin.location)
    if UNWRITTEN_MEMORY.is_on():
        is_member = any(note.origin.name for note in faults)
        UNWRITTEN_MEMORY.report(message, cause=cause, remedy=UNWRITTEN_PARAMETER.remedy if is_member else None)
    else:
        UNWRITTEN_PARAMETER.notice(message, cause=cause)
    for note in faults:
        fresh_storages.convict(note.origin)


def _reads_unwritten_part(call: Call, tensor: Tensor, note: Note) -> bool:
    if not note.written:
        return True
    if call.operator == "aten::embedding" and tensor is call["weight"]:
        return any(_is_unwritten(row, note) for row in _rows_looked_up(tensor, call["indices"]))
    if call.is_selective or call.writes:  # an optimizer updates the padding of a table too, and nobody minds
        return False
    return fresh_storages.is_whole(tensor) or _is_unwritten(Region.of(tensor), note)


def _is_unwritten(region: Region, note: Note) -> bool:
    return all(region.overlaps_if_known(each) is False for each in note.written)


def _rows_looked_up(table: Tensor, indices: Any) -> list[Region]:
    """The first and the last few, since rows are added at the ends. None on a device, which is never waited for."""
    if not (is_in_memory(indices) and indices.is_cpu and table.dim() == 2) or indices.is_floating_point():
        return []
    with no_modes_no_grad():
        rows = indices.unique().tolist()
        return [Region.of(table[row]) for row in rows[:_MOST_ROWS] + rows[-_MOST_ROWS:] if 0 <= row < len(table)]


def _name_members(suspects: list[tuple[Tensor, Note]]) -> None:
    """Find out which of the tensors that a constructor or a loader has made have become parameters or buffers."""
    unnamed = {
        storage_key(tensor): (tensor, note.origin)
        for tensor, note in suspects
        if note.origin.maker is Maker.MODEL_CODE and note.origin.name is None
    }
    if not unnamed:
        return
    census = Census()
    for module, name, member in chain(census.parameters(), census.buffers()):
        if (found := unnamed.pop(storage_key(fresh_memory.local_part(member)), None)) is not None:
            found[1].name, found[1].is_parameter = census.name_of(module, name), isinstance(member, nn.Parameter)
    for tensor, origin in unnamed.values():
        if isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter):
            origin.name, origin.is_parameter = f"a Parameter of size {tuple(tensor.shape)}", True
        else:
            fresh_storages.acquit(origin)


def _is_sure(call: Call, note: Note) -> bool:
    """What is no parameter may be a cache that is read under a mask, or the scratch memory of an extension."""
    origin = note.origin
    if origin.is_parameter:
        return True
    if note.written:
        return UNWRITTEN_MEMORY.is_on() and origin.name is None and call.operator in fresh_memory.REDUCTIONS
    if origin.maker is Maker.TO_EMPTY or not call.operator.startswith("aten::"):
        return origin.maker is Maker.TO_EMPTY
    is_on_host = note.state[1] is not None
    return origin.name is not None or (UNWRITTEN_MEMORY.is_on() and is_on_host)
