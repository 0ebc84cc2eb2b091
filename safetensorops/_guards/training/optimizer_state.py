"""An optimizer's load_state_dict keeps the very tensors that it is given."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from safetensorops._checking import causes
from safetensorops._checking.rule import Rule
from safetensorops._compat import loop
from safetensorops._findings import places
from safetensorops._guards.training import steps
from safetensorops._guards.training.snapshots import ALIASED_SNAPSHOT, SNAPSHOTS
from safetensorops._hooks import AddressSet, training
from safetensorops._hooks.training import Event, storage_key
from safetensorops._hooks.triggers import nonempty

SHARED_OPTIMIZER_STATE = Rule(
    "shared-optimizer-state",
    summary="Two optimizers step on the same momentum, because one has loaded the other's state without a copy.",
    explanation="load_state_dict copies a tensor only to change its dtype or device. After "
    "`new.load_state_dict(old.state_dict())`, or after both have loaded one dict, each step of either optimizer "
    "changes the other's moments and step counts.",
    remedy="load copy.deepcopy(state_dict)",
    needs=(steps.STEPS,),
    unsupported=loop.why_no_steps,
    unneeded=lambda: "this torch copies the state that it loads" if torch.__version__ < "2.1" else None,
)

_GIVE, _LOAD = "torch.optim.Optimizer.state_dict", "torch.optim.Optimizer.load_state_dict"


def _memory_of(state: object) -> set[int]:
    return set(map(storage_key, loop.tensors_in_state(state))) - {0}


def _state_memory(optimizer: Optimizer) -> set[int]:
    return _memory_of(vars(optimizer).get("state"))


# aliased-snapshot


@dataclass
class _Exposure:
    latest: Event | None = None
    """When the state was last handed to the program, or taken from it."""


_exposures = steps.ObjectNotes(_Exposure)


@SNAPSHOTS.after(_GIVE, _LOAD)
def note_exposure(_: object, optimizer: Optimizer, /, *__: Any, **___: Any) -> None:
    _exposures[optimizer].latest = Event(training.tick(), causes.now())


@ALIASED_SNAPSHOT.before(_LOAD)
def check_own_state(optimizer: Optimizer, /, state_dict: Any) -> None:
    exposure = _exposures[optimizer].latest
    if exposure is None or not training.snapshots_forgotten_until() < exposure.time < steps.last_step_of(optimizer):
        return
    if isinstance(state_dict, dict) and not _memory_of(state_dict.get("state")).isdisjoint(_state_memory(optimizer)):
        ALIASED_SNAPSHOT.flag(
            f"the dict holds this {type(optimizer).__name__}'s own state, which steps have changed since it was taken",
            cause=places.format_location(*exposure.location),
        )


# shared-optimizer-state


@dataclass
class _Sharing:
    optimizers: tuple[weakref.ref[Optimizer], weakref.ref[Optimizer]]
    load: Event


_sharings = AddressSet()


@SHARED_OPTIMIZER_STATE.after(_LOAD)
def note_sharing(_: object, optimizer: Optimizer, /, *__: Any, **___: Any) -> None:
    memory = _state_memory(optimizer)
    for other in steps.live_optimizers():
        is_wrapper = vars(other).get("state") is vars(optimizer).get("state")
        if not is_wrapper and not memory.isdisjoint(_state_memory(other)):
            sharing = _Sharing((weakref.ref(optimizer), weakref.ref(other)), Event(training.tick(), causes.now()))
            _sharings[id(sharing)] = sharing
            training.announce_news()


@SHARED_OPTIMIZER_STATE.after(steps.STEP_END, when=nonempty(_sharings) & training.ENDS_STEP_AFTER_NEWS)
def check_sharings() -> None:
    if (optimizer := loop.stepping_optimizer()) is None:
        return
    for address, sharing in _sharings.copy().items():
        first, second = (reference() for reference in sharing.optimizers)
        if first is None or second is None:
            _sharings.discard(address)
        elif min(steps.last_step_of(first), steps.last_step_of(second)) > sharing.load.time:
            _sharings.discard(address)
            if count := len(_state_memory(first) & _state_memory(second)):
                message = f"{count} tensors of its state are also another optimizer's, and both have stepped on them"
                cause = places.format_location(*sharing.load.location)
                steps.tell_at_step(optimizer, SHARED_OPTIMIZER_STATE.flag, message, cause=cause)
