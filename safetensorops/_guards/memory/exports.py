"""Memory is moved or freed while a NumPy view or a DLPack export still points at it."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.guards import EVERY_OPERATOR, aten
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import autograd, storages
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_functional, storage_of
from safetensorops._guards.memory.reallocation import forbid_growth
from safetensorops._hooks.core import log_base
from safetensorops._hooks.triggers import OUT, has_no_memory, not_resizable, watched
from safetensorops._memory import entry_points
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.call import Call

LIVE_EXPORT = Rule(
    "live-export",
    summary="Memory would move or be freed under a NumPy view or a DLPack export.",
    explanation="An export holds an address. A DLPack export does not stop resize_, set_ or `.data =` from "
    "freeing the memory there, and neither kind stops share_memory_() or a multiprocessing queue. The guard "
    "exports an alias that keeps the storage, refuses to reallocate it, and keeps the old block when it is shared.",
    remedy="drop the export first, or export a clone()",
    unsupported=storages.why_no_lasting_objects,
)

FUNCTIONAL_NUMPY = Rule(
    "functional-numpy",
    summary=".numpy() is called under functionalization.",
    explanation="Inside torch.func.functionalize a tensor is a wrapper without memory, and .numpy() returns an "
    "uninitialised array.",
    remedy="convert to NumPy outside the functionalized function",
)


class _Export(NamedTuple):
    """It is known by an alias of the tensor that only the export holds."""

    alias: weakref.ref[Tensor]
    place: str | None
    source: int = 0
    """The identity of the tensor that a DLPack capsule would have held, on plain torch."""


_exported: Watchlist[list[_Export]] = Watchlist()
_array_aliases: list[weakref.ref[Tensor]] = []
"""Those that torch has given to NumPy arrays. They are sorted by storage only when one is about to be shared."""


def _track(alias: Tensor, place: str | None, source: int = 0) -> None:
    storage = alias.untyped_storage()
    if (exports := _exported.get(storage)) is None:
        _exported.put(storage, exports := [])
    if len(exports).bit_count() == 1:
        exports[:] = [export for export in exports if export.alias() is not None]
    exports.append(_Export(weakref.ref(alias), place, source))


def _live_exports(storage: UntypedStorage) -> list[_Export]:
    exports = _exported.get(storage) if storage.nbytes() else None
    live = [export for export in exports or () if export.alias() is not None]
    if exports and not live:
        _exported.discard(storage)
    return live


@LIVE_EXPORT.before(*entry_points.DLPACK_EXPORTS)
def export_alias(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Followup | None:
    """The capsule keeps a tensor alive, but that tensor can be pointed at other memory."""
    if storage_of(tensor) is None:
        return None
    with no_modes_no_grad():
        alias = tensor.detach()
    _track(alias, causes.here(), autograd.identity(tensor))
    return Followup(args=(alias, *args))


# numpy() also makes the storage fixed in size for good, so that only sharing can move it.
LIVE_EXPORT.notes(entry_points.NUMPY, by=partial(log_base, _array_aliases))


@on_access(LIVE_EXPORT, Kind.MOVE, partial(watched, _exported.addresses))
def check_reallocation(moves: list[Access]) -> None:
    for move in moves:
        if move.new_nbytes is not None and move.storage.resizable() and _live_exports(move.storage):
            _report(move.storage, f"reallocating {move.storage.nbytes()} bytes as {move.new_nbytes}")


@LIVE_EXPORT.before(EVERY_OPERATOR, when=watched(_exported.addresses, OUT))
def check_out(call: Call, /) -> Followup | None:
    if not LIVE_EXPORT.refuses():
        exported = [
            (each, each.nbytes()) for each in map(storage_of, call.outs) if each is not None and _live_exports(each)
        ]
        return Followup(after=partial(_report_growth, exported))
    return forbid_growth(
        call.outs,
        lambda storage: bool(_live_exports(storage)),
        lambda storage: _report(storage, f"growing the {storage.nbytes()} bytes of out="),
    )


def _report_growth(exported: list[tuple[UntypedStorage, int]], _: object) -> None:
    for storage, nbytes in exported:
        if storage.nbytes() != nbytes:
            _report(storage, f"growing the {nbytes} bytes of out=")


@LIVE_EXPORT.before(entry_points.SET_DATA, *aten("set_"), when=watched(_exported.addresses, "self"))
def let_go_without_repairs(self: Tensor, *_: Any, **__: Any) -> Followup | None:
    """On plain torch an export holds the tensor, and so loses its memory when that tensor is pointed elsewhere."""
    if LIVE_EXPORT.may_repair() or (storage := storage_of(self)) is None:
        return None
    own = [each.alias() for each in _live_exports(storage) if each.source == autograd.identity(self)]
    if own and storages.tensor_count(storage) == len(own) + 1:
        _report(storage, "pointing the tensor elsewhere")

    def follow(_: object) -> None:
        with no_modes_no_grad():
            for alias in (alias for alias in own if alias is not None):
                alias.data = self.detach()

    return Followup(after=follow)


def _report(storage: UntypedStorage, action: str) -> None:
    places = [export.place for export in _live_exports(storage)]
    LIVE_EXPORT.report(f"{action} would free memory that an export still uses", cause=next(filter(None, places), None))


@LIVE_EXPORT.before(*entry_points.SHARING, when=watched(_exported.addresses, "storage") | not_resizable("storage"))
def keep_block_when_shared(storage: UntypedStorage, /, *_: Any) -> None:
    while _array_aliases:
        if storage_of(alias := _array_aliases.pop()()) is not None:
            _track(alias, None)  # type: ignore[arg-type]
    exports = _live_exports(storage)
    if not exports or storages.is_shared_host_memory(storage):
        return
    old_block = storages.move_to_copy(storage) if LIVE_EXPORT.may_repair() else None
    if old_block is None:
        _report(storage, "moving to shared memory")
        return
    for alias in filter(lambda alias: alias is not None, (export.alias() for export in exports)):
        vars(alias)["exported_memory"] = old_block  # it goes when the export does
    _exported.discard(storage)
    LIVE_EXPORT.repaired(
        f"{storage.nbytes()} bytes move to shared memory; an export keeps the old ones and no longer sees the tensor",
        cause=exports[0].place,
        remedy="share the tensor first and export it afterwards",
    )


@FUNCTIONAL_NUMPY.before(entry_points.NUMPY, when=has_no_memory("tensor"))
def check_functional(tensor: Tensor, /, **_: Any) -> None:
    if type(tensor) is Tensor and is_functional(tensor) and tensor.is_cpu and tensor.numel() > 0:
        FUNCTIONAL_NUMPY.report(f"a functional tensor of size {tuple(tensor.shape)} has no memory to show")
