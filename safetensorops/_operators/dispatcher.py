"""Python kernels in the dispatcher, through which TorchScript, backward and C++ reach a hook.

They sit at BackendSelect, which every call passes just before its backend's kernel, and which only factories use.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch

from safetensorops._compat import dynamo, private
from safetensorops._compat.switches import torch_function_disabled
from safetensorops._compat.tensors import DTYPES_OF_NUMBERS
from safetensorops._operators import aliasing, schemas
from safetensorops._operators.routes import Style, ops_route
from safetensorops._operators.schemas import Schema
from safetensorops._system import garbage

SCRIPT_CALLS = ("torch._C.ScriptFunction.__call__", "torch._C.ScriptMethod.__call__")

_KEY, _PYTHON_DISPATCHER = "BackendSelect", "PythonDispatcher"
_COMPOSITES = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
_has_kernel = private.needed("torch._C._dispatch_has_kernel_for_dispatch_key")
_handle_of = private.needed("torch._C._dispatch_find_schema_or_throw")
_keys_after = private.needed("torch._C._dispatch_keyset_full_after")
_overload_of = private.needed("torch._C._get_operation_overload")
_push_mode = private.needed("torch._C._push_on_torch_dispatch_stack")
_pop_mode = private.needed("torch._C._pop_torch_dispatch_stack")
_count_modes = private.needed("torch._C._len_torch_dispatch_stack")
_takes_numbers = private.optional("torch._C._should_allow_numbers_as_tensors", lambda name: False)
_force_keys = private.optional("torch._C._ForceDispatchKeyGuard")
_share_kernel = private.optional("torch._C._dispatch_get_computed_kernel_for_dispatch_key")

KERNELS_STAY = _share_kernel is None
"""Another thread may be inside a kernel, waiting for the GIL. Where that cannot be kept alive, it is never removed."""

# Where threads and pools call their task. A builtin, as in `pool.submit(torch.add, a, b)`, adds no frame of its own.
_TASK_RUNNERS = frozenset({"run", "worker", "mapstar", "starmapstar"})


def why_no_kernels() -> str | None:
    if "with_keyset" not in inspect.signature(torch.library.Library.impl).parameters:
        return "this torch cannot redispatch from Python"
    return schemas.why_no_schemas() or private.lacking(
        "torch._C._dispatch_has_kernel",
        "torch._C._dispatch_has_kernel_for_dispatch_key",
        "torch._C._dispatch_find_schema_or_throw",
        "torch._C._dispatch_keyset_full_after",
        "torch._C._get_operation_overload",
    )


def _wraps_numbers(schema: Schema) -> bool:
    return schema.operator.startswith("aten::") and bool(_takes_numbers(schema.operator.removeprefix("aten::")))


def _would_promote_otherwise(schema: Schema) -> bool:
    """Whether another overload hands it numbers, as `t % 3` does, which it could pass on only as true tensors."""
    if not schema.operator.startswith("aten::") or _wraps_numbers(schema) or not aliasing.is_elementwise(schema):
        return False
    return any(
        (own.type, other.type) == ("Tensor", "number")
        for sibling in schemas.schemas_of(schema.operator)
        for own, other in zip(schema.parameters, sibling.parameters, strict=False)
    )


@dynamo.skipped_with_callees
def _above_autograd() -> AbstractContextManager[None]:
    """A guard that undoes what the dispatcher has turned off on its way to a kernel, for a signal handler's sake."""
    if torch.is_inference_mode_enabled() or _force_keys is None:
        return nullcontext()
    keys, excluded = private.find("torch._C.DispatchKey"), private.find("torch._C._dispatch_tls_local_exclude_set")()
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(keys, name)) if hasattr(keys, name) else excluded
    return _force_keys(private.find("torch._C._dispatch_tls_local_include_set")(), excluded)  # type: ignore[no-any-return]


class Kernel:
    """Passes one overload's calls on through `route`, which can be hooked."""

    def __init__(self, schema: Schema, relay: Callable[[Any], Any], call_as_kernel: Callable[..., Any]) -> None:
        self._schema, self.name = schema, str(schema)
        self._library: Any = None
        self._call_kernel: Any = None
        self._shared: deque[object] = deque(maxlen=8)
        self._key = getattr(private.find("torch._C.DispatchKey"), _KEY)
        self._later_keys = _keys_after(self._key)
        self._operands = [index for index, parameter in enumerate(schema.parameters) if parameter.type == "Tensor"]
        self.route = ops_route(schema.operator, schema.overload, relay(self._onward))._replace(style=Style.KERNEL)
        self._entry = relay(partial(call_as_kernel, _above_autograd, self.route.native))

    @staticmethod
    def is_possible(schema: Schema) -> bool:
        return not _has_kernel(str(schema), _KEY) and not _would_promote_otherwise(schema)

    @dynamo.skipped
    def _onward(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        for index in self._operands:
            if index < len(args) and type(args[index]) in DTYPES_OF_NUMBERS:
                return self._onward_with_numbers(keys & self._later_keys, args, kwargs)
        return self._redispatch(keys & self._later_keys, *args, **kwargs)

    @dynamo.skipped_with_callees
    def _onward_with_numbers(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Torch has unwrapped a number that stood for a tensor, and wraps it again only for some operators."""
        with torch_function_disabled():
            if _wraps_numbers(self._schema):
                return self._kernel_for(keys)(*args, **kwargs)
            operands = [
                torch.tensor(value, dtype=DTYPES_OF_NUMBERS[type(value)], device="cpu")
                if index in self._operands and type(value) in DTYPES_OF_NUMBERS
                else value
                for index, value in enumerate(args)
            ]
            return self._redispatch(keys, *operands, **kwargs)

    def _kernel_for(self, keys: Any) -> Callable[..., Any]:
        """The kernel that a redispatch with these keys would reach."""
        self._call_kernel = self._call_kernel or _overload_of(self._schema.operator, self._schema.overload)[1]
        key = keys.highestPriorityTypeId()
        if key.name != _PYTHON_DISPATCHER:
            registered = (name for name in (key.name, *_COMPOSITES) if _has_kernel(self.name, name))
            return partial(self._call_kernel, getattr(type(key), next(registered, key.name)))
        # The compiler turns this key on. Called by name it starts from the top again, and so comes back here.
        key = keys.remove(key).highestPriorityTypeId()
        overload = getattr(
            getattr(torch.ops.aten, self._schema.operator[len("aten::") :]), self._schema.overload or "default"
        )
        found = overload._dispatch_cache.get(key) or overload._get_dispatch(key)
        return found if callable(found) else partial(self._call_kernel, found)

    def register(self) -> None:
        operator, overload = self._schema.operator, self._schema.overload
        if self._library is None and schemas.is_defined(operator) and self.is_possible(self._schema):
            # Afresh, since a handle dangles once the operator's own library has gone.
            self._redispatch = _handle_of(operator, overload).redispatch_boxed
            self._call_kernel = None
            namespace, _, name = self.name.partition("::")
            library = torch.library.Library(namespace, "IMPL")
            library.impl(name, self._entry, _KEY, with_keyset=True)
            self._library = library

    def deregister(self) -> None:
        if self._library is not None and not KERNELS_STAY:
            self._shared.append(_share_kernel(self.name, self._key))
            library, self._library = self._library, None
            library._destroy()


_registered: set[Kernel] = set()


def _is_waiting(frame: FrameType) -> bool:
    """A thread in the standard library is waiting, and cannot start an operator without the GIL."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in sys.stdlib_module_names and frame.f_code.co_name not in _TASK_RUNNERS


def _may_another_thread_dispatch() -> bool:
    # Before Python 3.12 a collection can start inside this call and let those threads run on, which ruins their frames.
    with garbage.collection_paused():
        frames = sys._current_frames()
    del frames[threading.get_ident()]  # a frame that holds itself keeps its callers' tensors until a collection
    others = (frames[each.ident] for each in threading.enumerate() if each.ident in frames)
    return not all(map(_is_waiting, others))


def activate(kernels: Collection[Kernel]) -> None:
    """Have these in the dispatcher, and no others unless a thread may be calling them."""
    for kernel in _registered.difference(kernels):
        # The dispatcher takes no lock for a call, and one that meets a removal half done fails an internal assertion.
        if _may_another_thread_dispatch():
            break
        kernel.deregister()
        _registered.discard(kernel)
    for kernel in kernels:
        _registered.add(kernel)
        kernel.register()


class _PassingOn:
    """A dispatch mode. Torch's own base class would import the compiler."""

    @dynamo.skipped
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}))


_PASSING_ON = _PassingOn()  # kept, since torch 2.6 touches a mode that it has popped and let go of


def pass_through_python(on_call_exit: Callable[[Callable[[], None]], object]) -> None:
    """Have each operator of this thread called from Python, until what is given to `on_call_exit` is called."""

    def pop() -> None:
        if _count_modes():
            _pop_mode(None)

    if not _count_modes() and on_call_exit(pop):  # any other mode does as much
        _push_mode(_PASSING_ON)
