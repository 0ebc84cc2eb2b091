"""A module is given the result of an operation on a new Parameter, and so registers nothing."""

from __future__ import annotations

import sys
import weakref
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetensorops._checking import causes
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd, loop
from safetensorops._compat.switches import no_modes_with_grad
from safetensorops._findings import places
from safetensorops._guards.training import steps
from safetensorops._hooks import AddressSet, training
from safetensorops._hooks.triggers import nonempty
from safetensorops._system import frames

UNREGISTERED_PARAMETER = Rule(
    "unregistered-parameter",
    summary="A module is given `nn.Parameter(...).to(...)`, or any other result of an operation on a new Parameter.",
    explanation="The result is a plain tensor, so the module does not register it. It is missing from parameters() "
    "and state_dict(), and is never trained or saved. `.to(device)` returns the Parameter itself if it is already "
    "there, so such code often works on the CPU and fails on a GPU.",
    remedy="do the operation first, and make the Parameter last: nn.Parameter(torch.ones(4).to(device))",
    needs=(steps.STEPS, steps.NEW_PARAMETERS),
    unsupported=loop.why_no_steps,
)

_MOST_NODES = 8
"""A larger graph is that of an activation."""
_MOST_SUSPECTS = 256


class _Suspect(NamedTuple):
    """An attribute whose Parameter was still held at the assignment, if only by a variable of the constructor."""

    module: weakref.ref[nn.Module]
    name: str
    place: str | None


_suspects = AddressSet()
_harmless = training.ClearedPlaces()


@UNREGISTERED_PARAMETER.before(
    "torch.nn.Module.__setattr__", when=training.follows_new_parameter("value") & _harmless.elsewhere
)
def check_assignment(module: nn.Module, name: str, value: Any, /) -> None:
    if (frame := frames.of_hooked_call()) is None:
        return
    if not places.is_users(frame) or not (sources := _sources_of(value)):
        _harmless.add(frame)
    elif all(map(_is_unheld, sources)):
        UNREGISTERED_PARAMETER.flag(_describe(module, name))
    elif len(_suspects) < _MOST_SUSPECTS:
        suspect = _Suspect(weakref.ref(module), name, causes.here())
        _suspects[id(suspect)] = suspect
        training.announce_news()


@UNREGISTERED_PARAMETER.after(steps.STEP_END, when=nonempty(_suspects) & training.ENDS_STEP_AFTER_NEWS)
def check_suspects() -> None:
    if (optimizer := loop.stepping_optimizer()) is None:
        return
    for key, (reference, name, place) in _suspects.copy().items():
        _suspects.discard(key)
        if (module := reference()) is not None:
            sources = _sources_of(vars(module).get(name))
            if sources and all(_is_unheld(each) and each.variable.grad is not None for each in sources):
                steps.tell_at_step(optimizer, UNREGISTERED_PARAMETER.flag, _describe(module, name), cause=place)


def _describe(module: nn.Module, name: str) -> str:
    return f"{type(module).__name__}.{name} is a plain tensor, computed from a Parameter that nothing else holds"


def _sources_of(value: object) -> list[autograd.Node]:
    """The accumulators of the Parameters that a tensor was computed from in a few steps, if it has no other source."""
    if type(value) is not Tensor:
        return []
    sources = []
    for count, node in enumerate(autograd.nodes_behind([value])):
        if count == _MOST_NODES or (hasattr(node, "variable") and type(node.variable) is not nn.Parameter):
            return []
        if hasattr(node, "variable"):
            sources.append(node)
    return sources


def _references_to_leaf(accumulator: autograd.Node) -> int:
    return sys.getrefcount(accumulator.variable)


def _is_unheld(accumulator: autograd.Node) -> bool:
    return _references_to_leaf(accumulator) == _references_to_unheld_leaf()


@cache
def _references_to_unheld_leaf() -> int:
    with no_modes_with_grad():
        result = nn.Parameter(torch.zeros(1, dtype=torch.float32, device="cpu")).neg()
    return _references_to_leaf(_sources_of(result)[0])
