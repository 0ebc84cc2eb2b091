"""A call of an operator, and how it is made and written down."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.sweep.fence import Fences

LARGEST_RESULT_READ = 1 << 20  # elements


class Call(NamedTuple):
    function: Callable
    args: tuple
    kwargs: dict

    def __str__(self):
        return ", ".join([*map(spell, self.args), *(f"{name}={spell(value)}" for name, value in self.kwargs.items())])


def spell(value):
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(spell, value))}]"
    if not isinstance(value, torch.Tensor):
        return getattr(value, "__name__", None) or repr(value)
    text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}".replace(" ", "")
    if is_integral(value) and value.layout is torch.strided and 0 < value.numel() <= 8:
        text += f"={value.flatten().tolist()}".replace(" ", "")
    return text


def is_integral(tensor):
    return tensor.dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def attempt(call: Call, fences: Fences):
    """Make the call on fenced copies of its tensors, read the results and run backward. Say how it ended."""
    torch.default_generator.manual_seed(0)
    fences.release()
    args, kwargs = map_tensors(fences.copy, (call.args, call.kwargs))
    stage = "forward"
    try:
        results = [t for t in tensors_in(call.function(*args, **kwargs)) if t.numel() <= LARGEST_RESULT_READ]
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
        return {"end": "refused", "stage": stage, "types": types, "why": f"[{finding.rule}] {finding.message}"}
    return {"end": "ok"}
