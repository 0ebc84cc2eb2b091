"""Whose data the operation in hand is sure to read or write. In doubt, a tensor is left out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from safetensorops import _hooks
from safetensorops._compat import catalog
from safetensorops._compat.tensors import is_real, parse_to, unobserved

_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "__setitem__"}
_CASTS = {
    "bfloat16": torch.bfloat16,
    "bool": torch.bool,
    "byte": torch.uint8,
    "cdouble": torch.cdouble,
    "cfloat": torch.cfloat,
    "char": torch.int8,
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "int": torch.int32,
    "long": torch.int64,
    "short": torch.int16,
}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among some arguments, those inside lists and tuples included."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def tensors_within(root: Any) -> list[Tensor]:
    """The tensors in nested containers and modules, such as a checkpoint."""
    found, seen, pending = [], set(), [root]
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (dict, list, tuple, torch.nn.Module)) and id(value) not in seen:
            seen.add(id(value))
            members = vars(value) if isinstance(value, torch.nn.Module) else value
            pending += members.values() if isinstance(members, dict) else members
    return found


def inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in([*args, *(value for name, value in kwargs.items() if name != "out")])


def reads(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    name = _operation()
    if name == "__getitem__":
        return tensors_in(args[1:]) if is_basic(args[1]) else _unless_idle(name, inputs(args, kwargs))
    if name == "new_tensor":
        return inputs(args[1:], kwargs)
    if name in _COPIES_IF:
        return _unless_idle(name, tensors_in(args[:1])) if args and _copies(name, args, kwargs) else []
    if name == "einsum" and len(tensors_in(args)) == 1:
        return []  # it may be a mere permutation
    operands = _unless_idle(name, inputs(args, kwargs))
    return operands[len(tensors_in(args[:1])) :] if name in _OVERWRITES else operands


def writes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    name = _operation()
    written = tensors_in([kwargs.get("out")])
    if not catalog.is_in_place(name) or not _unless_idle(name, inputs(args, kwargs)):
        return written
    if name == "__setitem__" and is_basic(args[1]):
        return _selected(args[0], args[1])
    if name == "copy_" and len(args) > 1 and args[0] is args[1]:
        return written
    if name.endswith("dropout_") and not _drops(*args, **kwargs):
        return written
    return written + (tensors_in(args[:1]) if args else inputs(args, kwargs)[:1])


def _operation() -> str:
    return catalog.name_of(_hooks.current_operation() or "")


def _unless_idle(name: str, operands: list[Tensor]) -> list[Tensor]:
    """With a fake or meta operand no kernel runs, and with an empty one there may be nothing to do."""
    if not all(map(is_real, operands)):
        return []
    treats_each_alone = name.startswith(("_foreach_", "_fused_", "cat", "concat")) or name.endswith("stack")
    return operands if treats_each_alone or all(operand.numel() for operand in operands) else []


def is_basic(index: Any) -> bool:
    """Whether indexing with this makes a view."""
    return not any(map(_is_advanced, index if isinstance(index, tuple) else (index,)))


def _is_advanced(item: Any) -> bool:
    is_mask = isinstance(item, bool) or (isinstance(item, Tensor) and item.dtype is torch.bool)
    return is_mask or isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


def _selected(tensor: Tensor, index: Any) -> list[Tensor]:
    try:
        with unobserved():
            return [tensor[index]]
    except (IndexError, TypeError, ValueError):
        return []  # torch is about to raise the same
    except RuntimeError:
        return [tensor]  # its storage cannot hold the view


def _copies(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For an operation that returns its operand, or a view of it, when it can."""
    if not isinstance(args[0], Tensor):
        return True  # any tensors in a list are gathered into a new one
    try:
        return _COPIES_IF[name](*args, **kwargs)
    except (TypeError, RuntimeError):
        return False  # torch is about to reject the arguments


def _to_copies(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> bool:
    if sum(isinstance(value, bool) for value in args) == 2:  # `copy` follows non_blocking
        args, copy = args[:-1], args[-1]
    device, dtype, memory_format = parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return False
    here = tensor.device
    moves = device is not None and (
        device.type != here.type or (not tensor.is_cpu and device.index not in (None, here.index))
    )
    reorders = memory_format in (torch.channels_last, torch.channels_last_3d) and _is_scattered(
        tensor, memory_format=memory_format
    )
    return copy or moves or reorders or dtype not in (None, tensor.dtype)


def _cast_copies(dtype: torch.dtype) -> Callable[..., bool]:
    return lambda tensor, **memory_format: _to_copies(tensor, dtype, **memory_format)


def _as_tensor_copies(tensor: Tensor, dtype: Any = None, device: Any = None, copy: Any = None, **_: Any) -> bool:
    return _to_copies(tensor, device=device, dtype=dtype, copy=bool(copy))


def _is_scattered(tensor: Tensor, **memory_format: Any) -> bool:
    return not tensor.is_contiguous(**memory_format)


def _type_copies(tensor: Tensor, dtype: Any = None, *_: Any, **__: Any) -> bool:
    wanted = getattr(dtype, "dtype", dtype)  # a legacy class such as torch.FloatTensor names its dtype
    return isinstance(wanted, torch.dtype) and wanted is not tensor.dtype


def _drops(_: Tensor, p: float, train: bool) -> bool:
    return train and p > 0


def _cannot_view(name: str) -> Callable[..., bool]:
    def test(tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
        if tensor.is_contiguous():
            return False
        with unobserved():
            twin = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
            result = getattr(twin, name)(*args, **kwargs)
        return result is not twin and result._base is None

    return test


def _is_not_on(device_type: str) -> Callable[..., bool]:
    return lambda tensor, *_, **__: bool(tensor.device.type != device_type)


_COPIES_IF: dict[str, Callable[..., bool]] = {
    "to": _to_copies,
    "type": _type_copies,
    "type_as": lambda tensor, other: _to_copies(tensor, other),
    "contiguous": _is_scattered,
    "pin_memory": lambda tensor, *_, **__: tensor.untyped_storage().nbytes() == 0,
    "ravel": _is_scattered,
    "resolve_conj": Tensor.is_conj,
    "resolve_neg": Tensor.is_neg,
    "conj_physical": lambda tensor, **_: tensor.is_complex(),
    "dequantize": lambda tensor: tensor.is_quantized,
    **dict.fromkeys(("as_tensor", "asarray"), _as_tensor_copies),
    **{name: _cast_copies(dtype) for name, dtype in _CASTS.items()},
    **{name: _cannot_view(name) for name in ("reshape", "reshape_as", "flatten")},
    **{name: _is_not_on(name) for name in ("cpu", "cuda", "xpu", "mtia")},
    **dict.fromkeys(("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"), _drops),
}
