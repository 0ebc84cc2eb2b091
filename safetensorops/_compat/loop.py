"""The inside of modules and optimizers, and the native calls by which their Python code can be seen."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetensorops._compat import layout, private
from safetensorops._compat.switches import no_modes_with_grad
from safetensorops._system import frames


def _code_of(function: object) -> CodeType | None:
    return getattr(function, "__code__", None)


RANGE_END = "profiler::_record_function_exit"
"""Torch wraps each step, of any optimizer, in a range for the profiler."""
STEP_CODE = _code_of(private.optional("torch.optim.Optimizer.profile_hook_step", lambda _: None)(_code_of))

USAGE_LOG, NEW_OPTIMIZER = "torch._C._log_api_usage_once", "python.optimizer"
"""What an optimizer's constructor calls, and with which argument."""

MAKE_SUBCLASS = "torch.Tensor._make_subclass"
"""It makes a Parameter of a plain tensor. One of any other tensor is made by `requires_grad_`."""
NEW_PARAMETER_CODE = _code_of(nn.Parameter.__new__)
CONVERT_CODE = _code_of(private.optional("torch.nn.Module._apply"))
LOAD_CODE = _code_of(private.optional("torch.nn.Module._load_from_state_dict"))

NEW_FETCHER = "torch.utils.data._utils.fetch._MapDatasetFetcher.__init__"
"""A DataLoader, or each of its workers, makes one for each epoch."""

INIT_FILE = nn.init.calculate_gain.__code__.co_filename


def why_no_steps() -> str | None:
    return layout.why_no_offsets() if STEP_CODE else "this torch does not wrap its optimizers' steps"


def _caller_running(*codes: CodeType | None) -> FrameType | None:
    frame = frames.of_hooked_call()
    while frame is not None and not any(frame.f_code is code for code in codes):
        frame = frame.f_back
    return frame


def stepping_optimizer() -> Optimizer | None:
    """The one whose step is ending. None if that has raised."""
    frame = _caller_running(STEP_CODE)
    variables = {} if frame is None else frame.f_locals
    return variables.get("self") if "out" in variables else None


def new_optimizer() -> Optimizer | None:
    """The one whose constructor makes the present call."""
    frame = frames.of_hooked_call()
    found = frame and frame.f_locals.get("self")
    return found if isinstance(found, Optimizer) else None


class Replacement(NamedTuple):
    """A parameter that torch is converting or loading."""

    module: nn.Module
    name: str
    old: Tensor
    key: str
    """Its name in the state dict, if one is being loaded."""


def replacement_in_progress() -> Replacement | None:
    frame = _caller_running(CONVERT_CODE, LOAD_CODE)
    if frame is None:
        return None
    variables = frame.f_locals
    module, old = variables.get("self"), variables.get("param")
    name = variables.get("key" if frame.f_code is CONVERT_CODE else "name")
    is_complete = isinstance(module, nn.Module) and isinstance(name, str) and isinstance(old, Tensor)
    return Replacement(module, name, old, str(variables.get("key"))) if is_complete else None  # type: ignore[arg-type]


def _members(module: nn.Module, kind: str) -> Mapping[str, Any]:
    """Without running any override, even on a module whose constructor has not got far."""
    members = vars(module).get(kind)
    return {} if members is None else members if isinstance(members, dict) else dict(members.items())


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    return _members(module, "_parameters")


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return _members(module, "_buffers")


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return _members(module, "_modules")


def parameters_held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    """An optimizer that only forwards to another holds none."""
    for group in vars(optimizer).get("param_groups", ()):
        yield from (each for each in group.get("params", ()) if isinstance(each, Tensor))


def tensors_in_state(state: object) -> Iterator[Tensor]:
    """Those of an optimizer's `state`, or of that entry of its state dict."""
    for entry in list(state.values()) if isinstance(state, dict) else ():
        if isinstance(entry, dict):
            yield from (each for each in entry.values() if isinstance(each, Tensor))


def typed_constructors() -> tuple[type, ...]:
    """torch.FloatTensor, torch.cuda.LongTensor and their like."""
    return tuple(each for each in private.optional("torch._tensor_classes", ()) if not getattr(each, "is_sparse", True))


def use_count(tensor: Tensor) -> int:
    """How many owners it has in C++, its Python object among them. 0 if this torch does not tell."""
    return tensor._use_count() if hasattr(tensor, "_use_count") else 0


def references_from_a_view() -> int:
    """How many references to its base's Python object a view adds. Recent releases keep that alive with one."""
    with no_modes_with_grad():
        base = torch.empty(1, device="cpu")
        before, _view = sys.getrefcount(base), base[:]
        return sys.getrefcount(base) - before


def is_in_autocast_block() -> bool:
    """Even one that turns autocast off: casts stay cached until the outermost ends."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def is_autocast_on() -> bool:
    return bool(_is_any_autocast_on())


_is_any_autocast_on = private.optional("torch._C._is_any_autocast_enabled", torch.is_autocast_enabled)
