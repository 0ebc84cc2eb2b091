"""The tensors that pickling an object is sure to read."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat.tensors import storage_of
from safetensorops._system import frames

_PLAINLY_PICKLED = (dict, OrderedDict, defaultdict, list, tuple, torch.nn.Module, Tensor, torch.nn.Parameter)
_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")


def tensors_sure_to_be_pickled(root: Any) -> Iterable[Tensor]:
    """The tensors inside an object, but for those in one that has its own say on pickling and may leave any out."""
    seen, pending = set(), [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or not isinstance(value, _PLAINLY_PICKLED):
            continue
        seen.add(id(value))
        own_classes = [kind for kind in type(value).__mro__ if kind not in _PLAINLY_PICKLED]
        if any(name in vars(kind) for kind in own_classes[:-1] for name in _PICKLING_METHODS):
            continue
        if isinstance(value, Tensor):
            yield value
        else:
            members = vars(value) if isinstance(value, torch.nn.Module) else value
            pending += members.values() if isinstance(members, dict) else members


def tensors_being_saved() -> list[Tensor]:
    """The strided ones, if this thread is inside torch.save."""
    frame = frames.innermost_of("torch.serialization", function="save")
    found = () if frame is None else tensors_sure_to_be_pickled(frame.f_locals.get("obj"))
    return [tensor for tensor in found if storage_of(tensor) is not None]
