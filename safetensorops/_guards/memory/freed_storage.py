"""A storage has been resized to less than its tensors need.

Sharded training frees storages in every step while their views live, so the objection comes at the use. A storage is
watched from the first time that it shrinks, and each use of it is then compared with its present size.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.guards import Operator
from safetensorops._checking.rule import Rule, Tracker
from safetensorops._checking.scripts import follow_into_scripts
from safetensorops._compat import storages
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.memory.reallocation import predicted_shapes
from safetensorops._hooks.triggers import Trigger, nonempty, overruns, shrinks, watched
from safetensorops._memory import entry_points, pickling
from safetensorops._memory.access import TOUCH, Access, Kind
from safetensorops._memory.geometry import bytes_needed
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.integers import as_integer
from safetensorops._operators.selectors import Argument

SHRINKING = Tracker("shrinking")

FREED_STORAGE = Rule(
    "freed-storage",
    summary="A tensor is used after its storage was freed, or was left too short for it.",
    explanation="Resizing a storage does not change its tensors. After resize_(0), or a resize_ that was given "
    "elements instead of bytes, they keep their shapes and read or write beyond their memory, and a "
    "checkpoint of them lacks the data. Metadata, views and regrowth stay allowed.",
    remedy="regrow the storage to its full size, in bytes, and refill it before the tensor is used",
    needs=(SHRINKING,),
)

SHRUNK: Watchlist[str | None] = Watchlist(objects_last=storages.OBJECTS_ARE_HELD)
"""Each storage that has ever shrunk, with the line at which it first did."""


# Only the first time runs Python. The core notes the line of each later one.
SHRINKING.notes(
    entry_points.STORAGE_RESIZE,
    by=causes.note_origin,
    when=shrinks("storage", "nbytes"),
    signature=("storage", "nbytes"),
)


@SHRINKING.before(Operator(entry_points.COMPILED_RESIZE), when=~watched(SHRUNK.addresses, "variable"))
def watch_compiled(variable: Tensor, new_size: Any) -> None:
    _watch(storage_of(variable), new_size)


@SHRINKING.before(
    entry_points.STORAGE_RESIZE, when=shrinks("storage", "nbytes") & ~watched(SHRUNK.addresses, "storage")
)
def _watch(storage: UntypedStorage | None, nbytes: Any, /) -> None:
    asked = as_integer(nbytes)
    if storage is not None and asked is not None and 0 <= asked < storage.nbytes() and storage.device.type != "meta":
        SHRUNK.put(storage, causes.here())


def _may_be_short(*arguments: Argument) -> Trigger:
    return watched(SHRUNK.addresses, *arguments) & overruns(*arguments)


follow_into_scripts(FREED_STORAGE, _may_be_short())


def where_shrunk(storage: UntypedStorage) -> str | None:
    return causes.where_made(storage) or SHRUNK.get(storage)


def is_short(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and storage in SHRUNK and bytes_needed(tensor) > storage.nbytes()


def report_short(rule: Rule, tensors: Iterable[Tensor]) -> None:
    if (tensor := next(filter(is_short, tensors), None)) is not None:
        storage = tensor.untyped_storage()
        state = f"has been resized to {storage.nbytes()} bytes" if storage.nbytes() else "has been freed"
        rule.report(
            f"a tensor of size {tuple(tensor.shape)} needs {bytes_needed(tensor)} bytes, but its storage {state}",
            cause=where_shrunk(storage),
        )


@on_access(FREED_STORAGE, TOUCH, _may_be_short)
def check_accesses(accesses: list[Access]) -> None:
    call, regrown = accesses[0].call, set()  # torch gives new memory to an `out` whose shape it changes
    if call is not None and any(map(is_short, call.outs)) and (shapes := predicted_shapes(call)) is not None:
        regrown = {id(out) for out, shape in zip(call.outs, shapes, strict=True) if out.shape != shape}
    needed = (each.tensor for each in accesses if each.kind is not Kind.WRITE or id(each.tensor) not in regrown)
    report_short(FREED_STORAGE, (tensor for tensor in needed if tensor is not None))


@FREED_STORAGE.before(entry_points.SAVE, when=nonempty(SHRUNK.addresses))
def check_checkpoint(*_: Any, **__: Any) -> None:
    # Pickling would object too, but only once the previous checkpoint had been truncated.
    if FREED_STORAGE.refuses():
        report_short(FREED_STORAGE, pickling.tensors_being_saved())
