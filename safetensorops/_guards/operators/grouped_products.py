"""Backward of a grouped matrix product whose groups stop short of its operands."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking import causes
from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan_on_host
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real

GROUPED_PADDING = Rule(
    "grouped-padding",
    summary="Backward of a grouped matrix product leaves the gradient of its padding unwritten.",
    explanation="A mixture of experts pads its tokens beyond the last offset. The kernel writes nothing for those "
    "rows, so their gradient holds whatever lay in memory, even if the program has sliced the padding off the result.",
    remedy="mask the padding on the way in, with tokens.where(is_real, 0), or end the last group at the last row",
    strict=True,
)

_CUT_DIMS = {(2, 3): (0, None), (2, 2): (1, 0), (3, 2): (None, 1)}
"""By the ranks of the two operands, the dimension of each that the offsets cut into groups."""


@GROUPED_PADDING.after(*aten("_grouped_mm"))
def watch_gradients(result: Tensor, /, input: Tensor, mat2: Tensor, offs: Tensor | None) -> None:
    dims = _CUT_DIMS.get((input.dim(), mat2.dim()))
    if dims is None or offs is None or not offs.numel() or not is_real(result) or result.grad_fn is None:
        return
    are_leaves = input.is_leaf, mat2.is_leaf
    result.grad_fn.register_hook(GROUPED_PADDING.as_callback(partial(_settle, offs, dims, are_leaves, causes.here())))


def _settle(
    offsets: Tensor,
    dims: tuple[int | None, ...],
    are_leaves: tuple[bool, ...],
    cause: str | None,
    gradients: Any,
    _: Any,
) -> None:
    with no_modes_no_grad():
        for gradient, dim, is_leaf in zip(gradients, dims, are_leaves, strict=False):
            if dim is None or not is_real(gradient):
                continue
            if GROUPED_PADDING.may_repair():
                # No finding: a program that masks its padding is correct, and a device's offsets cost a wait to read.
                is_padding = torch.arange(gradient.size(dim), device=gradient.device) >= offsets[-1]
                gradient.masked_fill_(is_padding.unsqueeze(1 - dim), 0)
            elif is_leaf and can_scan_on_host(offsets) and (end := int(offsets[-1])) < gradient.size(dim):
                fault = f"the groups end at {end}, so the rest of a gradient {tuple(gradient.shape)} is unwritten"
                GROUPED_PADDING.report(fault, cause=cause)
