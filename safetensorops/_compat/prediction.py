"""The shapes that a call with out= will produce, from a dry run on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from safetensorops._compat.tensors import unobserved


def out_shapes(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Size] | None:
    """One shape per tensor of `out`; None if they depend on values, or torch cannot tell for another reason."""
    out = kwargs["out"]
    options = {name: value for name, value in kwargs.items() if name not in ("out", "generator", "pin_memory")}
    if "device" in options:
        options["device"] = "meta"
    try:
        with unobserved():
            results = [
                torch.empty(0, dtype=t.dtype, device="meta") for t in ([out] if isinstance(out, Tensor) else out)
            ]
            function(
                *tree_map(_twin, args),
                **tree_map(_twin, options),
                out=results[0] if isinstance(out, Tensor) else tuple(results),
            )
    except Exception:  # meta kernels fail in every way there is
        return None
    return [result.shape for result in results]


def _twin(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
