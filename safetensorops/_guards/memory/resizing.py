"""What a call of resize_, set_ or one with out= is about to do, or has done, to a storage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Size, Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking.access import tensors_in
from safetensorops._checking.geometry import (
    Geometry,
    bytes_needed,
    geometry_after_resize,
    geometry_after_set,
)
from safetensorops._checking.integers import as_integer
from safetensorops._checking.rule import Followup
from safetensorops._compat import prediction, storage_flags, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.handlers import find_target

RESIZE = "torch.Tensor.resize_"
RESIZE_AS = ("torch.Tensor.resize_as_", "torch.resize_as_")
SET = "torch.Tensor.set_"
STORAGE_RESIZE = "torch.UntypedStorage.resize_"
ADDBMM = "torch.Tensor.addbmm_"
RESIZE_TO_MATCH = (*RESIZE_AS, ADDBMM)
"""Calls that give a tensor a shape from their other operands. addbmm_ is the only in-place arithmetic that does."""


class Reallocation(NamedTuple):
    storage: UntypedStorage
    nbytes: int


def reallocation(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reallocation | None:
    """The storage whose memory the present call, one of those above, would replace."""
    request = _REQUESTS[_hooks.current_operation() or ""]
    try:
        return request(*args, **kwargs)
    except TypeError:
        return None  # torch is about to reject the arguments


def _growth(storage: UntypedStorage | None, asked: Geometry | None, tensor: Tensor) -> Reallocation | None:
    if storage is None or asked is None or storage_of(tensor) is None:
        return None
    needed = asked.end * tensor.element_size()
    return Reallocation(storage, needed) if needed > storage.nbytes() else None


def _by_resize(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Reallocation | None:
    storage = storage_of(tensor)
    return None if storage is None else _growth(storage, geometry_after_resize(tensor, *args, **kwargs), tensor)


def _by_resize_as(input: Tensor, the_template: Tensor, **_: Any) -> Reallocation | None:
    has_shape = isinstance(the_template, Tensor) and not the_template.is_nested
    return _by_resize(input, the_template.shape) if has_shape else None


def _by_addbmm(tensor: Tensor, /, batch1: Tensor, batch2: Tensor, **_: Any) -> Reallocation | None:
    if any(storage_of(batch) is None or batch.dim() != 3 for batch in (batch1, batch2)):
        return None
    shape = batch1.size(1), batch2.size(2)
    return None if storage_of(tensor) is None or tensor.shape == shape else _by_resize(tensor, shape)


def _by_set(
    tensor: Tensor, /, source: Any = None, storage_offset: Any = 0, size: Any = None, stride: Any = None
) -> Reallocation | None:
    storage = storage_of(source) if isinstance(source, Tensor) else storages.untyped(source)
    return _growth(storage, geometry_after_set(source, storage_offset, size, stride), tensor)


def _by_storage_resize(storage: UntypedStorage, nbytes: Any, /) -> Reallocation | None:
    asked = as_integer(nbytes)
    return None if asked is None else Reallocation(storage, asked)


_REQUESTS: dict[str, Callable[..., Reallocation | None]] = {
    RESIZE: _by_resize,
    **dict.fromkeys(RESIZE_AS, _by_resize_as),
    ADDBMM: _by_addbmm,
    SET: _by_set,
    STORAGE_RESIZE: _by_storage_resize,
}


def forbid_growth(
    out: Any, must_stay: Callable[[UntypedStorage], bool], object_to: Callable[[UntypedStorage], None]
) -> Followup | None:
    """Have torch raise, rather than reallocate an `out=` whose memory must stay where it is.

    Only the kernel knows the size of its result, so the storage is not resizable for the length of the call.
    """
    if not storage_flags.can_freeze():
        return None
    pairs = [(tensor, storage_of(tensor)) for tensor in tensors_in([out])]
    frozen = [
        (tensor, storage)
        for tensor, storage in pairs
        if storage is not None and storage.resizable() and must_stay(storage)
    ]
    for _, storage in frozen:
        storage_flags.set_resizable(storages.address(storage), False)

    def thaw(_: object) -> None:
        for _, storage in frozen:
            storage_flags.set_resizable(storages.address(storage), True)

    def explain(error: BaseException) -> None:
        thaw(error)
        if "not resizable" in str(error):
            object_to(next((s for tensor, s in frozen if bytes_needed(tensor) > s.nbytes()), frozen[0][1]))

    return Followup(after=thaw, failed=explain) if frozen else None


class Reshaped(NamedTuple):
    tensor: Tensor
    storage: UntypedStorage
    former: Geometry
    former_nbytes: int


def reshaped(out: Any, snapshot: list[Any]) -> Iterator[Reshaped]:
    """The tensors of `out` that have changed geometry, on the same storage, since the core's snapshot."""
    for tensor, entry in zip(out if isinstance(out, (tuple, list)) else [out], snapshot, strict=False):
        storage = storage_of(tensor)
        if entry is not None and storage is not None:
            *geometry, nbytes, address = entry
            former = Geometry(*geometry)
            if address == storages.address(storage) and former != Geometry.of(tensor):
                yield Reshaped(tensor, storage, former, nbytes)


def predicted_shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Size] | None:
    """The shapes that the present call will give its `out`. This takes about 100 µs."""
    target = find_target(_hooks.current_operation() or "")
    return None if target is None else prediction.out_shapes(target.native, args, kwargs)
