"""The ways in which the arguments of a valid call are changed."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tests.sweep.calls import Call, Misaligned, is_integral, is_plain, map_tensors, tensors_in

EXTREME_INTEGERS = {
    "2**16": 2**16,
    "2**31-1": 2**31 - 1,
    "2**32": 2**32,
    "2**62": 2**62,
    "2**63-1": 2**63 - 1,
    "-2**31": -(2**31),
    "-2**63": -(2**63),
}
FLOATS = (0.0, -1.0, 1e-30, 1e30, math.inf, math.nan)
OTHER_KINDS = {
    "sparse": torch.Tensor.to_sparse,
    "opaque": lambda tensor: Call("aten::to_mkldnn", {"self": tensor}),
    "quantized": lambda tensor: torch.quantize_per_tensor(tensor, 0.1, 0, torch.quint8),
}


class Change(NamedTuple):
    arguments: tuple[str, ...]
    label: str
    make: Callable[[], Call]
    """Builds the changed call. That is left to the child process, since most of the cost lies there."""


def single_changes(call):
    for name, value in call.arguments.items():
        for label, make in _variants(value):
            yield Change((name,), f"{name} {label}", partial(_with_argument, call, name, make))


def _with_argument(call, name, make):
    return call.replacing(**{name: make()})


def both(first, second):
    def make():
        changed = second.make().arguments
        return first.make().replacing(**{name: changed[name] for name in second.arguments})

    return Change(first.arguments + second.arguments, f"{first.label} and {second.label}", make)


def joint_changes(call):
    """Changes of every tensor at once, which keep their shapes in agreement."""
    shapes = [tensor.shape for tensor in tensors_in(call.arguments) if is_plain(tensor)]
    if len(shapes) > 1:
        for size in sorted({size for shape in shapes for size in shape} - {0}):
            yield Change(
                ("all tensors",), f"each size {size} is 0", partial(_with_shapes, call, partial(_without_size, size))
            )
        yield Change(("all tensors",), "one dimension fewer", partial(_with_shapes, call, lambda shape: shape[1:]))
        yield Change(("all tensors",), "one dimension more", partial(_with_shapes, call, lambda shape: (2, *shape)))


def _without_size(size, shape):
    return tuple(0 if each == size else each for each in shape)


def _with_shapes(call, other_shape):
    def change(tensor):
        return _like(tensor, _reshaped, other_shape(tensor.shape)) if is_plain(tensor) else tensor

    return Call(call.operator, map_tensors(change, call.arguments))


def _with_item(items, position, make):
    changed = [*items[:position], make(), *items[position + 1 :]]
    return changed if isinstance(items, list) else tuple(changed)


def _variants(value):
    """Pairs of a label and a function that makes the other value."""
    if isinstance(value, torch.Tensor):
        return _tensor_variants(value)
    if isinstance(value, Call):
        changes = single_changes(value) if value.operator == "aten::to_mkldnn" else ()  # packing is swept by itself
        return [(f"from {change.label}", change.make) for change in changes]
    if isinstance(value, (list, tuple)):
        return _sequence_variants(value)
    return [(label, lambda other=other: other) for label, other in _other_numbers(value).items()]


def _other_numbers(value):
    if isinstance(value, bool):
        return {str(not value): not value}
    if isinstance(value, int):
        return {str(n): n for n in (0, -1, value - 1, value + 1, 100, -100) if n != value} | EXTREME_INTEGERS
    if isinstance(value, float):
        return {str(x): x for x in FLOATS if x != value}
    return {}


def _sequence_variants(items):
    if not items:
        return
    yield "no items", lambda: items[:0]
    yield "one item more", lambda: items + items[-1:]
    if len(items) > 1:
        yield "one item fewer", lambda: items[:-1]
        if all(type(item) is int for item in items):
            for label, number in ({"0": 0, "-1": -1} | EXTREME_INTEGERS).items():
                yield f"all items {label}", lambda number=number: type(items)([number] * len(items))
    for position in sorted({0, len(items) - 1}):
        for label, make in _variants(items[position]):
            yield f"item {position} {label}", partial(_with_item, items, position, make)


def _tensor_variants(tensor):
    yield "None", lambda: None
    if tensor.layout in (torch.sparse_coo, torch.sparse_csr):
        for shape in _other_shapes(tuple(tensor.shape)):
            if len(shape) == tensor.dim() and all(shape[:-2]):
                yield f"shape {list(shape)}", partial(_like, tensor, _sparse_of_shape, shape)
        yield "dense", partial(_like, tensor, torch.Tensor.to_dense)
    if tensor.layout is not torch.strided or not tensor.is_cpu or tensor.is_nested:
        return
    for shape in _other_shapes(tuple(tensor.shape)):
        yield f"shape {list(shape)}", partial(_like, tensor, _reshaped, shape)
    if tensor.numel() == 0 or tensor.is_quantized:
        return
    if tensor.element_size() > 1:
        yield "misaligned", partial(Misaligned, tensor)
    if tensor.numel() > 1:
        yield "expanded", partial(_like, tensor, lambda t: t.flatten()[0].clone().expand(t.shape))
    if tensor.dtype is torch.float32 and tensor.dim() > 0:
        yield from ((kind, partial(convert, tensor.detach())) for kind, convert in OTHER_KINDS.items())
    if is_integral(tensor):
        limits = torch.iinfo(tensor.dtype)
        beyond = {int(tensor.max()) + 1, 100, limits.max >> 8, limits.max}
        values = sorted(n for n in {0, -1, -100, limits.min >> 8, limits.min} | beyond if limits.min <= n <= limits.max)
        yield "reversed", partial(_like, tensor, lambda t: t.flatten().flip(0).view(t.shape))
        yield "other width", partial(_like, tensor, torch.Tensor.to, torch.int32 if limits.bits == 64 else torch.int64)
    elif tensor.is_floating_point():
        values = [0.0, -1.0, torch.finfo(tensor.dtype).max, math.inf, math.nan]
        other = torch.bfloat16 if tensor.element_size() > 2 else torch.float64
        yield "other width", partial(_like, tensor, torch.Tensor.to, other)
    else:
        values = [0, math.nan] if tensor.is_complex() else [False, True]
    for value in values:
        yield f"all values {value}", partial(_like, tensor, torch.full_like, value)
        if tensor.numel() > 1 and (is_integral(tensor) or not math.isfinite(value)):
            yield f"last value {value}", partial(_like, tensor, _with_last, value)


def _other_shapes(shape):
    shapes = [(), (0,), (2, *shape), (*shape, 1), shape[1:], shape[:-1]]
    for axis, size in enumerate(shape):
        shapes += [(*shape[:axis], n, *shape[axis + 1 :]) for n in (0, 1, size - 1, size + 1, size + 32) if n >= 0]
    return [other for other in dict.fromkeys(shapes) if other != shape]


def _like(tensor, change, *args):
    return change(tensor.detach().resolve_conj(), *args).requires_grad_(tensor.requires_grad)


def _reshaped(tensor, shape):
    """The same values over and over, so that valid indices stay plausible."""
    if tensor.is_quantized:
        return torch.quantize_per_tensor(_reshaped(tensor.dequantize(), shape), 0.1, 0, tensor.dtype)
    if tensor.numel() == 0:
        return tensor.new_zeros(shape)
    changed = tensor.flatten()[torch.arange(math.prod(shape)) % tensor.numel()].view(shape)
    if len(shape) == tensor.dim() > 3 and tensor.stride(1) == 1:
        return changed.movedim(1, -1).contiguous().movedim(-1, 1)  # channels stay last
    return changed


def _sparse_of_shape(tensor, shape):
    return torch.ones(shape, dtype=tensor.dtype).to_sparse(layout=tensor.layout)


def _with_last(tensor, value):
    changed = tensor.clone(memory_format=torch.contiguous_format)
    changed.view(-1)[-1] = value
    return changed
