"""Switches rules on and off. Callers serialise their calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache

from safetensorops import _hooks
from safetensorops._checking import containment, handlers
from safetensorops._checking.guards import EVERY_OPERATOR, Check, Guard, NativeNote, Operator, Precondition
from safetensorops._checking.interlopers import INTERLOPERS
from safetensorops._checking.preconditions import CPP_CALLERS
from safetensorops._checking.rule import GuardSet
from safetensorops._compat import inherited_context
from safetensorops._findings import context
from safetensorops._findings.reporting import logger
from safetensorops._hooks.handlers import Outcome, find_target
from safetensorops._operators import schemas
from safetensorops._runtime import operators, plans
from safetensorops._runtime.registry import RULES, TIERS

__all__ = ["RULES", "TIERS", "forget_plans", "members", "switch", "why_inactive"]

_LINGERING = [
    (rule, guard)
    for rule in RULES.values()
    for guard in rule.guards
    if isinstance(guard, Check) and guard.lingers_while
]

_wanted: frozenset[str] = frozenset()
_lingering: frozenset[Guard] = frozenset()
_told_on: frozenset[GuardSet] = frozenset()  # those whose on_switch last heard True
_is_out_of_date = False  # as a child finds it that was forked during another thread's switch
_announced: set[str] = set()

context.inherited = lambda: inherited_context.value_of(context.current)

on_idle: Callable[[], None] = lambda: None  # noqa: E731
"""Called, from inside a hook, when guards that only lingered have nothing left to do."""


def switch(wanted: frozenset[str]) -> None:
    """Make exactly these rules' hooks active, and any that must linger. All or nothing."""
    global _wanted, _lingering, _told_on, _is_out_of_date
    lingering = frozenset(
        guard for rule, guard in _LINGERING if rule.name not in wanted and guard.lingers_while and guard.lingers_while()
    )
    if wanted == _wanted and lingering == _lingering and not _is_out_of_date:
        return
    plan, _is_out_of_date = _plan(wanted, lingering), True
    try:
        plans.activate(plan)
    except BaseException:
        plans.activate(_plan(_wanted, _lingering))
        raise
    _wanted, _lingering = wanted, lingering
    for each in _with_switches(wanted) ^ _told_on:
        tell = containment.contain(each.name, each.on_switch or id, even_if_off=True)
        _hooks.call_as(each.name, tell, each not in _told_on)
        _told_on ^= {each}
    _is_out_of_date = False


def forget_plans() -> None:
    """The rules have changed, so that the next switch must start afresh."""
    global _is_out_of_date
    for cached in (_plan, _with_switches, why_inactive):
        cached.cache_clear()
    _is_out_of_date = True


@cache
def why_inactive(name: str) -> str | None:
    """Why a rule would do nothing in this process even if it were wanted."""
    rule = RULES[name]
    reason = rule.unneeded() or rule.unsupported() or containment.disabled.get(name)
    if reason is not None:
        return reason
    guards = [guard for guard in rule.guards if _can_run(guard)]  # a tracker's make no finding, and do not count
    if not guards:  # a rule may have none of its own, and only widen the others
        needs_native = rule.guards or not _hooks.backend().reads_layout
        return f"it needs the native core, but {_hooks.backend().shortfall}" if needs_native else None
    if "/" not in name and not any(_exists(target) for guard in guards for target in guard.targets):
        return schemas.why_no_schemas() or "this torch has none of the functions that it guards"
    return None


def _exists(target: Operator | str) -> bool:
    if isinstance(target, str):
        return ":" in target or find_target(target) is not None
    if schemas.why_no_schemas():
        return False
    is_bound_by_hand = (route.operator == target.name for route in operators.python_routes())
    return target is EVERY_OPERATOR or schemas.is_defined(target.name) or any(is_bound_by_hand)


def _can_run(guard: Guard) -> bool:
    backend = _hooks.backend()
    is_cached = isinstance(guard, (Check, Precondition)) and guard.cache_by_signature
    compares_geometry = isinstance(guard, (Check, NativeNote)) and guard.outcome >= Outcome.RESHAPED
    needs_layout = handlers.trigger_of(guard).needs_layout or is_cached or compares_geometry
    return guard.runs_on_fallback or (backend.is_native and (backend.reads_layout or not needs_layout))


def _with_trackers(wanted: frozenset[str]) -> list[GuardSet]:
    """The active rules among those that are wanted, and then the trackers that they need."""
    rules = [rule for rule in RULES.values() if rule.name in wanted and why_inactive(rule.name) is None]
    return [*rules, *dict.fromkeys(tracker for rule in rules for tracker in (*rule.needs, INTERLOPERS))]


def members(wanted: frozenset[str], lingering: frozenset[Guard] = frozenset()) -> list[plans.Member]:
    """The guards to attach."""
    left: list[plans.Member] = [
        (rule, guard) for rule, guard in _LINGERING if guard in lingering and why_inactive(rule.name) is None
    ]
    found = [(each, guard) for each in _with_trackers(wanted) for guard in each.guards]
    return [(each, guard) for each, guard in left + found if _can_run(guard)]


@lru_cache(maxsize=16)
def _with_switches(wanted: frozenset[str]) -> frozenset[GuardSet]:
    return frozenset(each for each in _with_trackers(wanted) if each.on_switch)


@lru_cache(maxsize=16)
def _plan(wanted: frozenset[str], lingering: frozenset[Guard]) -> plans.Plan | None:
    _announce(wanted)
    with_kernels = CPP_CALLERS.name in wanted and why_inactive(CPP_CALLERS.name) is None
    found = members(wanted, lingering)
    after_lingering = _notice_idleness if lingering else None
    return plans.Plan(found, with_kernels=with_kernels, after_lingering=after_lingering) if found else None


def _announce(wanted: frozenset[str]) -> None:
    """Say once which of the wanted rules are off, and why."""
    by_reason: dict[str, list[str]] = {}
    for name in sorted(wanted - _announced):
        reason = why_inactive(name)
        if reason is not None and RULES[name].unneeded() is None:
            by_reason.setdefault(reason, []).append(name)
    _announced.update(wanted)
    for reason, names in by_reason.items():
        logger.warning("safetensorops has turned off %s: %s", ", ".join(names), reason)


def _notice_idleness(guard: Check) -> None:
    if guard in _lingering and guard.lingers_while is not None and not guard.lingers_while():
        on_idle()
