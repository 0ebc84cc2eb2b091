"""The geometry that a call of resize_ or set_ is about to give its tensor."""

from __future__ import annotations

from torch import Tensor

from safetensorops._compat.tensors import storage_of
from safetensorops._memory.geometry import Geometry
from safetensorops._operators.call import Call
from safetensorops._operators.integers import as_integer, as_integers

RESIZES = "resize_ resize_as_ addbmm_"
"""addbmm_ is the only in-place arithmetic that takes its shape from its other operands."""
SET = "set_"


def geometry_asked(call: Call) -> Geometry | None:
    """What one of RESIZES or SET will give its tensor. None if that cannot be told, or is the source's own."""
    tensor, arguments = call["self"], call.arguments
    if storage_of(tensor) is None:
        return None
    if "source" in arguments:
        sizes, strides = as_integers(arguments.get("size")), as_integers(arguments.get("stride") or ())
        offset, source = as_integer(arguments.get("storage_offset")), arguments["source"]
        if sizes is None or strides is None or offset is None:
            return None
        offset += int(source.storage_offset()) if isinstance(source, Tensor) else 0
        return Geometry(sizes, strides, offset) if len(strides) == len(sizes) else Geometry.contiguous(sizes, offset)
    sizes = sizes_asked(call)
    return None if sizes is None else Geometry.contiguous(sizes, int(tensor.storage_offset()))


def sizes_asked(call: Call) -> tuple[int, ...] | None:
    if "batch1" in call.arguments:
        left, right = call["batch1"], call["batch2"]
        if any(storage_of(batch) is None or batch.dim() != 3 for batch in (left, right)):
            return None
        return None if call["self"].shape == (sizes := (left.size(1), right.size(2))) else sizes
    template = call.arguments.get("the_template")
    has_shape = isinstance(template, Tensor) and not template.is_nested
    return as_integers(template.shape if has_shape else call.arguments.get("size"))  # type: ignore[union-attr]
