"""A storage has been resized to less than its tensors need.

Sharded training frees storages in every step while their views live, so the objection comes at the use.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking import access, causes
from safetensorops._checking.geometry import bytes_needed
from safetensorops._checking.rule import Followup, Rule
from safetensorops._checking.watchlist import Watchlist
from safetensorops._compat import autograd, catalog, sharding, storage_flags, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import places
from safetensorops._guards.memory.resizing import STORAGE_RESIZE, predicted_shapes
from safetensorops._hooks.triggers import OVERRUNS, SHRINKS_STORAGE, nonempty, unwatched, watched


@dataclass(slots=True)
class _Shrunk:
    full_size: int
    moment: causes.Moment
    times: int = 1

    @property
    def place(self) -> str | None:
        return places.spell(*self.moment)


_shrunk: Watchlist[_Shrunk] = Watchlist(on_death=storage_flags.forget)
_touches_shrunk = watched(_shrunk.addresses)

# Finding the user's line at each of FSDP's frees would slow its steps, so after a few the cause is FSDP's own line.
_freed_by_routine: Watchlist[None] = Watchlist()
_TIMES_UNTIL_ROUTINE = 4

_REMEDY = "regrow the storage to its full size, in bytes, and refill it before the tensor is used"

FREED_STORAGE = Rule(
    "freed-storage",
    summary="A tensor is used after its storage was freed, or was left too short for it.",
    explanation="Resizing a storage does not change its tensors. After resize_(0), or a resize_ that was given "
    "elements instead of bytes, they keep their shapes and read or write beyond their memory, and a "
    "checkpoint of them lacks the data. Metadata, views and regrowth stay allowed.",
    remedy=_REMEDY,
)


def _lift_all_marks(is_on: bool) -> None:
    if not is_on:
        for address, _ in _shrunk.items():
            storage_flags.unmark(address)


FREED_STORAGE_DEEP = Rule(
    "freed-storage-deep",
    summary="A freed storage is reached from backward, or from another caller that Python cannot see.",
    explanation="This rule walks the graph before each backward to look at saved tensors as they are needed, "
    "and marks freed storages so that torch itself raises when torch.ops, TorchScript or C++ touches them.",
    remedy=_REMEDY,
    strict=True,
    unsupported=storages.without_lasting_objects,
    on_switch=_lift_all_marks,
)


# Keeping track of sizes


@FREED_STORAGE.before(STORAGE_RESIZE, when=SHRINKS_STORAGE & unwatched(_freed_by_routine.addresses, 0), bare=True)
def watch_shrinking(args: tuple[Any, ...], _: Any, __: None) -> None:
    storage, nbytes = args[0], args[-1]
    if not (isinstance(nbytes, int) and 0 <= nbytes < (former := storage.nbytes())):
        return
    if (note := _shrunk.get(storage)) is None:
        if storage.device.type != "meta":
            _shrunk.put(storage, _Shrunk(former, causes.now()))
        return
    note.full_size, note.moment, note.times = max(former, note.full_size), causes.now(), note.times + 1
    if note.times == _TIMES_UNTIL_ROUTINE and (moment := sharding.moment_in_fsdp()) is not None:
        note.moment = moment
        _freed_by_routine.put(storage, None)


def _forget(storage: UntypedStorage) -> None:
    _freed_by_routine.discard(storage)
    _shrunk.discard(storage)


# The default tier keeps its note, which costs less than running Python at each regrowth and the next free.
@FREED_STORAGE_DEEP.after(STORAGE_RESIZE, when=watched(_shrunk.addresses, 0))
def forget_regrown(_: Any, storage: UntypedStorage, nbytes: Any, /) -> None:
    note = _shrunk.get(storage)
    if note is not None and storage.nbytes() >= note.full_size:
        _forget(storage)


def _shortage(tensor: Tensor) -> tuple[str, str | None] | None:
    """What is wrong with the tensor, and the place where its storage shrank."""
    storage = storage_of(tensor)
    note = None if storage is None else _shrunk.get(storage)
    if storage is None or note is None:
        return None
    needed, nbytes = bytes_needed(tensor), storage.nbytes()
    if needed > nbytes:
        state = "has been freed" if nbytes == 0 else f"has been resized to {nbytes} bytes"
        return f"a tensor of size {tuple(tensor.shape)} needs {needed} bytes, but its storage {state}", note.place
    if nbytes >= note.full_size or storages.tensor_count(storage) == 1:  # regrown, or trimmed to its one tensor
        storage_flags.unmark(storages.address(storage))
        _forget(storage)
    return None


def _check(rule: Rule, tensors: Iterable[Tensor]) -> None:
    shortage = next(filter(None, map(_shortage, tensors)), None)
    if shortage is not None:
        rule.report(shortage[0], cause=shortage[1])


# Uses that Python can see


@FREED_STORAGE.before(*catalog.OPERATIONS, when=_touches_shrunk & OVERRUNS)
def check_operands(*args: Any, **kwargs: Any) -> None:
    if not any([*map(_shortage, access.tensors_in([*args, *kwargs.values()]))]):
        return
    used = access.reads(args, kwargs) + access.writes(args, kwargs)
    outs = access.tensors_in([kwargs.get("out")])
    if any(map(_shortage, outs)) and (shapes := predicted_shapes(args, kwargs)) is not None:
        regrown = {id(out) for out, shape in zip(outs, shapes, strict=True) if out.shape != shape}
        regrown -= set(map(id, access.inputs(args, kwargs)))
        used = [tensor for tensor in used if id(tensor) not in regrown]
    _check(FREED_STORAGE, used)


@FREED_STORAGE.before(*catalog.EXPORTS, when=watched(_shrunk.addresses, 0) & OVERRUNS)
def check_export(tensor: Tensor, /, *_: Any, **__: Any) -> None:
    _check(FREED_STORAGE, [tensor])


@FREED_STORAGE.before(*catalog.SAVE, when=nonempty(_shrunk.addresses))
def check_checkpoint(obj: Any, *_: Any, **__: Any) -> None:
    # Pickling would object too, but only once the previous checkpoint had been truncated.
    if FREED_STORAGE.refuses():
        _check(FREED_STORAGE, access.tensors_within(obj))


# Uses that it cannot


@FREED_STORAGE_DEEP.before(autograd.RUN_BACKWARD, when=nonempty(_shrunk.addresses))
def check_during_backward(_: Any, tensors: Any, *__: Any, **___: Any) -> Followup:
    check = FREED_STORAGE_DEEP.deferred(lambda node: _check(FREED_STORAGE_DEEP, autograd.saved_by(node)))
    remove_hooks = autograd.before_nodes(filter(autograd.saved_by, autograd.nodes_behind(tensors)), check)
    return Followup(after=remove_hooks, failed=remove_hooks)


@FREED_STORAGE_DEEP.before(
    *catalog.EVERYTHING, *catalog.STORAGE_METHODS, *catalog.COMPILED_RESIZES, when=_touches_shrunk
)
def lift_marks_for_harmless_call(*args: Any, **kwargs: Any) -> Followup:
    """A mark would also stop data_ptr(), set_, regrowth and the use of empty views, all of which are sound."""
    operands = access.tensors_in([*args, *kwargs.values()])
    needs_data = catalog.touches_data(_hooks.current_operation() or "") and any(
        map(_shortage, access.inputs(args, kwargs))
    )
    found = [storage_of(tensor) for tensor in operands] + [storages.untyped(value) for value in args]
    involved = [storage for storage in found if storage is not None and _shrunk.get(storage) is not None]
    if not needs_data:
        for storage in involved:
            storage_flags.unmark(storages.address(storage))

    def mark_again(_: object) -> None:
        for storage in involved:
            _mark_if_freed(storage)

    return Followup(after=mark_again, failed=mark_again)


@FREED_STORAGE_DEEP.after(STORAGE_RESIZE)
def mark_freed(_: Any, storage: UntypedStorage, nbytes: Any, /) -> None:
    _mark_if_freed(storage)


def _mark_if_freed(storage: UntypedStorage) -> None:
    note = _shrunk.get(storage)
    if note is not None and storage.nbytes() == 0 and FREED_STORAGE_DEEP.refuses():
        storage_flags.mark(storages.address(storage), note.place)


@FREED_STORAGE_DEEP.failed(autograd.RUN_BACKWARD, *catalog.OPERATIONS, when=nonempty(_shrunk.addresses))
def explain_mark(error: BaseException, /, *_: Any, **__: Any) -> None:
    if storage_flags.is_mark_error(error):
        freed_at = {note.place for address, note in _shrunk.items() if storage_flags.is_marked(address)}
        FREED_STORAGE_DEEP.report("a freed storage was accessed", cause=freed_at.pop() if len(freed_at) == 1 else None)
