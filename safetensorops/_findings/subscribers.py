"""Callbacks that hear of each finding, for monitoring."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar

from safetensorops._findings import Finding
from safetensorops._findings.interruptions import is_interruption

logger = logging.getLogger("safetensorops")

_is_telling = ContextVar("safetensorops.is_telling", default=False)


class _Subscription:
    def __init__(self, callback: Callable[[Finding], object]) -> None:
        self._callback = callback
        self._has_failed = False

    def deliver(self, finding: Finding) -> None:
        try:
            self._callback(finding)
        except Exception as error:
            if is_interruption(error):
                raise
            if not self._has_failed:
                self._has_failed = True
                logger.exception("the subscriber %r failed; its further errors are not logged", self._callback)

    def unsubscribe(self) -> None:
        subscriptions.pop(self, None)


subscriptions: dict[_Subscription, None] = {}


def subscribe(callback: Callable[[Finding], object]) -> Callable[[], None]:
    """Call `callback(finding)` at each occurrence of a finding. Returns a function that unsubscribes.

    It is called in the thread that made the finding, under every policy, and before any error is raised.
    An exception from it is logged once and goes no further.
    """
    if not callable(callback) or inspect.iscoroutinefunction(callback):
        raise TypeError(f"subscribe takes a plain function of one Finding, not {callback!r}")
    subscription = _Subscription(callback)
    subscriptions[subscription] = None
    return subscription.unsubscribe


def tell(finding: Finding) -> None:
    if _is_telling.get():  # a callback's own unsafe call would call it again, without end
        return
    try:
        _is_telling.set(True)
        for subscription in list(subscriptions):
            subscription.deliver(finding)
    finally:
        _is_telling.set(False)
