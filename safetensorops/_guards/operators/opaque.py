"""oneDNN tensors as the source of a write into an ordinary tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._compat.tensors import is_real, storage_of
from safetensorops._hooks.positional import unstrided

OPAQUE_SOURCE = Rule(
    "opaque-source",
    summary="A oneDNN tensor is scattered in place into an ordinary one.",
    explanation="A tensor from to_mkldnn() has no storage. The in-place scatter and index methods look at the "
    "storage of their source, to see whether it overlaps the target, before they find that they cannot use it.",
    remedy="call to_dense() on the source first",
)


def _methods(*names: str) -> list[str]:
    return [f"torch.Tensor.{name}_" for name in names]


@OPAQUE_SOURCE.before(*_methods("scatter", "scatter_add", "scatter_reduce"), when=unstrided(3, "src"))
def check_scatter(target: Tensor, /, dim: Any, index: Any, src: Any = None, *args: Any, **kwargs: Any) -> None:
    check_source(target, dim, index, src)


@OPAQUE_SOURCE.before(*_methods("index_add", "index_copy", "index_reduce"), when=unstrided(3, "source"))
def check_source(target: Tensor, /, dim: Any, index: Any, source: Any, *args: Any, **kwargs: Any) -> None:
    # With an empty tensor nothing can overlap, and torch gets as far as its own error.
    if is_real(source) and source.is_mkldnn and storage_of(target) is not None and source.numel() and target.numel():
        OPAQUE_SOURCE.report(f"the source {tuple(source.shape)} has layout {source.layout}")
