"""`guard`: the guards for the length of a block or a call.

Hooks cannot see inside a compiled graph, so where torch.compile traces a scope it finds nothing to do.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from typing import Any, TypeVar, overload

from typing_extensions import ParamSpec

from safetensorops._compat import dynamo
from safetensorops._findings import Finding, context, settings
from safetensorops._findings.context import Scope
from safetensorops._findings.settings import Options, Policy
from safetensorops._runtime import activation

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@overload
def guard(
    policy: Callable[Arguments, Result],
    /,
    *,
    strict: bool | None = None,
    rules: Mapping[str, Policy] | None = None,
    repair: bool | None = None,
) -> Callable[Arguments, Result]: ...
@overload
def guard(
    policy: Policy | None = None,
    *,
    strict: bool | None = None,
    rules: Mapping[str, Policy] | None = None,
    repair: bool | None = None,
) -> Guarding: ...
@dynamo.skipped
def guard(policy: Any = None, *, strict: Any = None, rules: Any = None, repair: Any = None) -> Any:
    """Guard a block or a function, with the options of `install()`.

    Use it as `@guard`, `@guard("warn")` or `with guard() as found:`, where `found` is the list of
    the block's findings. An option that is left out is inherited from the enclosing scope or from
    `install()`. The hooks are on for the whole process while any scope is open; a nested scope's
    options hold for its own thread or task.
    """
    if callable(policy) or isinstance(policy, classmethod):
        return guard(strict=strict, rules=rules, repair=repair)(policy)
    if dynamo.is_dynamo_tracing():
        return Guarding(policy, strict, () if rules is None else tuple(rules.items()), repair)
    return Guarding(*activation.checked_options(policy, strict, rules, repair))


class Guarding:
    """What `guard(...)` returns. It can be entered any number of times, from any thread."""

    @dynamo.skipped
    def __init__(
        self, policy: str | None, strict: bool | None, rules: tuple[tuple[str, str], ...], repair: bool | None
    ) -> None:
        self._options = Options(policy, strict, rules, repair)
        self._entered: list[Scope] = []

    @dynamo.skipped
    def __enter__(self) -> list[Finding]:
        if dynamo.is_dynamo_tracing():
            return []
        scope = _enter(self._options)
        self._entered.append(scope)
        return scope.log.entries

    @dynamo.skipped
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not dynamo.is_dynamo_tracing():
            _leave_one_of(self._entered)

    @dynamo.skipped
    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        return function if dynamo.is_dynamo_tracing() else _decorate(function, self._options)


@dynamo.skipped_with_callees
def _enter(options: Options) -> Scope:
    parent = context.innermost()
    scope = Scope(options if parent is None else settings.overlay(parent.options, options), parent)
    activation.open_scope(scope)
    context.current.set(scope)
    return scope


@dynamo.skipped_with_callees
def _leave(scope: Scope) -> None:
    if context.current.get() is scope:
        context.current.set(scope.parent)
    activation.close_scope(scope)


@dynamo.skipped_with_callees
def _leave_one_of(entered: list[Scope]) -> None:
    if not entered:  # it was entered while being traced
        return
    scope = context.current.get()
    while scope is not None and scope not in entered:
        scope = scope.parent
    scope = scope or entered[-1]  # a block inside a generator can end in another context than it began in
    entered.remove(scope)
    _leave(scope)


class _Resumption:
    """The scope of a generator: open while its body runs, and closed while it is suspended."""

    @dynamo.skipped
    def __init__(self, options: Options) -> None:
        self._options = options
        self._inner: Scope | None = None  # a scope of the body's own, from inside which it has yielded

    @dynamo.skipped_with_callees
    def __enter__(self) -> None:
        self._callers = context.current.get()
        if self._inner is None:
            self._scope: Scope = _enter(self._options)
        else:
            activation.open_scope(self._scope)
            context.current.set(self._inner)

    @dynamo.skipped_with_callees
    def __exit__(self, *exception: object) -> None:
        innermost = context.current.get()
        self._inner = None if innermost is self._scope else innermost
        context.current.set(self._callers)
        activation.close_scope(self._scope)


@dynamo.skipped_with_callees
def _decorate(function: Any, options: Options) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_decorate(function.__func__, options))
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"guard decorates functions and methods, not {function!r}")
    if inspect.isgeneratorfunction(function):
        wrap = _wrap_generator
    elif inspect.isasyncgenfunction(function):
        wrap = _wrap_async_generator
    elif inspect.iscoroutinefunction(function):
        wrap = _wrap_coroutine
    else:
        wrap = _wrap_function
    dynamo.skip_as_soon_as_possible()
    # The attributes of a callable object, such as a Module, are not the wrapper's to copy.
    updated = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
    return functools.update_wrapper(dynamo.skipped(wrap(function, options)), function, updated=updated)


def _wrap_function(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if dynamo.is_dynamo_tracing():
            return function(*args, **kwargs)
        scope = _enter(options)
        try:
            return function(*args, **kwargs)
        finally:
            _leave(scope)

    return guarded


def _wrap_coroutine(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        with Guarding(*options):
            return await function(*args, **kwargs)

    return guarded


def _wrap_generator(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        body = function(*args, **kwargs)
        if dynamo.is_dynamo_tracing():
            return (yield from body)
        del args, kwargs
        # Values pass through a list and are popped, so that this frame keeps no batch or exception alive.
        passing: list[Any] = [None]
        scope, resume = _Resumption(options), body.send
        while True:
            try:
                with scope:
                    passing.append(resume(passing.pop()))
            except StopIteration as end:
                return end.value
            try:
                passing.append((yield passing.pop()))
                resume = body.send
            except BaseException as error:  # GeneratorExit too: the body cleans up under guard
                passing.append(error)
                resume = body.throw

    return guarded


def _wrap_async_generator(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        body, scope, passing = function(*args, **kwargs), _Resumption(options), []
        del args, kwargs
        step = _first_step_unknown_to_the_loop(body)
        while True:
            try:
                with scope:
                    passing.append(await step)
            except StopAsyncIteration:
                return
            finally:
                del step
            try:
                step = body.asend((yield passing.pop()))
            except BaseException as error:
                step = body.athrow(error)

    return guarded


def _first_step_unknown_to_the_loop(body: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """An event loop closes every generator that it knows of, but the body is its wrapper's to close."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return body.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
