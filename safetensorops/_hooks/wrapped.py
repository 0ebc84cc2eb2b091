"""Hooks through wrapt: for what torch writes in Python, and for everything without the native core."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from safetensorops._compat import dynamo, storages
from safetensorops._compat.switches import torch_function_disabled
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks import proxies
from safetensorops._hooks.core import call_as, operation_checked
from safetensorops._hooks.handlers import Handler, Hook, Outcome, Stage, Target, raw_attribute
from safetensorops._operators.selectors import Selector

__tracebackhide__ = True  # pytest then shows a refusal at the line that made the call

_IMMUTABLE_TYPE = 1 << 8


class _Running(threading.local):
    call: tuple[object, ...] | None = None


_running = _Running()
_IDLE = Hook([])


class _Patch:
    """One wrapper over one attribute. Without handlers it only delegates."""

    is_finalizing = staticmethod(sys.is_finalizing)  # by then this module's globals may be gone

    def __init__(self, target: Target) -> None:
        self.target = target
        self.hook = _IDLE
        self.is_inherited = target.attribute not in vars(target.owner)
        self.original = raw_attribute(target.owner, target.attribute)
        self.wrapper = proxies.make(target, self.original, self._call)

    def is_outermost(self) -> bool:
        return vars(self.target.owner).get(self.target.attribute) is self.wrapper

    def remove(self) -> None:
        self.hook = _IDLE
        if not self.is_outermost():  # another library has patched over us, and its patch stays
            return
        if self.is_inherited:
            delattr(self.target.owner, self.target.attribute)
        else:
            setattr(self.target.owner, self.target.attribute, self.original)

    @dynamo.skipped  # but not its callees: the original may run the user's compiled code
    def _call(self, bound: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, any_fires = args if instance is None else (instance, *args), self.hook.any_fires
        is_passed = self.is_finalizing() or (any_fires is not None and not any_fires(given, kwargs))
        call = None if is_passed else self._begin(given, kwargs)
        if call is None:
            return bound(*args, **kwargs)
        if call.error is None:
            outer = _running.call
            try:
                _running.call = (self, *map(id, call.args))
                if instance is None:
                    call.result = bound(*call.args, **call.kwargs)
                elif call.args[0] is instance:
                    call.result = bound(*call.args[1:], **call.kwargs)
                else:  # a handler has replaced self
                    call.result = self.original(*call.args, **call.kwargs)
            except BaseException as error:
                call.error = error
            finally:
                _running.call = outer
        return call.end()

    @dynamo.skipped_with_callees
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        hook = self.hook
        tests = hook.native_tests or [handler.trigger.may_fire for handler in hook.handlers]
        fired = [handler for handler, fires in zip(hook.handlers, tests, strict=True) if fires(args, kwargs)]
        # A torch function mode or a subclass repeats the user's call from inside the original.
        if not fired or operation_checked() is not None or _running.call == (self, *map(id, args)):
            return None
        call = _Call(self.target.path, args, kwargs)
        call.begin(fired, hook.mutated)
        return call


class _Call:
    """The protocol of `handlers`, as dispatch.c implements it for the native core."""

    def __init__(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operation, self.args, self.kwargs = operation, args, kwargs
        self.result: Any = None
        self.error: BaseException | None = None
        self._pending: list[tuple[Handler, Callable[..., Any]]] = []
        self._snapshot: list[Any] = []

    def begin(self, handlers: list[Handler], mutated: Selector) -> None:
        for handler in handlers:
            if handler.stage is not Stage.BEFORE:
                self._pending.append((handler, handler.callback))
            elif (answer := self._ask(handler.callback, self.args, self.kwargs)) not in (None, True):
                self.args, self.kwargs, finish = answer
                if finish is not None:
                    self._pending.append((handler, finish))
            if self.error is not None:
                return
        if any(handler.outcome >= Outcome.RESHAPED for handler in handlers):
            self._snapshot = call_as(self.operation, _snapshot_of, mutated.pick(self.args, self.kwargs))

    @dynamo.skipped_with_callees
    def end(self) -> Any:
        for handler, callback in reversed(self._pending):
            snapshot = [self._snapshot] if handler.outcome >= Outcome.RESHAPED else []
            if handler.stage is Stage.BEFORE:
                if isinstance(answer := self._ask(callback, self.result, self.error), tuple):
                    (self.result,) = answer
            elif self.error is not None:
                if handler.stage is Stage.FAILED:
                    self._ask(callback, self.args, self.kwargs, self.error, *snapshot)
            elif handler.stage is Stage.RESULT:
                self._ask(callback, self.result)
            elif handler.stage is Stage.AFTER and self._is_of_interest(handler):
                self._ask(callback, self.args, self.kwargs, self.result, *snapshot)
        if self.error is None:
            return self.result
        try:
            raise self.error
        finally:
            self.error = None  # or the traceback would keep the arguments in a cycle

    def _is_of_interest(self, handler: Handler) -> bool:
        return handler.outcome is not Outcome.NOT_SELF or self.result is not self.args[0]

    def _ask(self, callback: Callable[..., Any], *arguments: Any) -> Any:
        try:
            answer = call_as(self.operation, callback, *arguments)
        except BaseException as error:
            answer = error
        if not isinstance(answer, BaseException):
            return answer
        answer.__context__ = self.error or answer.__context__
        self.result, self.error = None, answer
        return None


def _snapshot_of(values: list[Any]) -> list[Any]:
    with torch_function_disabled():
        return [
            (
                value,
                tuple(value.shape),
                value.stride(),
                value.storage_offset(),
                storage.nbytes(),
                storages.address(storage),
            )
            for value in values
            if (storage := storage_of(value)) is not None
        ]


_patches: dict[str, _Patch] = {}
_active: set[_Patch] = set()


def can_patch(target: Target) -> bool:
    return target.owner is not None and not (
        isinstance(target.owner, type) and target.owner.__flags__ & _IMMUTABLE_TYPE
    )


def activate(hooks: Sequence[tuple[Target, Hook]]) -> None:
    """Make exactly these hooks active."""
    stale = set(_active)
    for target, hook in hooks:
        patch = _patches.get(target.path)
        if patch is None or (patch not in _active and not patch.is_outermost()):
            # A wrapper is reused where it can be, so that compiled code finds the object that it knows.
            if patch is None or raw_attribute(target.owner, target.attribute) is not patch.original:
                patch = _patches[target.path] = _Patch(target)
            _active.add(patch)
            setattr(target.owner, target.attribute, patch.wrapper)
        patch.hook = hook
        _active.add(patch)
        stale.discard(patch)
    for patch in stale:
        patch.remove()
        _active.discard(patch)
