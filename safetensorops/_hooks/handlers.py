"""The interface that both hook backends implement.

A BEFORE handler is called as `callback(args, kwargs)`, with self among the args. It returns None; or True, if it need
not see this signature again; or `(args, kwargs, finish)` to replace the arguments. `finish(result, error)`, unless
None, is called when the call has ended, and may return `(another_result,)`. AFTER and FAILED handlers are called as
`callback(args, kwargs, result_or_error)`, and RESULT handlers as `callback(result)`. Any of these may return an
exception, with which the call then fails. Handlers start in order and finish in reverse, and their own calls of torch
are not hooked.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from safetensorops._compat import private
from safetensorops._hooks.triggers import Trigger
from safetensorops._operators.selectors import NOTHING, Selector


class Stage(IntEnum):
    BEFORE = 0
    AFTER = 1
    FAILED = 2
    RESULT = 3
    """For bookkeeping in C, to which the arguments are of no use."""


class Outcome(IntEnum):
    """A filter for AFTER and FAILED handlers, applied when the call has ended."""

    ANY = 0
    NOT_SELF = 1
    """The call returned something other than its first argument."""
    ON_DEVICE = 2
    """It returned a tensor that is not in host memory. Only the native core tests this."""
    RESHAPED = 3
    """The geometry of a tensor among the hook's `mutated` arguments has changed.

    The handler gets a further argument, with each such tensor as it was before, changed or not:
    a list of (tensor, sizes, strides, offset, storage size, storage address).
    """
    OVERRUNS = 4
    """One of them reaches beyond its storage. The handler gets the same list."""


class CacheKey(IntEnum):
    """Which signatures a BEFORE handler's passes are remembered by."""

    NONE = 0
    WITHOUT_FLOATS = 1
    """For a check that looks at no float, so that a learning rate does not make each call new."""
    WITH_FLOATS = 2


class Handler(NamedTuple):
    trigger: Trigger
    callback: Callable[..., Any]
    stage: Stage = Stage.BEFORE
    outcome: Outcome = Outcome.ANY
    cache_key: CacheKey = CacheKey.NONE


class Hook(NamedTuple):
    handlers: list[Handler]
    mutated: Selector = NOTHING
    sees_checks: bool = False
    """Whether it also fires for the calls that other handlers make."""
    native_tests: tuple[Callable[[tuple[Any, ...], dict[str, Any]], bool], ...] = ()
    """For a wrapped callable, the handlers' triggers as the native core tests them."""
    any_fires: Callable[[tuple[Any, ...], dict[str, Any]], bool] | None = None
    """All of those in one."""


_NATIVE_KINDS = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.GetSetDescriptorType,
    types.WrapperDescriptorType,
)


class Target(NamedTuple):
    """A function, a method or the setter of a property."""

    path: str
    owner: Any
    attribute: str
    native: Any
    """The object implemented in C, or None for one that is written in Python."""

    @property
    def identity(self) -> object:
        return (self.owner, self.attribute) if self.native is None else id(self.native)


def raw_attribute(owner: Any, name: str) -> Any:
    """An attribute as it is stored, without binding it; None if there is none."""
    if not isinstance(owner, type):
        return getattr(owner, name, None)
    return next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), None)


_targets: dict[str, Target] = {}


def find_target(path: str) -> Target | None:
    """Look up "torch.Tensor.to", or "package.module:Class.method", among the modules that are already imported."""
    if path not in _targets:
        module, colon, rest = path.partition(":")
        home, _, attribute = (rest if colon else path).rpartition(".")
        owner = private.find(f"{module}:{home}" if colon else home)
        if owner is None or raw_attribute(owner, attribute) is None:
            return None
        _targets[path] = Target(path.replace(":", "."), owner, attribute, _native_object(owner, attribute))
    return _targets[path]


def _native_object(owner: Any, attribute: str) -> Any:
    found = raw_attribute(owner, attribute)
    if isinstance(owner, type) and owner.__module__ == "torch":
        # Another library may have overridden a method of Tensor in Python: it still ends in the C one.
        inherited = (vars(base).get(attribute) for base in owner.__mro__ if private.is_native_class(base))
        found = next(filter(None, inherited), found)
    elif getattr(owner, "__name__", None) == "torch" and _is_another_librarys(found):
        found = private.native_function(attribute) or found  # likewise for a function
    if type(found) is staticmethod or type(found).__name__ == "instancemethod":  # the latter is pybind11's
        found = found.__func__
    if attribute == "__setattr__" and type(found) is types.FunctionType:
        return found  # a slot calls it through its vectorcall field, as it would a builtin
    return found if issubclass(type(found), _NATIVE_KINDS) else None


def _is_another_librarys(function: Any) -> bool:
    """Judged by where its code lives, since a wrapper copies the names of what it wraps."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package != "torch" and not issubclass(type(function), _NATIVE_KINDS)
