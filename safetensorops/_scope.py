"""`guard`: the guards for the length of a block or a call."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast, overload

from safetensorops import _activation, _context, _settings
from safetensorops._context import Scope
from safetensorops._findings import Finding
from safetensorops._settings import Options, Policy

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def guard(policy: Function, /) -> Function: ...
@overload
def guard(
    policy: Policy | None = None, *, strict: bool | None = None, rules: Mapping[str, Policy] | None = None
) -> Guarding: ...
def guard(policy: Any = None, *, strict: Any = None, rules: Any = None) -> Any:
    """Guard a block or a function, with the options of `install()`.

    Use it as `@guard`, `@guard("warn")` or `with guard() as found:`, where `found` is the list of
    the block's findings. An option that is left out is inherited from the enclosing scope or from
    `install()`. The hooks are on for the whole process while any scope is open; a nested scope's
    options hold for its own thread or task.
    """
    if callable(policy) or isinstance(policy, classmethod):
        return guard(strict=strict, rules=rules)(policy)
    if _is_being_compiled():
        return Guarding(Options())
    return Guarding(_activation.checked_options(policy, strict, rules))


class Guarding:
    """What `guard(...)` returns. It can be entered any number of times, from any thread."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._entered: list[Scope] = []

    def __enter__(self) -> list[Finding]:
        if _is_being_compiled():
            return []
        scope = _enter(self._options)
        self._entered.append(scope)
        return scope.log.entries

    def __exit__(self, *exception: object) -> None:
        if _is_being_compiled():
            return
        # A block inside a generator can end in another context than the one it began in.
        scope = next((s for s in _context.listening_scopes() if s in self._entered), None) or self._entered[-1]
        self._entered.remove(scope)
        _leave(scope)

    def __call__(self, function: Function) -> Function:
        if isinstance(function, (staticmethod, classmethod)):
            return cast(Function, type(function)(self(function.__func__)))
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
        # The attributes of a callable object, such as a Module, are not the wrapper's to copy.
        updated = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
        return cast(Function, functools.update_wrapper(wrap(function, self._options), function, updated=updated))


def _is_being_compiled() -> bool:
    """True only in the eyes of torch.compile, while it traces: it must find nothing to trace here."""
    compat = sys.modules.get("safetensorops._compat.dynamo")
    return compat is not None and compat.is_tracing()


def _new_scope(options: Options) -> Scope:
    parent = _context.innermost()
    return Scope(options if parent is None else _settings.overlay(parent.options, options), parent)


def _enter(options: Options) -> Scope:
    scope = _new_scope(options)
    _activation.open_scope(scope)
    _context.current.set(scope)
    return scope


def _leave(scope: Scope) -> None:
    if _context.current.get() is scope:
        _context.current.set(scope.parent)
    _activation.close_scope(scope)


class _Resumable:
    """The scope of a generator: open while its body runs, and closed while it is suspended."""

    def __init__(self, options: Options) -> None:
        self._scope = _new_scope(options)
        self._innermost: Scope | None = self._scope  # the body may yield from inside a scope of its own

    @contextmanager
    def running(self) -> Iterator[None]:
        _activation.open_scope(self._scope)
        callers = _context.current.get()
        _context.current.set(self._innermost)
        try:
            yield
        finally:
            self._innermost = _context.current.get()
            _context.current.set(callers)
            _activation.close_scope(self._scope)


def _wrap_function(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if _is_being_compiled():
            return function(*args, **kwargs)
        scope = _enter(options)
        try:
            return function(*args, **kwargs)
        finally:
            _leave(scope)

    return guarded


def _wrap_coroutine(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        with Guarding(options):
            return await function(*args, **kwargs)

    return guarded


def _wrap_generator(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        body, scope = function(*args, **kwargs), _Resumable(options)
        resume, given = body.send, None
        while True:
            try:
                with scope.running():
                    produced = [resume(given)]
            except StopIteration as end:
                return end.value
            try:
                resume, given = body.send, (yield produced.pop())  # popped, so as not to keep a batch alive
            except BaseException as error:  # GeneratorExit too: the body cleans up under guard
                resume, given = body.throw, error

    return guarded


def _wrap_async_generator(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        body, scope = function(*args, **kwargs), _Resumable(options)
        resume, given = body.asend, None
        while True:
            try:
                with scope.running():
                    produced = [await resume(given)]
            except StopAsyncIteration:
                return
            try:
                resume, given = body.asend, (yield produced.pop())
            except BaseException as error:
                resume, given = body.athrow, error

    return guarded
