"""The shapes that a call with out= will produce, from a dry run on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def on_meta(value: Any, *, emptied: bool = False) -> Any:
    """An argument with a twin on the meta device in place of each tensor."""
    if isinstance(value, (tuple, list)):
        return tuple(on_meta(item, emptied=emptied) for item in value)
    if not isinstance(value, Tensor):
        return value
    sizes, strides = ((0,), (1,)) if emptied else (value.shape, value.stride())
    return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")


def dry_run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For arguments that are on the meta device already."""
    options = {name: value for name, value in kwargs.items() if name not in ("generator", "pin_memory")}
    function(*args, **(options | {"device": "meta"} if "device" in options else options))
