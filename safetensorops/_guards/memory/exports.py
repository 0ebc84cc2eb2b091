"""Memory is moved or freed while a NumPy view or a DLPack export still points at it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.rule import Followup, Rule
from safetensorops._checking.watchlist import Watchlist
from safetensorops._compat import catalog, storages
from safetensorops._compat.tensors import is_functional, storage_of, unobserved
from safetensorops._guards.memory.resizing import (
    RESIZE,
    RESIZE_TO_MATCH,
    SET,
    STORAGE_RESIZE,
    forbid_growth,
    reallocation,
)
from safetensorops._hooks.triggers import watched

LIVE_EXPORT = Rule(
    "live-export",
    summary="Memory would move or be freed under a NumPy view or a DLPack export.",
    explanation="An export holds an address. A DLPack export does not stop resize_, set_ or `.data =` from "
    "freeing the memory there, and neither kind stops share_memory_() or a multiprocessing queue. The guard "
    "exports an alias that keeps the storage, refuses to reallocate it, and keeps the old block when it is shared.",
    remedy="drop the export first, or export a clone()",
    unsupported=storages.without_lasting_objects,
)

FUNCTIONAL_NUMPY = Rule(
    "functional-numpy",
    summary=".numpy() is called under functionalization.",
    explanation="Inside torch.func.functionalize a tensor is a wrapper without memory, and .numpy() returns an "
    "uninitialised array.",
    remedy="convert to NumPy outside the functionalized function",
)


@dataclass(slots=True)
class _Export:
    alias: weakref.ref[Tensor]
    place: str | None
    old_block: object = None
    """Once the storage has moved on, this owns the memory that was exported."""


@dataclass(slots=True)
class _Exports:
    """Those of one storage. Each is known by an alias of the tensor that only the export holds."""

    by_alias: dict[int, _Export] = field(default_factory=dict)

    def add(self, alias: Tensor, place: str | None) -> None:
        key, exports = id(alias), self.by_alias
        exports[key] = _Export(weakref.ref(alias, lambda _: exports.pop(key, None)), place)

    def live(self) -> list[_Export]:
        return [export for export in self.by_alias.copy().values() if export.old_block is None]


_exported: Watchlist[_Exports] = Watchlist()


def _track(alias: Tensor, place: str | None) -> None:
    storage = alias.untyped_storage()
    if (exports := _exported.get(storage)) is None:
        _exported.put(storage, exports := _Exports())
    exports.add(alias, place)


def _live_exports(storage: UntypedStorage) -> list[_Export]:
    exports = _exported.get(storage)
    return [] if exports is None or storage.nbytes() == 0 else exports.live()


@LIVE_EXPORT.before(*catalog.DLPACK_EXPORTS)
def export_alias(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Followup | None:
    """The capsule keeps a tensor alive, but that tensor can be pointed at other memory."""
    if storage_of(tensor) is None:
        return None
    with unobserved():
        alias = tensor.detach()
    _track(alias, causes.here())
    return Followup(args=(alias, *args))


@LIVE_EXPORT.after("torch.Tensor.numpy")
def track_array(array: Any, tensor: Tensor, /, **_: Any) -> None:
    # Torch gives the array an alias of its own. Finding the user's line would double the cost of the call.
    alias = array.base
    if isinstance(alias, Tensor) and alias is not tensor:
        _track(alias, None)


@LIVE_EXPORT.before(RESIZE, *RESIZE_TO_MATCH, SET, STORAGE_RESIZE, when=watched(_exported.addresses))
def check_reallocation(*args: Any, **kwargs: Any) -> None:
    request = reallocation(args, kwargs)
    if request is not None and request.storage.resizable() and _live_exports(request.storage):
        _object(request.storage, f"reallocating {request.storage.nbytes()} bytes as {request.nbytes}")


@LIVE_EXPORT.before(*catalog.FUNCTIONS, when=watched(_exported.addresses, keyword="out"))
def check_out(*_: Any, out: Any = None, **__: Any) -> Followup | None:
    if not LIVE_EXPORT.refuses():
        return None
    return forbid_growth(
        out,
        lambda storage: bool(_live_exports(storage)),
        lambda storage: _object(storage, f"growing the {storage.nbytes()} bytes of out="),
    )


def _object(storage: UntypedStorage, action: str) -> None:
    places = [export.place for export in _live_exports(storage)]
    LIVE_EXPORT.report(f"{action} would free memory that an export still uses", cause=next(filter(None, places), None))


@LIVE_EXPORT.before(*catalog.SHARING, when=watched(_exported.addresses, 0))
def keep_block_when_shared(storage: UntypedStorage, /, *_: Any) -> None:
    exports = _live_exports(storage)
    if not exports or storages.is_shared_host_memory(storage):
        return
    old_block = storages.move_to_copy(storage)
    if old_block is None:
        _object(storage, "moving to shared memory")
        return
    for export in exports:
        export.old_block = old_block
    LIVE_EXPORT.repaired(
        f"{storage.nbytes()} bytes move to shared memory; an export keeps the old ones and no longer sees the tensor",
        cause=exports[0].place,
        remedy="share the tensor first and export it afterwards",
    )


@FUNCTIONAL_NUMPY.before("torch.Tensor.numpy")
def check_functional(tensor: Tensor, /, **_: Any) -> None:
    if type(tensor) is Tensor and is_functional(tensor) and tensor.is_cpu and tensor.numel() > 0:
        FUNCTIONAL_NUMPY.report(f"a functional tensor of size {tuple(tensor.shape)} has no memory to show")
