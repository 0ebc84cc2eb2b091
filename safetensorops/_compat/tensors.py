"""Looking at tensors without being seen."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from safetensorops._compat import private


def _never(*_: object) -> bool:
    return False


is_jit_tracing: Callable[[], bool] = private.optional("torch._C._is_tracing", _never)
is_function_mode_on: Callable[[], bool] = private.optional("torch._C._is_torch_function_mode_enabled", _never)
is_dispatch_mode_on: Callable[[], object] = private.optional("torch._C._len_torch_dispatch_stack", _never)
is_functional: Callable[[Tensor], bool] = private.optional("torch._is_functional_tensor", _never)
inside_functional: Callable[[Tensor], Tensor] = private.needed("torch._from_functional_tensor")

_PLAIN_DISPATCH = Tensor.__torch_dispatch__
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
NATIVE_TYPE = next(filter(private.is_native_class, Tensor.__mro__))
SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
DTYPES_OF_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_has_storage = private.optional("torch._C._has_storage", lambda tensor: tensor.layout is torch.strided)
_is_transformed = private.optional("torch._C._functorch.is_functorch_wrapped_tensor", _never)
_unwrap = private.needed("torch._C._functorch.get_unwrapped")


def is_real(value: Any) -> bool:
    """Whether this is a tensor that torch's own kernels will see as it is, and that has values.

    Fake, meta, functional and functorch-wrapped tensors are not, nor are subclasses that intercept dispatch.
    """
    if type(value) not in PLAIN_TYPES and not (
        isinstance(value, Tensor) and type(value).__torch_dispatch__ is _PLAIN_DISPATCH
    ):
        return False
    return not (value.is_meta or is_functional(value) or _is_transformed(value))


def layers_of(value: Any) -> list[Any]:
    """A tensor, and then what each transform such as vmap or grad has wrapped in it."""
    layers = [value]
    while isinstance(layers[-1], Tensor) and _is_transformed(layers[-1]):
        layers.append(_unwrap(layers[-1]))
    return layers


def storage_of(value: Any) -> UntypedStorage | None:
    """The storage of a real, strided tensor; None for anything else."""
    if is_real(value) and _has_storage(value) and not value.is_nested:
        return value.untyped_storage()  # type: ignore[no-any-return]
    return None


def version_of(tensor: Tensor) -> int:
    """0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def is_dense(tensor: Tensor) -> bool:
    """Whether it is contiguous in some order of its dimensions."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return not tensor.numel()
        expected *= size
    return True


def is_channels_last(tensor: Tensor) -> bool:
    return any(tensor.is_contiguous(memory_format=each) for each in CHANNELS_LAST)


base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
"""The tensor that this one is a view of. C calls it too, so it runs no Python."""


def coordinates_of(tensor: Tensor) -> Tensor:
    """The indices of a COO tensor, coalesced or not."""
    return tensor._indices()


def component_shapes(tensor: Tensor) -> list[tuple[int, ...]]:
    """Those of a nested tensor of strided layout."""
    return list(map(tuple, tensor._nested_tensor_size().tolist())) if tensor.size(0) else []


def view_count(tensor: Tensor) -> int:
    """At most how many views have this tensor as their base."""
    return tensor._use_count() - 1 if hasattr(tensor, "_use_count") else 0
