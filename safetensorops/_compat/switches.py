"""Global switches of torch, without the warnings and freezes of their public faces."""

from __future__ import annotations

import torch

is_onednn_enabled = torch._C._get_mkldnn_enabled
set_onednn_enabled = torch._C._set_mkldnn_enabled


def is_cpu_autocast_on() -> bool:
    try:
        return torch.is_autocast_enabled("cpu")
    except TypeError:  # older releases have a function per device
        return torch.is_autocast_cpu_enabled()
