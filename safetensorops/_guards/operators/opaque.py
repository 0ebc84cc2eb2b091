"""oneDNN tensors as the source of a write into an ordinary tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._hooks.triggers import unstrided

OPAQUE_SOURCE = Rule(
    "opaque-source",
    summary="A oneDNN tensor is scattered in place into an ordinary one.",
    explanation="A tensor from to_mkldnn() has no storage. The in-place scatter and index methods look at the "
    "storage of their source, to see whether it overlaps the target, before they find that they cannot use it.",
    remedy="call to_dense() on the source first",
)


@OPAQUE_SOURCE.requires(
    "aten::index_add_", "aten::index_copy_", "aten::index_reduce_", when=unstrided("source"), any_layout=True
)
def check_source(input: Tensor, source: Tensor) -> str | None:
    # With an empty tensor nothing can overlap, and torch gets as far as its own error.
    if source.is_mkldnn and input.layout == torch.strided and source.numel() and input.numel():
        return f"the source {tuple(source.shape)} has layout {source.layout}"
    return None


@OPAQUE_SOURCE.requires(
    "aten::scatter_", "aten::scatter_add_", "aten::scatter_reduce_", when=unstrided("src"), any_layout=True
)
def check_scatter(input: Tensor, src: Tensor) -> str | None:
    return check_source(input, src)
