"""Remembering a pass by the relations among a call's sizes, so that a new length does not run Python again.

Decoding, serving and batches of varying length meet a new signature in nearly every call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from safetensorops._hooks.contracts import Passes
from safetensorops._hooks.triggers import Trigger
from safetensorops._operators.selectors import EVERYTHING, Argument, Selector

Function = TypeVar("Function", bound=Callable[..., Any])

PASS_AT_THESE_SIZES: Any = object()
"""A pass that rests on more than relations, and so is remembered by the whole signature."""


class Caching(NamedTuple):
    exact: tuple[Argument, ...] = ()
    first_signatures: int = 0


CACHING: dict[Callable[..., Any], Caching] = {}


def by_relations(*exact: Argument, first_signatures: int = 0) -> Callable[[Function], Function]:
    """Declare that a check passes any call that `Passes` counts as one with a call that it has passed.

    So it may compare sizes with 0, 1 and each other for equality, and look freely only at the `exact` arguments.
    A check that can make no such promise, and only samples the calls, says how many `first_signatures` it is to be
    shown in any case. After those, its integer arguments count as sizes too.
    """

    def declare(check: Function) -> Function:
        CACHING[check] = Caching(exact, first_signatures)
        return check

    return declare


class Memo:
    """What one check has passed on one route."""

    def __init__(self, caching: Caching, select: Callable[[tuple[Argument, ...]], Selector], with_floats: bool) -> None:
        self._first_signatures = caching.first_signatures
        self._signatures = Passes(EVERYTHING, with_floats=with_floats)
        is_sampling = bool(caching.first_signatures)
        self._relations = Passes(select(caching.exact), with_floats=with_floats, is_coarse=is_sampling)
        self.unseen: Trigger = self._relations.unseen
        if is_sampling:
            self.unseen &= self._signatures.unseen

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(self._signatures) >= self._first_signatures or not self._signatures.add(args, kwargs):
            self._relations.add(args, kwargs)
