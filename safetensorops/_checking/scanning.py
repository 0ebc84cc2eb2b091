"""What checks that read the values of an operand have in common.

Reading a device tensor waits for the device. So each such check serves two rules: its own, by default, for host
tensors, and the strict `device-values` for all others.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.geometry import bytes_needed
from safetensorops._checking.rule import Check, Rule
from safetensorops._compat.tensors import storage_of, unobserved
from safetensorops._findings import context
from safetensorops._hooks import AddressSet
from safetensorops._hooks.positional import on_device, on_host
from safetensorops._hooks.triggers import ALWAYS, Trigger

READING_DEVICES = AddressSet()
"""Has a member, for triggers to see, while `device-values` is on."""


def _tell_triggers(is_on: bool) -> None:
    (READING_DEVICES.add if is_on else READING_DEVICES.discard)(id(READING_DEVICES))


DEVICE_VALUES = Rule(
    "device-values",
    summary="A tensor on a device holds values that a kernel will use as addresses, or cannot work with.",
    explanation="The default rules read labels, offsets, indices and pivots only on the host, because reading them "
    "on a device waits for all the work that is queued there. This rule applies the same checks on devices.",
    remedy="correct the values before the call",
    strict=True,
    on_switch=_tell_triggers,
)

UNREADABLE: list[Callable[[Tensor], object]] = []
"""What the guards of memory and copies know: tests for a tensor whose values are gone, or have yet to arrive."""


def reads_values(rule: Rule, *targets: str, of: tuple[int, str], when: Trigger = ALWAYS) -> Callable[[Check], Check]:
    """Declare a check that reads the argument `of` before the call. `when` filters the calls on the host."""

    def register(check: Check) -> Check:
        rule.before(*targets, when=on_host(*of) & when)(check)
        return DEVICE_VALUES.before(*targets, when=on_device(*of))(check)

    return register


def can_scan(value: Any) -> bool:
    """Whether this is an ordinary tensor whose values it is safe to look at."""
    if storage_of(value) is None or bytes_needed(value) > value.untyped_storage().nbytes():
        return False  # memory that has been freed is for other rules to report
    if any(is_unreadable(value) for is_unreadable in UNREADABLE):
        return False
    return not (value.is_cuda and torch.cuda.is_current_stream_capturing())


def may_read(rule: Rule, value: Any) -> bool:
    """Whether a check of `rule` can look at the values of this tensor, and the tier allows it to."""
    if not can_scan(value):
        return False
    return value.is_cpu or all(context.policy_of(each.name) != "off" for each in (rule, DEVICE_VALUES))


def report(rule: Rule, tensor: Tensor, message: str, **options: Any) -> None:
    """Object to the values of `tensor`, under the rule that covers its device."""
    (rule if tensor.is_cpu else DEVICE_VALUES).report(message, **{"remedy": rule.remedy, **options})


def first(mask: Tensor) -> tuple[int, ...] | None:
    """The index of the first element that is true, if there is one."""
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None


def entry(name: str, tensor: Tensor, index: tuple[int, ...]) -> str:
    """One element, for a message: "offsets[2] is 7"."""
    return f"{name}{list(index) if index else ''} is {tensor[index].item()}"


def values_of(vector: Tensor) -> list[Any]:
    with unobserved():
        return vector.tolist()
