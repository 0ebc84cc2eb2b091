"""How each accelerator's copies really behave, as read from torch's source."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_dense


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults are for an unknown backend: it protects nothing, and does all its work in the stream's order."""

    stages_pageable_uploads: bool = False
    blocks_pageable_downloads: bool = False
    """As a rule. CUDA's documentation says only that it may, so the stream is asked whether it did."""
    scatters_on_host: bool = False
    """A destination that no single memcpy can fill is filled from a temporary, before the call returns."""
    delays_pinned_reuse: bool = False
    """Its copies tell torch's pinned allocator not to reuse a block before they have run."""
    gathers_on_host: bool = False
    """A source that no single memcpy can send is first made contiguous."""
    casts_blocking_on_host: bool = False
    casts_non_blocking_on_host: bool = False
    can_query_streams: bool = True

    def reads_at_once(self, source: Tensor, destination: Tensor, *, non_blocking: bool) -> bool:
        """Whether an upload reads its source during the call, and so ahead of all that is queued on the stream."""
        casts = source.dtype is not destination.dtype
        if casts and (self.casts_non_blocking_on_host if non_blocking else self.casts_blocking_on_host):
            return True
        if self.gathers_on_host and not _is_one_block(source, destination, casts):
            return True
        return self.stages_pageable_uploads and non_blocking and not is_pinned(source)

    def fills_at_once(self, source: Tensor, destination: Tensor) -> bool:
        """Whether a download is sure to have finished when the call returns, whatever its flag says."""
        is_one_block = destination.is_contiguous() or _is_one_block(
            destination, source, source.dtype != destination.dtype
        )
        return self.scatters_on_host and not is_one_block


TRAITS = {
    "cuda": Traits(
        stages_pageable_uploads=True,
        blocks_pageable_downloads=True,
        scatters_on_host=True,
        delays_pinned_reuse=True,
        gathers_on_host=True,
        casts_blocking_on_host=True,
    ),
    "xpu": Traits(
        stages_pageable_uploads=True,
        delays_pinned_reuse=True,
        gathers_on_host=True,
        casts_blocking_on_host=True,
        casts_non_blocking_on_host=True,
    ),
    "mps": Traits(
        gathers_on_host=True, casts_blocking_on_host=True, casts_non_blocking_on_host=True, can_query_streams=False
    ),
}


def is_pinned(tensor: Tensor) -> bool:
    with no_modes_no_grad():
        return tensor.is_pinned()


def _is_one_block(source: Tensor, destination: Tensor, casts: bool) -> bool:
    if source.is_contiguous():
        return source.numel() == destination.numel()  # or it is broadcast
    return (
        not casts and (source.shape, source.stride()) == (destination.shape, destination.stride()) and is_dense(source)
    )
