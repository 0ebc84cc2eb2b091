"""Declaring a check for all the calls at which the host waits for a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from safetensorops._checking.guards import Operator, aten
from safetensorops._checking.rule import Function
from safetensorops._compat import streams
from safetensorops._guards.devices.operands import CONVERSIONS, COPIES
from safetensorops._hooks.triggers import Trigger, given, is_instance, is_true, on_device
from safetensorops._operators import transfers

NON_BLOCKING = is_true("non_blocking")
NAMES_DEVICE = is_instance("device", torch.device) | is_instance("device", str)
READBACKS = [*map(Operator, transfers.READBACKS)]

_MAY_CROSS = on_device("self", "src", "other", "value") | NAMES_DEVICE | ~given("dtype")


def at_blocking_operators(
    declare: Callable[..., Callable[[Function], Function]], when: Trigger, **options: Any
) -> Callable[[Function], Function]:
    """Attach a check, by a rule's `before` or `after`, to the operators that wait for the current stream."""

    def attach(check: Function) -> Function:
        declare(*READBACKS, *map(Operator, transfers.SIZED_BY_VALUES), when=when & on_device(), **options)(check)
        declare(*aten("__getitem__"), when=when & on_device("index"), **options)(check)
        copies = *CONVERSIONS, *COPIES, *aten("__setitem__ as_tensor new_tensor")
        return declare(*copies, when=when & ~NON_BLOCKING & _MAY_CROSS, **options)(check)

    return attach


def before_host_waits(declare: Callable[..., Any], when: Trigger, action: Callable[[], None]) -> None:
    """Have an action run before those operators, and before the program synchronises or queries anything."""
    at_blocking_operators(declare, when)(action)
    declare(*streams.WAITS, *streams.QUERIES, when=when)(lambda *_, **__: action())
