"""A call of an operator, and how it is made and written down."""

from functools import cache
from typing import NamedTuple

import torch

from tests.sweep.fence import Fences
from tests.sweep.operators import resolve

LARGEST_RESULT_READ = 1 << 16  # elements


class Call(NamedTuple):
    """As an argument of another call it stands for its result: packed weights and oneDNN tensors cannot be saved."""

    operator: str
    arguments: dict

    def __str__(self):
        return f"{self.operator}({', '.join(f'{name}={spell(value)}' for name, value in self.arguments.items())})"

    def replacing(self, /, **arguments):
        return Call(self.operator, self.arguments | arguments)


class Misaligned(NamedTuple):
    """Stands for a copy of the tensor at an address that is no multiple of its element size."""

    tensor: torch.Tensor


def spell(value):
    if isinstance(value, Call):
        return str(value)
    if isinstance(value, Misaligned):
        return f"misaligned {spell(value.tensor)}"
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(spell, value))}]"
    if not isinstance(value, torch.Tensor):
        return "storage" if isinstance(value, (torch.UntypedStorage, torch.TypedStorage)) else repr(value)
    shape = [list(part.shape) for part in value.unbind()] if value.is_nested else list(value.shape)
    layout = "" if value.layout is torch.strided else f"{value.layout}:"
    text = f"{layout}{value.dtype}{shape}"
    if is_integral(value) and is_plain(value) and 0 < value.numel() <= 8:
        text += f"={value.flatten().tolist()}"
    return text.replace(" ", "").replace("torch.", "")


def is_integral(tensor):
    return tensor.dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def is_plain(tensor):
    return tensor.layout is torch.strided and tensor.is_cpu and not tensor.is_quantized and not tensor.is_nested


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)) and not isinstance(value, Call):
        return [map_tensors(function, item) for item in value]
    return value


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


@cache
def _signature(name):
    operator = resolve(name)
    parameters = operator._schema.arguments
    return operator, [p.name for p in parameters if not p.kwarg_only], {p.name for p in parameters if p.is_out}


def run(call: Call, fences: Fences):
    operator, positional, outputs = _signature(call.operator)
    # Fenced memory cannot grow, as outputs must.
    kwargs = {
        name: map_tensors(torch.clone, value) if name in outputs and _is_ready(value) else _prepare(value, fences)
        for name, value in call.arguments.items()
    }
    args = []
    for name in positional:
        if name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return operator(*args, **kwargs)


def _is_ready(value):
    return all(map(_is_ready, value)) if type(value) is list else isinstance(value, torch.Tensor)


def _prepare(value, fences):
    if isinstance(value, torch.Tensor):
        return fences.copy(value) if is_plain(value) else value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, Call):
        return run(value, fences)
    if isinstance(value, Misaligned):
        return fences.copy(value.tensor, gap=value.tensor.element_size() // 2)
    return [_prepare(item, fences) for item in value] if isinstance(value, (list, tuple)) else value


def attempt(call: Call, fences: Fences):
    """Make the call on fenced copies of its tensors, read the results and run backward. Say how it ended."""
    torch.default_generator.manual_seed(0)
    fences.release()
    stage = "forward"
    try:
        results = [t for t in tensors_in(run(call, fences)) if 0 <= t.numel() <= LARGEST_RESULT_READ]
        stage = "use"
        for result in results:
            result.detach().clone()
        stage = "backward"
        if roots := [t for t in results if t.requires_grad and t.layout is torch.strided]:
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    except Exception as error:
        types = [kind.__name__ for kind in type(error).__mro__[:-3]] or ["Exception"]
        finding = getattr(error, "finding", None)
        if finding is None:
            return {"end": "raised", "stage": stage, "types": types}
        return {"end": "refused", "stage": stage, "types": types, "rule": finding.rule, "why": finding.message}
    return {"end": "ok"}
