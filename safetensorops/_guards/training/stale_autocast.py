"""Autocast goes on using its casts of the weights after a step has changed them."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import torch

from safetensorops._checking import causes
from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Rule, Tracker
from safetensorops._compat import loop
from safetensorops._findings import places
from safetensorops._guards.training import steps
from safetensorops._hooks import AddressSet, training
from safetensorops._hooks.triggers import nonempty
from safetensorops._operators.call import Call

_open_steps = AddressSet()
"""The latest of each thread. A block that ends right after its step is correct, so the finding waits for a use."""


def _forget_steps(_: bool) -> None:
    """A block may end while the guards are off."""
    for thread in _open_steps.copy():
        _open_steps.discard(thread)


_BLOCK_ENDS = Tracker("autocast-blocks", on_switch=_forget_steps)

STALE_AUTOCAST = Rule(
    "stale-autocast",
    summary="An autocast block goes on after an optimizer's step, and computes with the weights from before it.",
    explanation="Autocast casts each weight once, and keeps the cast until the outermost block ends. With one block "
    "round the whole loop, forward never sees what the optimizer does, and the loss stays where it began.",
    remedy="enter autocast anew in each step, round forward and the loss alone",
    needs=(_BLOCK_ENDS,),
    unsupported=loop.why_no_steps,
)

_CAST_WEIGHTS = """
    linear bilinear matmul mm addmm bmm einsum prelu conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d lstm gru lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""
_MOST_LOOKS = 64


@dataclass
class _Step:
    """One that was made while casts were cached, in a block that has not ended yet."""

    weights: set[int]
    """The ids of those that it has changed while their casts were cached."""
    location: causes.CodeLocation
    is_repaired: bool
    looks_left: int = _MOST_LOOKS


@STALE_AUTOCAST.after(steps.STEP_END, when=training.ENDS_STEP_WITH_CACHED_CASTS)
def clear_casts() -> None:
    optimizer = loop.stepping_optimizer()
    if optimizer is None or not (loop.is_in_autocast_block() or loop.is_autocast_on()):
        return
    cached = filter(training.weakly_held, loop.parameters_held_by(optimizer))
    if not (weights := {id(each) for each in cached if each.is_leaf and each.grad is not None}):
        return
    if STALE_AUTOCAST.may_repair():
        torch.clear_autocast_cache()
    earlier = _open_steps.get(threading.get_ident())
    _open_steps[threading.get_ident()] = _Step(weights, causes.now(), STALE_AUTOCAST.may_repair())
    if earlier is not None and earlier.is_repaired and not earlier.weights.isdisjoint(weights):
        # The weights have been cast again, by calls that no hook has seen.
        steps.tell_at_step(optimizer, STALE_AUTOCAST.repaired, _describe("the weights"), cause=_place_of(earlier))


@_BLOCK_ENDS.after("torch.clear_autocast_cache", when=nonempty(_open_steps), raw_args=True)
def close_step(*_: Any) -> None:
    _open_steps.discard(threading.get_ident())


@STALE_AUTOCAST.before(*aten(_CAST_WEIGHTS), when=nonempty(_open_steps))
def check_use(call: Call, /) -> None:
    if (step := _open_steps.get(threading.get_ident())) is None or not loop.is_autocast_on():
        return
    weight = next((each for each in call.inputs if id(each) in step.weights), None)
    step.looks_left -= 1
    if weight is not None:
        tell = STALE_AUTOCAST.repaired if step.is_repaired else STALE_AUTOCAST.report
        tell(_describe(f"a weight of size {tuple(weight.shape)}"), cause=_place_of(step))
    if weight is not None or step.looks_left <= 0:
        _open_steps.discard(threading.get_ident())


def _describe(weights: str) -> str:
    return f"this autocast block had cached its cast of {weights} from before the optimizer's step"


def _place_of(step: _Step) -> str | None:
    return places.format_location(*step.location)
