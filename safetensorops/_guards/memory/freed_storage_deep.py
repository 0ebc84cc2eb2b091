"""A freed storage is reached by a caller that no hook sees, so torch itself is made to object."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking.access import on_access
from safetensorops._checking.guards import EVERY_OPERATOR, Operator
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd, storage_flags, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.memory.freed_storage import (
    FREED_STORAGE,
    SHRINKING,
    SHRUNK,
    is_short,
    report_short,
    where_shrunk,
)
from safetensorops._hooks.triggers import READ, WRITTEN, nonempty, watched
from safetensorops._memory import entry_points
from safetensorops._memory.access import TOUCH, Access, Kind
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.call import Call, tensors_in
from safetensorops._operators.selectors import ANY_ARGUMENT

_marked: Watchlist[None] = Watchlist()
_unmarkable: Watchlist[None] = Watchlist()
"""Storages that have been left with some memory, of which some views are sound, or were freed under `warn` or `log`."""


def _lift_all_marks(is_on: bool) -> None:
    for storage in () if is_on else storage_flags.marked():
        _lift(storage)


FREED_STORAGE_DEEP = Rule(
    "freed-storage-deep",
    summary="A freed storage is reached from backward, or from another caller that Python cannot see.",
    explanation="This rule marks freed storages, so that torch itself raises when backward, vmap, TorchScript or C++ "
    "touches them. Where a storage cannot be marked, it looks at each tensor that backward is about to use.",
    remedy=FREED_STORAGE.remedy,
    strict=True,
    needs=(SHRINKING,),
    unsupported=storages.why_no_held_objects,  # a mark whose note is lost would never be lifted
    on_switch=_lift_all_marks,
)


def _lift(storage: UntypedStorage) -> None:
    storage_flags.unmark(storage)
    _marked.discard(storage)


def _mark_if_freed(storage: UntypedStorage) -> None:
    if storage in SHRUNK and storage.nbytes() == 0 and FREED_STORAGE_DEEP.refuses():
        _marked.put(storage, None)
        storage_flags.mark(storage, where_shrunk(storage))


@FREED_STORAGE_DEEP.before(entry_points.STORAGE_RESIZE)
def follow_resize(storage: UntypedStorage | None, nbytes: Any, /) -> None:
    if storage is not None:
        _hooks.on_call_exit(partial(_settle, storage, storage.nbytes()))
        _lift(storage)


@FREED_STORAGE_DEEP.before(Operator(entry_points.COMPILED_RESIZE))
def follow_compiled_resize(variable: Tensor, new_size: Any) -> None:
    follow_resize(storage_of(variable), new_size)


def _settle(storage: UntypedStorage, former_nbytes: int) -> None:
    _mark_if_freed(storage)
    if storage in SHRUNK and storage.nbytes() < former_nbytes and not storage_flags.is_marked(storage):
        _unmarkable.put(storage, None)


@FREED_STORAGE_DEEP.before(EVERY_OPERATOR, when=watched(_marked.addresses, ANY_ARGUMENT))
def lift_marks_unless_data_is_needed(call: Call, /) -> None:
    outs = set(map(id, call.outs)).difference(map(id, call.inputs))
    if not any(is_short(tensor) for tensor in call.tensors(READ, WRITTEN) if id(tensor) not in outs):
        values = [*call.args, *call.kwargs.values()]
        _lift_for_this_call([*map(storage_of, tensors_in(values)), *map(storages.untyped, values)])


@on_access(FREED_STORAGE_DEEP, TOUCH | Kind.MOVE | Kind.POINTER, partial(watched, _marked.addresses), operators=False)
def lift_marks_for_harmless_accesses(accesses: list[Access]) -> None:
    """A mark would also stop data_ptr(), sharing and the use of empty views, all of which are sound."""
    harmless = (each for each in accesses if each.kind not in TOUCH or each.tensor is None or not is_short(each.tensor))
    _lift_for_this_call(each.storage for each in harmless)


def _lift_for_this_call(found: Iterable[UntypedStorage | None]) -> None:
    for storage in found:
        if storage is not None and storage in _marked:
            _hooks.on_call_exit(partial(_mark_if_freed, storage))
            _lift(storage)


def _used_by(node: autograd.Node) -> list[Tensor]:
    """What it has saved, or the gradient that it adds to."""
    gradient = node.variable.grad if type(node).__name__ == "AccumulateGrad" else None
    return autograd.saved_by(node) if gradient is None else [gradient]


@FREED_STORAGE_DEEP.before(autograd.RUN_BACKWARD, when=nonempty(_unmarkable.addresses))
def check_during_backward(_: Any, tensors: Any, *__: Any, **___: Any) -> None:
    check = FREED_STORAGE_DEEP.as_callback(lambda node: report_short(FREED_STORAGE_DEEP, _used_by(node)))
    autograd.before_nodes(filter(_used_by, autograd.nodes_behind(tensors)), check, _hooks.on_call_exit)


@FREED_STORAGE_DEEP.failed(autograd.RUN_BACKWARD, when=nonempty(_marked.addresses))
def explain_mark_in_backward(error: BaseException, _: Any, tensors: Any, /, *__: Any, **___: Any) -> None:
    if storage_flags.is_mark_error(error):
        saved = (tensor for node in autograd.nodes_behind(tensors) for tensor in autograd.saved_by(node))
        report_short(FREED_STORAGE_DEEP, saved)
        explain_mark(error)


@FREED_STORAGE_DEEP.failed(EVERY_OPERATOR, when=nonempty(_marked.addresses))
def explain_mark(error: BaseException, /) -> None:
    if storage_flags.is_mark_error(error):
        places = set(map(where_shrunk, storage_flags.marked()))
        FREED_STORAGE_DEEP.report("a freed storage was accessed", cause=places.pop() if len(places) == 1 else None)
