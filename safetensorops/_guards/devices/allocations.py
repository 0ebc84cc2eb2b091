"""Which calls allocate device memory, and on which stream. Once it is freed, that stream hands it out again at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.guards import aten
from safetensorops._compat import streams
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.clocks import StreamTimeline, timeline_by_key
from safetensorops._hooks import kernel_log
from safetensorops._hooks.triggers import MUTATED, READ, given, on_device, other_than
from safetensorops._operators.call import tensors_in

# A dtype stands where another overload of `to` has its device.
MAY_ALLOCATE = on_device(READ, MUTATED) | other_than("device", None, "cpu", torch.device("cpu"), torch.dtype)
LIKE_FACTORIES = aten(
    "empty_like full_like ones_like rand_like randn_like zeros_like new_empty new_full new_ones new_zeros"
)
MODELLED_ON_DEVICE = on_device("self") & ~given("device")
"""For those factories, which read no operand."""


def new_memory(operands: list[Tensor]) -> Callable[[Any], list[Tensor]]:
    """Before a call: a function that finds, in its result, the device tensors whose memory it has allocated."""
    known = {streams.memory_address(tensor) for tensor in on_devices(operands)}
    return lambda result: [
        each for each in on_devices(tensors_in([result])) if streams.memory_address(each) not in known
    ]


def on_devices(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not tensor.is_cpu and storage_of(tensor) is not None]


def allocation_stream(tensor: Tensor) -> StreamTimeline:
    """The stream that was seen to allocate a tensor's memory, or else the default one."""
    return kernel_log.allocating_timeline(tensor) or timeline_by_key((tensor.device.index or 0, 0))
