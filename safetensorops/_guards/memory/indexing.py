"""What an assignment to `tensor[index]` may write, found without reading any index that is on a device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.scanning import can_scan
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._findings.interruptions import tolerating
from safetensorops._operators import corrections

SETITEM = "aten::__setitem__"


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _scalar_tensors(item: Any) -> list[Tensor]:
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    return [part for part in parts if isinstance(part, Tensor) and (part is not item or part.dim() == 0)]


def _is_known(item: Any) -> bool:
    is_basic = corrections.is_basic((item,)) and corrections.is_plain_index((item,))
    return is_basic and all(each.is_cpu and can_scan(each) for each in _scalar_tensors(item))


def makes_view(index: Any) -> bool:
    """Whether `reach` is exactly what the index selects."""
    return all(map(_is_known, _items(index)))


def depends_on_values(index: Any) -> bool:
    return any(map(_scalar_tensors, _items(index)))


def _widened(index: Any) -> Iterator[Any]:
    for item in _items(index):
        if _is_known(item):
            yield item
        elif not isinstance(item, bool):
            is_mask = str(getattr(item, "dtype", "")).removeprefix("torch.") in ("bool", "uint8")
            yield from [slice(None)] * (item.ndim if is_mask else 1)


def reach(tensor: Tensor, index: Any) -> Tensor | None:
    """The view that results if each advanced index takes all that it could. None if torch will reject the index."""
    with tolerating(IndexError, TypeError, ValueError, RuntimeError), no_modes_no_grad():
        view = torch.Tensor.__getitem__(tensor, tuple(_widened(index)))
        return tensor if view.shape == tensor.shape and not makes_view(index) else view  # torch compares identities
    return None
