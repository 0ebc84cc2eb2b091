"""Hooks on torch's callables: native where possible, and otherwise through wrapt."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from safetensorops._hooks import core, selftest, wrapped
from safetensorops._hooks.core import AddressSet, call_as, current_operation, describe_copy, frame_outside
from safetensorops._hooks.handlers import Hook
from safetensorops._hooks.triggers import ALWAYS, Trigger

__all__ = [
    "AddressSet",
    "Backend",
    "Plan",
    "activate",
    "backend",
    "call_as",
    "current_operation",
    "describe_copy",
    "frame_outside",
    "prepare",
]


class Backend(NamedTuple):
    is_native: bool
    reads_layout: bool
    shortfall: str | None
    """Why one of the two is false."""


@cache
def backend() -> Backend:
    """Choose the backend, by self-test. This must first be called while no hook is active."""
    problem = core.import_problem or selftest.hook_problem()
    if problem is not None:
        return Backend(False, False, f"{problem}, so only the core guards run, on wrapt")
    problem = selftest.layout_problem()
    return Backend(True, problem is None, problem)


class Plan(NamedTuple):
    native: tuple[Any, ...]
    wrapped: tuple[Hook, ...]


def prepare(hooks: Iterable[Hook]) -> Plan:
    """Do all that can fail or take time, without touching torch."""
    native, others = [], []
    for hook in hooks:
        if backend().is_native and hook.target.native is not None:
            handlers = tuple((_compile(trigger), *rest) for trigger, *rest in hook.handlers)
            native.append(core.native.Hook(hook.target.native, hook.target.path, handlers))
        elif wrapped.can_patch(hook.target):
            others.append(hook)
    return Plan(tuple(native), tuple(others))


def activate(plan: Plan) -> None:
    """Make exactly these hooks active."""
    if backend().is_native:
        core.native.activate(plan.native)
    wrapped.activate(plan.wrapped)


@cache
def _compile(trigger: Trigger) -> Any:
    if trigger.reads_tensors and not backend().reads_layout:
        return _compile(ALWAYS)
    subject = tuple(map(_compile, trigger.parts)) if trigger.parts else trigger.subject
    return core.native.Trigger(trigger.kind, (trigger.position, trigger.keyword), trigger.low, trigger.high, subject)
