"""Switching the guards on and off: by `install()`, and by open scopes."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from types import ModuleType

from safetensorops._compat import dynamo, process_group
from safetensorops._findings import context, job, project, settings
from safetensorops._findings.context import Scope
from safetensorops._findings.project import Project
from safetensorops._findings.reports import current
from safetensorops._findings.settings import VARIABLE, Options, Policies, Policy
from safetensorops._runtime import plugins
from safetensorops._system import garbage

_INHERITED = Options()

_lock = threading.RLock()
_installed: Options | None = None
_installed_policies: Policies = Policies()
_wanted: frozenset[str] = frozenset()
_needs: dict[object, str] = {}
"""The rule of each open `needing`."""
_is_on_for_needs = _is_switching = _is_stale = False
_project = Project()
_has_read_project = False


def _renew_lock() -> None:
    global _lock, _is_switching
    _lock, _is_switching = threading.RLock(), False  # the lock's holder may not have survived the fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@dynamo.skipped
def install(
    policy: Policy | None = None,
    *,
    strict: bool | None = None,
    rules: Mapping[str, Policy] | None = None,
    repair: bool | None = None,
) -> None:
    """Switch the guards on for the whole process. A second call replaces the options of the first.

    Args:
        policy: `raise` refuses an unsafe call; `warn` and `log` report it and let it go on.
        strict: add the rules that may be slow or refuse a program that works only by luck.
        rules: policies for single rules, such as `{"pool-arguments": "off"}`.
        repair: with False, nothing is rewritten, moved, held or waited for, and such a fault falls under the policy.

    An option that is left out comes from `[tool.safetensorops]` in pyproject.toml; the defaults are `raise`, not
    strict, and with repairs. Whatever the SAFETENSOROPS variable says wins over both.
    """
    options = checked_options(policy, strict, rules, repair)
    _read_project()
    _set_installed(options)


@dynamo.skipped
def uninstall() -> None:
    """Undo `install()`. Open `guard` scopes stay guarded."""
    _forget_project()
    if _installed is not None:
        _set_installed(None)


def reinstall() -> None:
    """Switch on as the variable now says, keeping whatever options the code gave to `install()`."""
    if not _has_read_project:
        _read_project()
    _set_installed(_installed or _INHERITED)


@dynamo.skipped_with_callees
def rules_changed() -> None:
    """Apply `install()` and the open scopes to the engine's rules afresh, as after a third party has added one."""
    if not _engine.cache_info().currsize:
        return  # nothing has been applied yet, and the engine may be in the middle of its import
    with _lock:
        _engine().forget_plans()
        _resolve.cache_clear()
        _set_installed(_installed)


def is_installed() -> bool:
    """Whether any rule is on, through `install()`, the variable or an open `guard` scope."""
    return bool(_wanted)


def drain() -> None:
    """Wait for the asynchronous copies in flight, and let go of their memory."""
    if "safetensorops._runtime.engine" in sys.modules:
        from safetensorops._guards.devices.ledger import LEDGER

        LEDGER.drain()
        _refresh()


@dynamo.skipped_with_callees
def checked_options(policy: object, strict: object, rules: object, repair: object) -> Options:
    options = settings.from_arguments(policy, strict, rules, repair)
    if options.rules:
        settings.check_rule_names(dict(options.rules), _engine().TIERS)
    return options


def load_project() -> Project:
    """Read the project's file, import its plugins and check its names. This switches nothing on."""
    tiers = _engine().TIERS
    found = project.find()
    plugins.load(found)
    found.check_rule_names(tiers)
    return found


@dynamo.skipped_with_callees
def _forget_project() -> None:
    global _has_read_project
    _has_read_project = False
    job.withdraw()


@dynamo.skipped_with_callees
def _read_project() -> None:
    """Never under the lock, since it imports. No mistake in the file can stand in the way of the kill switch."""
    global _project, _has_read_project
    if not settings.from_variable(os.environ.get(VARIABLE, "")).is_kill_switch:
        _project, _has_read_project = load_project(), True
        context.ignores = _project.ignores
        job.hand_down(_project.reading)


def open_scope(scope: Scope) -> None:
    _engine()
    if not _has_read_project:
        _read_project()
    with _lock:
        scope.policies = _policies(_installed, scope.options)
        try:
            scope.is_open = True
            context.open_scopes.append(scope)
            if _needs_more_than_installed(scope):
                _refresh()
        except BaseException:
            close_scope(scope)
            raise


def close_scope(scope: Scope) -> None:
    with _lock:
        scope.is_open = False
        if scope in context.open_scopes:
            context.open_scopes.remove(scope)
        if _needs_more_than_installed(scope):
            _refresh()


@contextmanager
def needing(rule: str) -> Iterator[None]:
    """Have one rule on for the whole process, as the file and the variable allow, whenever nothing else is on."""
    _engine()
    if not _has_read_project:
        _read_project()
    token = object()
    try:
        with _lock:
            _needs[token] = rule
            if not _wanted or (_is_on_for_needs and rule not in _wanted):
                _refresh()
        yield
    finally:
        with _lock:
            _needs.pop(token, None)
            if _is_on_for_needs and rule not in _needs.values():
                _refresh()


def _policies_for_needs() -> Policies:
    if not _needs:
        return Policies()
    resolved = _policies(_installed, _INHERITED)
    policies = Policies({rule: resolved[rule] for rule in tuple(_needs.values()) if rule in resolved})
    policies.repair, policies.strict = resolved.repair, resolved.strict
    return policies


def _needs_more_than_installed(scope: Scope) -> bool:
    return scope.policies is not _installed_policies and not scope.policies.keys() <= _installed_policies.keys()


@cache
def _engine() -> ModuleType:
    """Import the engine, and with it torch. Never under the lock, which would cross the import lock."""
    import torch  # noqa: F401  # first, because the variable may call install() from inside this import

    settings.max_held_bytes()  # so that a mistake in it is not met halfway through importing the guards
    from safetensorops import _hooks
    from safetensorops._hooks import crashes

    # Our thousands of lasting objects would set off a full collection, which would double the time that this takes.
    with garbage.collection_paused():
        from safetensorops._runtime import engine, operators

        operators.python_routes()
        operators.look_for_ops()
    engine.on_idle = _refresh
    _hooks.on_import.append(rules_changed)
    current.on_change = crashes.record_to
    return engine


@dynamo.skipped_with_callees
def _set_installed(options: Options | None) -> None:
    _engine()
    with _lock:
        policies = Policies() if options is None else _policies(options, _INHERITED)
        scoped = {scope: _policies(options, scope.options) for scope in context.open_scopes.copy()}
        previous = _installed, _installed_policies, {scope: scope.policies for scope in scoped}
        try:
            _adopt(options, policies, scoped)
        except BaseException:
            _adopt(*previous)
            raise


def _adopt(options: Options | None, policies: Policies, scoped: Mapping[Scope, Policies]) -> None:
    global _installed, _installed_policies
    _installed, _installed_policies = options, policies
    for scope, scope_policies in scoped.items():
        scope.policies = scope_policies
    _refresh()


def _refresh() -> None:
    """Bring the hooks into line with `install()` and the open scopes."""
    global _is_switching, _is_stale
    with _lock:
        _is_stale = True
        if _is_switching:  # a signal handler or a finalizer has cut in: the interrupted call will go round again
            return
        try:
            _is_switching = True
            while _is_stale:
                _is_stale = False
                _switch(context.open_scopes.copy())
        finally:
            _is_switching = False


def _switch(scopes: list[Scope]) -> None:
    global _wanted, _is_on_for_needs
    wanted = frozenset(_installed_policies).union(*[scope.policies for scope in scopes])
    for_needs = Policies() if wanted else _policies_for_needs()
    wanted = wanted.union(for_needs)
    _engine().switch(wanted)
    _wanted, _is_on_for_needs = wanted, bool(for_needs)
    is_reporting = bool(wanted) and current.begin()
    process_group.on_change(current.note_rank if is_reporting else None)
    # Without install(), threads that have no scope follow the oldest outermost one.
    outermost = (scope.policies for scope in scopes if scope.policies and not scope.is_nested())
    context.process_policies = _installed_policies or next(outermost, for_needs)


def _policies(installed: Options | None, scoped: Options) -> Policies:
    return _resolve(_project.options, installed or _INHERITED, scoped, os.environ.get(VARIABLE, ""))


@lru_cache(maxsize=256)
def _resolve(of_project: Options, installed: Options, scoped: Options, text: str) -> Policies:
    tiers, variable = _engine().TIERS, settings.from_variable(text)
    settings.check_rule_names(dict(scoped.rules), tiers)  # those of a scope that was made while being traced
    settings.check_rule_names(dict(variable.rules), tiers, VARIABLE)
    return settings.resolve(settings.overlay(of_project, installed), scoped, variable, tiers)
