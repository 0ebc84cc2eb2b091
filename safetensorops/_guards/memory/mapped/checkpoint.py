"""A file is overwritten while tensors are mapped from it. Private mappings move; the file is never touched."""

from __future__ import annotations

import mmap
import os
import sys
import threading
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.rule import Rule
from safetensorops._guards.memory import lenders
from safetensorops._guards.memory.mapped import gate, owners, remapping, writers
from safetensorops._guards.memory.mapped.owners import Owner
from safetensorops._guards.memory.mapped.writers import Loss
from safetensorops._hooks import audit
from safetensorops._hooks.triggers import not_resizable
from safetensorops._memory import file_writers, pickling
from safetensorops._memory.access import TOUCH, Access, Kind
from safetensorops._memory.spans import Span, Spans
from safetensorops._system import mappings
from safetensorops._system.mappings import FileId, Mapping


def _listen(is_on: bool) -> None:
    audit.listen(_LISTENERS if is_on else ())


MAPPED_CHECKPOINT = Rule(
    "mapped-checkpoint",
    summary="A file is overwritten while tensors are mapped from it.",
    explanation="Saving over a checkpoint that was loaded with mmap=True truncates it under the loaded tensors. "
    "They take on the new contents, or crash the process when they are read. The guard first moves them to a "
    "temporary copy at the same addresses, and leaves the file to the program.",
    remedy="save under another name and os.replace() it, or load without mapping",
    needs=(owners.OWNERS, gate.GATE, lenders.LOANS),
    unneeded=lambda: "Windows does not let a mapped file be truncated" if sys.platform == "win32" else None,
    on_switch=_listen,
)


class _Fate(Enum):
    MOVED = auto()
    LOST = auto()
    """A private mapping that could not be moved, or was not to be."""
    FOLLOWING = auto()
    """A shared mapping, which means to show its file."""


@dataclass
class _Overwriting:
    loss: Loss
    cause: str | None
    thread: int
    is_told: bool = False

    def size_now(self) -> int | None:
        """None if the file is as it was, since the call has failed; or if its name now leads elsewhere."""
        before, now = self.loss.before, owners.status_of(self.loss.path)
        if now is None or FileId.of(now) != self.loss.file:
            return None
        is_changed = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
        return now.st_size if is_changed or not self.loss.is_truncation else None


class _Mark(NamedTuple):
    fate: _Fate
    owner: Owner
    mapping: Mapping
    overwriting: _Overwriting


# Old tensors that merely linger are no fault of the program, so the finding waits until one is used.
_marks: Spans[_Mark] = Spans()
_marks_until_pruning = 64


def _protect(loss: Loss) -> None:
    with gate.locked():
        hit = [(owner, part) for owner in owners.of(loss.file) for part in _parts_hit(owner, loss)]
        private = [(owner, part) for owner, part in hit if not part.is_shared]
        is_moved = bool(private) and MAPPED_CHECKPOINT.may_repair() and _move(private, loss)
        exposed = [part for _, part in hit if part.is_shared or not is_moved]
        if exposed and loss.is_truncation and _is_being_saved(exposed):
            MAPPED_CHECKPOINT.report(f"what is being saved is mapped from {loss.path!r} itself, and cannot be moved")
        overwriting = _Overwriting(loss, causes.here(), threading.get_ident())
        for owner, part in hit:
            fate = _Fate.FOLLOWING if part.is_shared else _Fate.MOVED if is_moved else _Fate.LOST
            _mark(_Mark(fate, owner, part, overwriting))


_LISTENERS = writers.listeners_for(MAPPED_CHECKPOINT, _protect)


def _parts_hit(owner: Owner, loss: Loss) -> list[Mapping]:
    """Each move of one owner's pages takes twice as many, so that small writes do not cut a mapping into shreds."""
    grain = mmap.PAGESIZE << owner.moves
    start, stop = loss.offsets.start // grain * grain, -(-loss.offsets.stop // grain) * grain
    stop = min(stop, mappings.whole_pages(loss.before.st_size))
    exact = [each.between(*map(each.address_of, (loss.offsets.start, loss.offsets.stop))) for each in owner.mappings]
    if not any(part and (loss.is_truncation or not part.is_shared) for part in exact):
        return []
    return [part for each in owner.mappings if (part := each.between(each.address_of(start), each.address_of(stop)))]


def _move(private: list[tuple[Owner, Mapping]], loss: Loss) -> bool:
    with gate.shut_on(part for _, part in private):
        held = {owner: owner.hold() for owner, _ in private}
        found = [part for owner, part in private if held[owner] is not None]
        spare = loss.before.st_size if loss.is_truncation else 0
        if found and not remapping.move(found, spare, beside=os.path.dirname(loss.path)):
            return False
    for owner, part in private:
        rests = (rest for each in owner.mappings for rest in _without(each, part))
        owner.mappings, owner.moves = [rest for rest in rests if rest is not None], owner.moves + 1
    return True


def _without(mapping: Mapping, part: Mapping) -> tuple[Mapping | None, Mapping | None]:
    return mapping.between(mapping.start, part.start), mapping.between(part.stop, mapping.stop)


def _is_being_saved(exposed: list[Mapping]) -> bool:
    starts = [tensor.data_ptr() for tensor in pickling.tensors_being_saved() if tensor.numel()]
    starts += file_writers.start_of_array_being_saved()
    return any(part.start <= start < part.stop for start in starts for part in exposed)


def _mark(mark: _Mark) -> None:
    global _marks_until_pruning
    start, stop = mark.mapping.start, mark.mapping.stop
    _marks.discard([each for each in _marks.meeting(start, stop) if each.note.mapping == mark.mapping])
    _marks.add(start, stop, mark)
    _marks_until_pruning -= 1
    if _marks_until_pruning < 0:
        _marks.discard([each for each in _marks if each.note.owner.hold() is None])
        _marks_until_pruning = 64 + sum(1 for _ in _marks)


@on_access(MAPPED_CHECKPOINT, TOUCH, lambda *arguments: not_resizable(*arguments) & _marks.touched(*arguments))
def check_uses(accesses: list[Access]) -> None:
    for access in accesses:
        region = access.addresses
        for span in list(_marks.meeting(region.start, region.stop)) if access.storage.device.type == "cpu" else ():
            if _is_settled(span, access, min(region.stop, span.stop)):
                _marks.discard([span])


def _is_settled(span: Span[_Mark], access: Access, stop: int) -> bool:
    """Make the finding that this use calls for. Returns whether later uses need no look."""
    fate, owner, mapping, overwriting = span.note
    if owner.hold() is None:
        return True
    path, size = overwriting.loss.path, overwriting.size_now()
    if size is None:
        return overwriting.thread == threading.get_ident()  # another thread may be just about to overwrite it
    if fate is _Fate.MOVED:
        _tell_of_move(overwriting)
        return True
    if mapping.offset_of(stop) > size and not access.is_selective:
        message = f"{access} is mapped from {path!r}, which has been cut to {size:,} bytes and no longer holds it"
        MAPPED_CHECKPOINT.report(message, cause=overwriting.cause)
        return False
    if fate is _Fate.LOST and access.kind is not Kind.WRITE:
        message = f"{path!r} was overwritten under {access}, of which no copy could be kept"
        MAPPED_CHECKPOINT.report(message, cause=overwriting.cause)
        return False
    return size >= min(mapping.offset_of(mapping.stop), overwriting.loss.before.st_size)


def _tell_of_move(overwriting: _Overwriting) -> None:
    if overwriting.is_told:
        return
    overwriting.is_told = True
    message = f"{overwriting.loss.path!r} was overwritten under tensors that are still in use"
    if others := ", ".join(map(str, mappings.other_processes_with(overwriting.loss.file))):
        message += f"; they keep their values here, but not in the other processes that map it (pid {others})"
        MAPPED_CHECKPOINT.notice(message, cause=overwriting.cause)
    else:
        MAPPED_CHECKPOINT.repaired(f"{message}; in this process they keep their values", cause=overwriting.cause)
