"""What a call of resize_, set_ or one with out= is about to do, or has done, to a storage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking.geometry import (
    Geometry,
    geometry_after_resize,
    geometry_after_set,
)
from safetensorops._checking.integers import as_integer
from safetensorops._compat import storages
from safetensorops._compat.tensors import storage_of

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
