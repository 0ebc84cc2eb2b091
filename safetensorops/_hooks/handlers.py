"""The interface that both hook backends implement.

A BEFORE handler is called as `callback(args, kwargs)`, with self among the args. It returns None, or
`(args, kwargs, finish)` to replace the arguments; `finish(result, error)`, unless None, is called when
the call has ended. AFTER and FAILED handlers are called as `callback(args, kwargs, result_or_error)`.
Any of these may return an exception, with which the call then fails. Handlers start in order and
finish in reverse, and their own calls of torch are not hooked.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from safetensorops._hooks.triggers import Trigger


class Stage(IntEnum):
    BEFORE = 0
    AFTER = 1
    FAILED = 2


class Outcome(IntEnum):
    """A filter for AFTER and FAILED handlers, applied when the call has ended."""

    ANY = 0
    NOT_SELF = 1
    """The method returned something other than its self."""
    RESHAPED = 2
    """The geometry of `out`, or else of self, has changed. Native only.

    The handler gets a further argument: per tensor, None or its former
    (sizes, strides, offset, storage size, storage address).
    """


class Handler(NamedTuple):
    trigger: Trigger
    callback: Callable[..., Any]
    stage: Stage
    outcome: Outcome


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


class Hook(NamedTuple):
    target: Target
    handlers: list[Handler]


def raw_attribute(owner: Any, name: str) -> Any:
    """An attribute as it is stored, without binding it; None if there is none."""
    if not isinstance(owner, type):
        return getattr(owner, name, None)
    return next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), None)


@cache
def find_target(path: str) -> Target | None:
    """Look up a dotted path among the modules that are already imported."""
    root, *middle, attribute = path.split(".")
    owner: Any = sys.modules.get(root)
    for name in middle:
        owner = getattr(owner, name, None)
    if owner is None or raw_attribute(owner, attribute) is None:
        return None
    return Target(path, owner, attribute, _native_object(owner, attribute))


def _native_object(owner: Any, attribute: str) -> Any:
    found = raw_attribute(owner, attribute)
    if isinstance(owner, type) and owner.__module__ == "torch":
        # Another library may have overridden a method of Tensor in Python: it still ends in the C one.
        inherited = (vars(base).get(attribute) for base in owner.__mro__ if base.__module__ == "torch._C")
        found = next(filter(None, inherited), found)
    elif getattr(owner, "__name__", None) == "torch" and _is_another_librarys(found):
        found = getattr(owner._C._VariableFunctions, attribute, found)  # likewise for a function
    if type(found) is staticmethod or type(found).__name__ == "instancemethod":  # the latter is pybind11's
        found = found.__func__
    return found if issubclass(type(found), _NATIVE_KINDS) else None


def _is_another_librarys(function: Any) -> bool:
    """Judged by where its code lives, since a wrapper copies the names of what it wraps."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package != "torch" and not issubclass(type(function), _NATIVE_KINDS)
