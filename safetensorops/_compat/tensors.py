"""Looking at tensors without being seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

TorchFunctionDisabled = torch._C.DisableTorchFunction
is_tracing = torch._C._is_tracing
is_function_mode_on = torch._C._is_torch_function_mode_enabled

_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_has_storage = torch._C._has_storage
_is_functional = torch._is_functional_tensor
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
_FuncTorchDisabled = torch._C._DisableFuncTorch
_DispatchDisabled = torch._C._DisableTorchDispatch


def is_real(value: Any) -> bool:
    """Whether this is a tensor that torch's own kernels will see as it is, and that has values.

    Fake, meta, functional and functorch-wrapped tensors are not, nor are subclasses that intercept dispatch.
    """
    if type(value) not in _PLAIN_TYPES and not (
        isinstance(value, Tensor) and type(value).__torch_dispatch__ is _PLAIN_DISPATCH
    ):
        return False
    return not (value.is_meta or _is_functional(value) or _is_transformed(value))


def layers_of(value: Any) -> list[Any]:
    """A tensor, and then what each transform such as vmap or grad has wrapped in it."""
    layers = [value]
    while isinstance(layers[-1], Tensor) and _is_transformed(layers[-1]):
        layers.append(torch._C._functorch.get_unwrapped(layers[-1]))
    return layers


def storage_of(value: Any) -> UntypedStorage | None:
    """The storage of a real, strided tensor; None for anything else."""
    if is_real(value) and _has_storage(value) and not value.is_nested:
        return value.untyped_storage()  # type: ignore[no-any-return]
    return None


def is_functional(tensor: Tensor) -> bool:
    return _is_functional(tensor)


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, torch.memory_format | None]:
    """What the arguments of `Tensor.to` ask for."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


@contextmanager
def _switched(make_switch: Callable[[], Any]) -> Iterator[None]:
    switch = make_switch()
    if hasattr(switch, "__enter__"):
        with switch:
            yield
    else:  # old releases switch on construction, and back on deletion
        try:
            yield
        finally:
            del switch


@contextmanager
def unobserved() -> Iterator[None]:
    """Run torch ops that no mode, transform or autograd graph may see. Reading metadata needs none of this."""
    with TorchFunctionDisabled(), _switched(_DispatchDisabled), _switched(_FuncTorchDisabled), torch.no_grad():
        yield


def unversioned() -> AbstractContextManager[None]:
    """Run in-place ops that leave version counters as they are."""
    c: Any = torch._C
    return _switched(lambda: c.ExcludeDispatchKeyGuard(c.DispatchKeySet(c.DispatchKey.ADInplaceOrView)))


def view_count(tensor: Tensor) -> int:
    """At most how many views have this tensor as their base."""
    return tensor._use_count() - 1 if hasattr(tensor, "_use_count") else 0


def inside_functional(tensor: Tensor) -> Tensor:
    return torch._from_functional_tensor(tensor)
