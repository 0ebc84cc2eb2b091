"""A tensor is changed while another thread or process has yet to save it."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import parts, storages
from safetensorops._hooks import AddressSet
from safetensorops._hooks.triggers import has_other_threads, nonempty
from safetensorops._memory import entry_points, pickling
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.leases import Lease, Leases
from safetensorops._system import frames

CHANGED_WHILE_SAVED = Rule(
    "changed-while-saved",
    summary="A tensor is written while another thread is saving it.",
    explanation="A state_dict holds the live tensors, and torch.save reads them one by one. If training goes on "
    "meanwhile, the file holds some tensors from before a step and some from after it.",
    remedy="give the saving thread copies, as in {k: v.to('cpu', copy=True) for k, v in state.items()}",
)


class _Saver(NamedTuple):
    thread: int
    place: str | None


_leases: Leases[_Saver] = Leases()
_unsaved = AddressSet()
"""For each thread that is saving, the leases on each storage that it has yet to write out, by its memory's address."""


@CHANGED_WHILE_SAVED.before(*entry_points.SERIALIZERS, when=has_other_threads())
def lend_to_torch(obj: object, /, *_: Any, **__: Any) -> Followup | None:
    if threading.active_count() == 1 or (thread := threading.get_ident()) in _unsaved:
        return None
    saver, by_storage = _Saver(thread, causes.in_program()), dict[int, list[Lease[_Saver]]]()
    for part in (part for tensor in pickling.tensors_sure_to_be_pickled(obj) for part in parts.parts_of(tensor)):
        by_storage.setdefault(storages.start_of(part.untyped_storage()), []).extend(
            _leases.lend([part], saver, may_be_read=True)
        )
    _unsaved[thread] = by_storage

    def finish(_: object) -> None:
        _leases.end([lease for leases in by_storage.values() for lease in leases])
        _unsaved.discard(thread)

    return Followup(after=finish, failed=finish)


@CHANGED_WHILE_SAVED.before(entry_points.SAFETENSORS_WRITER)
def lend_to_safetensors(*_: Any, **__: Any) -> Followup | None:
    """Some releases pass it copies, and the others pointers to the caller's tensors."""
    caller = frames.of_hooked_call()
    reads_in_place = caller is not None and "_flatten_as_ptr" in caller.f_code.co_names
    return lend_to_torch(caller.f_locals.get("tensors")) if caller is not None and reads_in_place else None


@CHANGED_WHILE_SAVED.after(entry_points.WRITE_RECORD, when=nonempty(_unsaved))
def release_what_is_written(_: Any, _writer: Any, _name: str = "", data: Any = None, *__: Any, **___: Any) -> None:
    start = data if (storage := storages.untyped(data)) is None else storages.start_of(storage)
    if isinstance(start, int):  # torch 2.0 passes the address itself
        _leases.end((_unsaved.get(threading.get_ident()) or {}).pop(start, []))


@on_access(CHANGED_WHILE_SAVED, Kind.WRITE, _leases.may_be_broken)
def check_writes(writes: list[Access]) -> None:
    for saver, write in _leases.broken_by(writes):
        if saver.thread != threading.get_ident():
            CHANGED_WHILE_SAVED.flag(f"{write} is written while another thread is saving it", cause=saver.place)
            return
