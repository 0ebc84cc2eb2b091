"""The fake tensors that torch.compile and torch.export trace with, as a precondition should see them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetensorops._compat import private
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import SYMBOLIC_TYPES

GRAPH_RUNNERS = ("torch._inductor.", "torch.fx.interpreter")
"""The modules that call the operators of a traced graph."""

_context = private.optional("torch._guards.TracingContext.try_get", lambda: None)
_compile_context = private.optional("torch._guards.CompileContext.try_get", lambda: None)
_traced_stack = private.optional("torch._guards.TracingContext.extract_stack", list)
_is_compiling = private.optional("torch.compiler.is_compiling", lambda: False)
_is_fake = private.needed("torch._subclasses.fake_tensor.is_fake")


class UnknownError(Exception):
    """A size depends on values, or a tensor is more than a plain one's double."""


class _StandIn(Tensor):
    """Metadata alone."""

    __torch_function__ = private.optional("torch._C._disabled_torch_function_impl")

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise UnknownError


def is_graph_traced() -> bool:
    return _context() is not None or bool(_is_compiling())


def compilation() -> object:
    """What tells one run of dynamo from another; None outside it."""
    context = _compile_context()
    return context and (id(context.compile_id), context.compile_id)


def traced_line() -> str | None:
    """The line of the program that dynamo is tracing, as "file:line". No frame on the stack is running it."""
    stack = _traced_stack()
    return f"{stack[-1].filename}:{stack[-1].lineno}" if stack else None


def as_in_the_example(value: Any) -> Any:
    """An argument with each symbol replaced by its hint, which adds no shape guard."""
    if isinstance(value, (tuple, list)):
        return tuple(map(as_in_the_example, value))
    if isinstance(value, SYMBOLIC_TYPES):
        if (hint := value.node.hint) is None:
            raise UnknownError
        return hint
    if not isinstance(value, Tensor):
        return value
    if hasattr(value, "__tensor_flatten__") or not _is_fake(value) or value.is_nested or value.layout != torch.strided:
        raise UnknownError
    if (device := value.device).type == "meta":
        raise UnknownError
    sizes, strides = as_in_the_example((value.shape, value.stride()))
    with no_modes_no_grad():
        return Tensor._make_wrapper_subclass(
            _StandIn, sizes, strides, dtype=value.dtype, device=device, requires_grad=value.requires_grad
        )


def hint_of(value: Any) -> Any:
    """The example's number for a symbol, if it has one. Anything else stays as it is."""
    return value.node.hint if isinstance(value, SYMBOLIC_TYPES) and value.node.hint is not None else value


def example_storage(value: Any) -> int | None:
    """What tells the storages of plain fake tensors apart."""
    if type(value).__name__ != "FakeTensor" or value.layout != torch.strided or value.is_nested:
        return None
    return int(value.untyped_storage()._cdata)


def example_view(value: Tensor) -> Tensor | None:
    """A meta tensor that lies in its storage as the example does; None if that depends on values."""
    offset, *numbers = map(hint_of, (value.storage_offset(), *value.shape, *value.stride()))
    if not all(type(number) is int for number in (offset, *numbers)):
        return None
    sizes, strides = numbers[: value.dim()], numbers[value.dim() :]
    with no_modes_no_grad():
        room = offset + 1 + sum(size * stride for size, stride in zip(sizes, strides, strict=True))
        return torch.empty(room, dtype=value.dtype, device="meta").as_strided(sizes, strides, offset)
