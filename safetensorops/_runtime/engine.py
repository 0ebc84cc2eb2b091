"""Attaches the guards of the wanted rules to hooks. Callers serialise their calls."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any

from safetensorops import _guards, _hooks
from safetensorops._checking.containment import contain
from safetensorops._checking.rule import Followup, Guard, Rule
from safetensorops._compat import dynamo
from safetensorops._findings.reporting import logger
from safetensorops._hooks.handlers import Handler, Hook, Outcome, Stage, Target, find_target


def _discover() -> dict[str, Rule]:
    modules = [importlib.import_module(m.name) for m in pkgutil.walk_packages(_guards.__path__, f"{_guards.__name__}.")]
    found = [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]
    return {rule.name: rule for rule in sorted(found, key=lambda rule: rule.name)}


RULES = _discover()
TIERS = {name: rule.strict for name, rule in RULES.items()}
_LINGERING = [(rule, guard) for rule in RULES.values() for guard in rule.guards if guard.lingers_while]

_wanted: frozenset[str] = frozenset()
_lingering: frozenset[Guard] = frozenset()
_is_half_switched = False  # as a child finds it that was forked during another thread's switch
_announced: set[str] = set()

on_idle: Callable[[], None] = lambda: None  # noqa: E731
"""Called, from inside a hook, when guards that only lingered have nothing left to do."""


def switch(wanted: frozenset[str]) -> None:
    """Make exactly these rules' hooks active, and any that must linger. All or nothing."""
    global _wanted, _lingering, _is_half_switched
    lingering = frozenset(
        guard for rule, guard in _LINGERING if rule.name not in wanted and guard.lingers_while and guard.lingers_while()
    )
    if wanted == _wanted and lingering == _lingering and not _is_half_switched:
        return
    plan, _is_half_switched = _plan(wanted, lingering), True
    try:
        _hooks.activate(plan)
    except BaseException:
        _hooks.activate(_plan(_wanted, _lingering))
        raise
    changed, _wanted, _lingering = wanted ^ _wanted, wanted, lingering
    _is_half_switched = False
    for name in changed:
        if (on_switch := RULES[name].on_switch) and why_inactive(name) is None:
            _hooks.call_as(name, contain(name, on_switch, even_if_off=True), (name in wanted,), {})


@cache
def why_inactive(name: str) -> str | None:
    """Why a rule would do nothing in this process even if it were wanted."""
    rule = RULES[name]
    reason = rule.unneeded() or rule.unsupported()
    if reason is not None:
        return reason
    guards = [guard for guard in rule.guards if _can_run(guard)]
    if not guards:
        return f"it needs the native core, but {_hooks.backend().shortfall}"
    if not any(next(_targets(guard), None) for guard in guards):
        return "this torch has none of the functions that it guards"
    return None


def _can_run(guard: Guard) -> bool:
    backend = _hooks.backend()
    needs_layout = guard.when.needs_layout or guard.outcome is Outcome.RESHAPED
    return guard.core or (backend.is_native and (backend.reads_layout or not needs_layout))


def _targets(guard: Guard) -> Iterator[Target]:
    return filter(None, map(find_target, guard.targets))


@lru_cache(maxsize=16)
def _plan(wanted: frozenset[str], lingering: frozenset[Guard]) -> _hooks.Plan:
    _announce(wanted)
    return _hooks.prepare(hooks_for(wanted, lingering))


def hooks_for(wanted: frozenset[str], lingering: frozenset[Guard] = frozenset()) -> list[Hook]:
    hooks: dict[object, Hook] = {}
    for rule in RULES.values():
        for guard in rule.guards:
            if (rule.name in wanted or guard in lingering) and why_inactive(rule.name) is None and _can_run(guard):
                handler = _handler(rule, guard)
                for target in _targets(guard):
                    handlers = hooks.setdefault(target.identity, Hook(target, [])).handlers
                    if handler not in handlers:  # one callable can go by several names
                        handlers.append(handler)
    return list(hooks.values())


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


@cache
def _handler(rule: Rule, guard: Guard) -> Handler:
    callback = contain(rule.name, guard.check, even_if_off=guard.lingers_while is not None, bare=guard.bare)
    if guard.stage is Stage.BEFORE and not guard.bare:
        callback = _with_followup(rule, callback)
    if guard.lingers_while is not None:
        callback = _noticing_idleness(guard, guard.lingers_while, callback)
    return Handler(guard.when, dynamo.skipped_with_callees(callback), guard.stage, guard.outcome)


def _with_followup(rule: Rule, run: Callable[..., Any]) -> Callable[..., Any]:
    # What a check has begun is finished even if its rule is switched off meanwhile.
    run_ending = contain(rule.name, _end, even_if_off=True)

    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        followup = run(args, kwargs)
        if not isinstance(followup, Followup):
            return followup if isinstance(followup, BaseException) else None
        return (
            args if followup.args is None else followup.args,
            kwargs if followup.kwargs is None else followup.kwargs,
            partial(_finish, run_ending, followup) if followup.after or followup.failed else None,
        )

    return before


@dynamo.skipped_with_callees
def _finish(run_ending: Callable[..., Any], followup: Followup, result: Any, error: BaseException | None) -> Any:
    return run_ending((followup, result, error), {})


def _end(followup: Followup, result: Any, error: BaseException | None) -> None:
    if error is None and followup.after is not None:
        followup.after(result)
    elif error is not None and followup.failed is not None:
        followup.failed(error)


def _noticing_idleness(guard: Guard, is_busy: Callable[[], bool], run: Callable[..., Any]) -> Callable[..., Any]:
    def callback(*arguments: Any) -> Any:
        answer = run(*arguments)
        if guard in _lingering and not is_busy():
            on_idle()
        return answer

    return callback
