"""Whether a process can have tensors on a device yet. Asking starts none."""

from __future__ import annotations

import torch

from safetensorops._compat import private

_LAZY = ("cuda", "xpu", "mtia")
_UNNAMED = "privateuseone"
_name_of_extension = private.optional("torch._C._get_privateuse1_backend_name", lambda: _UNNAMED)

EXTENSION_STARTUP = "torch._C._rename_privateuse1_backend"
STARTUPS = (*private.optional_targets(*(f"torch._C._{kind}_init" for kind in _LAZY)), EXTENSION_STARTUP)
"""One of these comes before the first tensor of each backend other than MPS."""


def has_any_started() -> bool:
    return has_any_with_streams_started() or bool(torch.backends.mps.is_built())


def has_any_with_streams_started() -> bool:
    """Whether one other than MPS, which has a single stream, has started."""
    is_started = (getattr(torch, kind).is_initialized() for kind in _LAZY if hasattr(torch, kind))
    return any(is_started) or _name_of_extension() != _UNNAMED


def may_queue_pageable_uploads() -> bool:
    """CUDA and XPU stage such memory at once. An extension may add its backend to a build for either."""
    is_built_for_those = torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None)
    return not is_built_for_those or _name_of_extension() != _UNNAMED
