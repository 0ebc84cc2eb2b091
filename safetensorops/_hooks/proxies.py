"""The objects that stand in torch's namespaces for a wrapped hook. They give away as little as they can."""

from __future__ import annotations

import pkgutil
import types
from collections.abc import Callable
from typing import Any

import wrapt

from safetensorops._compat import dynamo
from safetensorops._hooks.handlers import Target

Interceptor = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]
"""wrapt's protocol: the bound original, the instance or None, and the other arguments."""

_FunctionWrapper: Any = wrapt.FunctionWrapper
_BoundFunctionWrapper: Any = wrapt.BoundFunctionWrapper
_ObjectProxy: Any = wrapt.ObjectProxy


def make(target: Target, original: Any, intercept: Interceptor) -> Any:
    if isinstance(original, types.GetSetDescriptorType):
        return _NativeProperty(original, intercept)
    is_native_method = isinstance(original, (types.MethodDescriptorType, types.WrapperDescriptorType))
    is_alias = (
        isinstance(target.owner, types.ModuleType)
        and isinstance(original, types.FunctionType)
        and original.__module__ != target.owner.__name__
    )
    proxy = (_NativeMethod if is_native_method else _Alias if is_alias else _Function)(original, intercept)
    proxy._self_path = target.path
    return proxy


class _BoundMethod(_BoundFunctionWrapper):  # type: ignore[misc]
    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._self_instance is None:
            return self._self_parent.__reduce_ex__(protocol)
        return getattr, (self._self_instance, self.__name__)

    __copy__ = __deepcopy__ = None  # wrapt's own raise; without them, `copy` does as pickle does


class _Function(_FunctionWrapper):  # type: ignore[misc]
    """Unlike a bare wrapt proxy it can be copied and pickled, as in `pool.submit(torch.save, ...)`."""

    __bound_function_wrapper__ = _BoundMethod
    __copy__ = __deepcopy__ = None
    # At exit, a finalizer may call a hooked method after this module's globals are gone.
    _function_type, _method_type = types.FunctionType, types.MethodType

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pkgutil.resolve_name, (self._self_path,)

    @dynamo.skipped
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if not isinstance(self.__wrapped__, self._function_type):
            return super().__get__(instance, owner)
        # As a function does. Cloudpickle copies the code of one that is not the same object on each look-up, and the
        # compiler traces no other kind of bound method.
        return self if instance is None else self._method_type(self, instance)


class _Alias(_Function):
    """For a function that is wrapped where it was imported. Cloudpickle looks for it in the module that it names."""

    def __getattribute__(self, name: str) -> Any:
        return self._self_path.rpartition(".")[0] if name == "__module__" else super().__getattribute__(name)


class _NativeMethod(_Function):
    """Only instances see the hook. Lazy modules, modes and the compiler know `Tensor.to` by its identity."""

    @dynamo.skipped
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.__wrapped__ if instance is None else super().__get__(instance, owner)


class _NativeProperty(_ObjectProxy):  # type: ignore[misc]
    """The same for a property, of which only the setter is hooked."""

    def __init__(self, original: Any, intercept: Interceptor) -> None:
        super().__init__(original)
        self._self_intercept = intercept

    @dynamo.skipped
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.__wrapped__.__get__(instance, owner)

    @dynamo.skipped
    def __set__(self, instance: Any, value: Any) -> None:
        self._self_intercept(self.__wrapped__.__set__, None, (instance, value), {})

    def __delete__(self, instance: Any) -> None:
        self.__wrapped__.__delete__(instance)
