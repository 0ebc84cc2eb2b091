"""Hooks on torch's callables: native where possible, and otherwise through wrapt."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import wrapt

from safetensorops._compat import dynamo
from safetensorops._hooks import core, selftest, wrapped
from safetensorops._hooks.core import AddressSet, after_check, call_as, on_call_exit, operation_checked
from safetensorops._hooks.handlers import Hook, Target
from safetensorops._hooks.triggers import ALWAYS, NEVER, Trigger

__all__ = [
    "AddressSet",
    "Backend",
    "Plan",
    "activate",
    "after_check",
    "await_import",
    "backend",
    "call_as",
    "on_call_exit",
    "operation_checked",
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


class Plan:
    """The callables to hook for one set of rules. Making it does all that can fail, without touching torch."""

    def __init__(self, resolve: Callable[[Any], Hook]) -> None:
        """`resolve(key)` gives the hook of a callable. For a native one it is asked only at the first call."""
        self.resolve = resolve
        self.wrapped: list[tuple[Target, Hook]] = []
        # Weakly, since the collector cannot see through the native plan.
        self.native = core.native.Plan(partial(_resolve_natively, weakref.ref(self))) if backend().is_native else None

    def add(self, target: Target, key: Any, *, at_once: bool = False) -> None:
        if self.native is not None and target.native is not None:
            hook = [_compile_hook(self.resolve(key))] if at_once else []
            self.native.add(target.native, target.path, key, *hook)
        elif wrapped.can_patch(target):
            self.wrapped.append((target, _with_native_tests(self.resolve(key))))


@dynamo.skipped_with_callees
def _resolve_natively(reference: weakref.ref[Plan], key: Any) -> Any:
    plan = reference()
    return _compile_hook(Hook([]) if plan is None else plan.resolve(key))


on_import: list[Callable[[], None]] = []
"""Told when a module that `await_import` has named has been imported."""


@cache
def await_import(module: str) -> None:
    if module not in sys.modules:
        wrapt.register_post_import_hook(_tell_of_import, module)


@dynamo.skipped_with_callees
def _tell_of_import(_: object) -> None:
    for listener in on_import:
        listener()


_active: list[Plan | None] = [None]  # kept alive for its native half


def activate(plan: Plan | None) -> None:
    """Make exactly this plan's hooks active. Native ones that are added later become active at once."""
    if backend().is_native:
        core.native.activate(plan and plan.native)
    _active[0] = plan
    wrapped.activate(plan.wrapped if plan else ())


def _with_native_tests(hook: Hook) -> Hook:
    """A wrapped callable is Python's, but its triggers can still be tried in C."""
    if not backend().reads_layout:
        return hook
    triggers = [handler.trigger for handler in hook.handlers]
    any_fires = _compile(reduce(operator.or_, triggers, NEVER)).fires
    return hook._replace(native_tests=tuple(_compile(each).fires for each in triggers), any_fires=any_fires)


def _compile_hook(hook: Hook) -> Any:
    handlers = tuple((_compile(trigger), *rest) for trigger, *rest in hook.handlers)
    return core.native.Hook(handlers, hook.mutated, hook.sees_checks)


def _compile(trigger: Trigger) -> Any:
    if trigger.needs_layout and not backend().reads_layout and trigger.kind not in ("any_of", "all_of"):
        return _compile(ALWAYS)
    subject = tuple(map(_compile, trigger.parts)) if trigger.parts else trigger.subject
    return core.native.Trigger(trigger.kind, trigger.first, trigger.second, trigger.low, trigger.high, subject)
