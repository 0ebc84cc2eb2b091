"""Which policies hold for the running thread or task."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from safetensorops._findings import FindingLog
from safetensorops._findings.ignores import Ignores
from safetensorops._findings.settings import Options, Policies


class Scope:
    """One entry into `guard`. A task can inherit a scope and outlive it, hence `is_open`."""

    __slots__ = ("is_open", "log", "options", "parent", "policies")

    def __init__(self, options: Options, parent: Scope | None) -> None:
        self.options = options
        self.parent = parent
        self.policies: Policies = Policies()
        self.log = FindingLog()
        self.is_open = False

    def is_nested(self) -> bool:
        """Whether it lies inside an open scope that has rules on."""
        outer = self.parent
        while outer is not None and not (outer.is_open and outer.policies):
            outer = outer.parent
        return outer is not None


current: ContextVar[Scope | None] = ContextVar("safetensorops.scope", default=None)

open_scopes: list[Scope] = []
process_policies: Policies = Policies()
"""For threads that have no scope. It is replaced, never changed in place, so it can be read without a lock."""

ignores = Ignores("", {})
"""Those of the project, which hold in every scope."""

inherited: Callable[[], Scope | None] = lambda: None  # noqa: E731
"""The scope of the thread on whose behalf this one runs backward. The engine sets it."""


def innermost() -> Scope | None:
    scope = current.get() or (inherited() if open_scopes else None)
    while scope is not None and not scope.is_open:
        scope = scope.parent
    return scope


def policies() -> Policies:
    scope = innermost()
    return process_policies if scope is None else scope.policies


def policy_of(rule: str) -> str:
    scope = innermost() if open_scopes else None  # every check asks, and most run outside any scope
    return (process_policies if scope is None else scope.policies).get(rule, "off")


def listening_scopes() -> list[Scope]:
    """Who hears of a finding made here. Threads with no scope, such as autograd's, report to all."""
    chain = []
    scope = innermost()
    while scope is not None:
        if scope.is_open:
            chain.append(scope)
        scope = scope.parent
    return chain or open_scopes.copy()
