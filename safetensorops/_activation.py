"""Switching the guards on and off: by `install()`, and by open scopes."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping
from functools import cache, lru_cache
from types import ModuleType

from safetensorops import _context, _settings
from safetensorops._context import Scope
from safetensorops._settings import VARIABLE, Options, Policy

_lock = threading.RLock()
_installed: Options | None = None
_installed_policies: Mapping[str, str] = {}
_wanted: frozenset[str] = frozenset()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # its holder may not have survived the fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def install(policy: Policy = "raise", *, strict: bool = False, rules: Mapping[str, Policy] | None = None) -> None:
    """Switch the guards on for the whole process. A second call replaces the options of the first.

    Args:
        policy: `raise` refuses an unsafe call; `warn` and `log` report it and let it go on.
        strict: add the rules that may be slow or refuse a program that works only by luck.
        rules: policies for single rules, such as `{"pool-arguments": "off"}`.

    Whatever the SAFETENSOROPS variable says wins over these options.
    """
    _set_installed(checked_options(policy, strict, rules))


def uninstall() -> None:
    """Undo `install()`. Open `guard` scopes stay guarded."""
    if _installed is not None:
        _set_installed(None)


def is_installed() -> bool:
    """Whether any rule is on, through `install()`, the variable or an open `guard` scope."""
    return bool(_wanted)


def drain() -> None:
    """Wait for the asynchronous copies in flight, and let go of their memory."""
    if "safetensorops._engine" in sys.modules:
        _refresh()


def checked_options(policy: object, strict: object, rules: object) -> Options:
    options = _settings.from_arguments(policy, strict, rules)
    if options.rules:
        _settings.check_rule_names(options, _engine().TIERS)
    return options


def open_scope(scope: Scope) -> None:
    _engine()
    with _lock:
        scope.policies = _policies(_installed, scope.options)
        _apply(_installed_policies, (*_context.open_scopes, scope))
        scope.is_open = True


def close_scope(scope: Scope) -> None:
    with _lock:
        scope.is_open = False
        _apply(_installed_policies, tuple(other for other in _context.open_scopes if other is not scope))


@cache
def _engine() -> ModuleType:
    """Import the engine, and with it torch. Never under the lock, which would cross the import lock."""
    import torch  # noqa: F401  # first, because the variable may call install() from inside this import

    from safetensorops import _engine as engine

    engine.on_idle = _refresh
    return engine


def _set_installed(options: Options | None) -> None:
    global _installed, _installed_policies
    _engine()
    with _lock:
        policies = {} if options is None else _policies(options, Options())
        previous = [(scope, scope.policies) for scope in _context.open_scopes]
        try:
            for scope in _context.open_scopes:
                scope.policies = _policies(options, scope.options)
            _apply(policies, _context.open_scopes)
        except BaseException:
            for scope, scope_policies in previous:
                scope.policies = scope_policies
            raise
        _installed, _installed_policies = options, policies


def _refresh() -> None:
    with _lock:
        _apply(_installed_policies, _context.open_scopes)


def _apply(installed: Mapping[str, str], scopes: tuple[Scope, ...]) -> None:
    global _wanted
    wanted = frozenset(installed).union(*[scope.policies for scope in scopes])
    _engine().switch(wanted)
    _wanted, _context.open_scopes = wanted, scopes
    # Without install(), threads that have no scope follow the oldest outermost one.
    outermost = (scope.policies for scope in scopes if scope.parent is None and scope.policies)
    _context.process_policies = installed or next(outermost, {})


def _policies(installed: Options | None, scoped: Options) -> Mapping[str, str]:
    return _resolve(installed or Options(), scoped, os.environ.get(VARIABLE, ""))


@lru_cache(maxsize=256)
def _resolve(installed: Options, scoped: Options, text: str) -> Mapping[str, str]:
    tiers = _engine().TIERS
    try:
        variable = _settings.parse(text)
        _settings.check_rule_names(variable, tiers)
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from None
    return _settings.resolve(installed, scoped, variable, tiers)
