"""Two modules shared a parameter, and each has been given one of its own."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from safetensorops._checking import causes
from safetensorops._checking.guards import aten
from safetensorops._checking.modules import Census, Slot
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd, loop
from safetensorops._compat.switches import torch_function_disabled
from safetensorops._compat.tensors import PLAIN_TYPES
from safetensorops._findings import places
from safetensorops._guards.training import steps
from safetensorops._hooks import AddressSet, training
from safetensorops._hooks.training import called_from
from safetensorops._hooks.triggers import nonempty
from safetensorops._memory.geometry import Geometry
from safetensorops._memory.watchlist import Watchlist

LOST_TIE = Rule(
    "lost-tie",
    summary="Weights that were tied are trained apart after to_empty() or load_state_dict(assign=True).",
    explanation="Both give each module a new Parameter, even where two modules shared one. The model then has more "
    "parameters than was meant, and a loader that ties them again keeps only one half of what was learnt.",
    remedy="tie the weights again afterwards, before the optimizer is made",
    needs=(steps.STEPS, steps.NEW_PARAMETERS),
    unsupported=loop.why_no_steps,
)


@dataclass
class _Heirs:
    """The slots that held one parameter, each with the id of the new one that torch has put there."""

    location: causes.CodeLocation
    slots: dict[tuple[int, str], tuple[Slot, int]] = field(default_factory=dict)


_replaced: Watchlist[dict[tuple[int, Geometry], _Heirs]] = Watchlist()
"""Parameters that some slot has given up. An entry lasts while another slot may still hold the parameter."""
_broken = AddressSet()
"""The ties that are broken for now."""

_REPLACES = called_from(loop.CONVERT_CODE, depth=1) | called_from(loop.LOAD_CODE, depth=1)


@LOST_TIE.after(loop.MAKE_SUBCLASS, when=_REPLACES, raw_args=True)
@LOST_TIE.after(*aten("requires_grad_"), when=called_from(loop.LOAD_CODE), raw_args=True)
def note_replacement(args: object, kwargs: object, new: Any) -> None:
    if (replacement := loop.replacement_in_progress()) is None:
        return
    module, name, old, _ = replacement
    key, heir = (id(module), name), (Slot.of(module, name), id(new))
    for address, tie in _broken.copy().items():
        if any(slot.parameter is None for slot, _ in tie.slots.values()):
            _broken.discard(address)
        elif key in tie.slots and tie.slots[key][1] == id(old):
            tie.slots[key] = heir
    with torch_function_disabled():
        if type(old) not in PLAIN_TYPES or old.layout is not torch.strided or old.is_nested:
            return
        storage, identity = old.untyped_storage(), (autograd.identity(old), Geometry.of(old))
    if (known := _replaced.get(storage)) is None:
        _replaced.put(storage, known := {})
    heirs = known.setdefault(identity, _Heirs(causes.now()))
    heirs.slots[key] = heir
    if len(heirs.slots) > 1:
        _broken[id(heirs)] = heirs
        training.announce_news()


@LOST_TIE.after(steps.STEP_END, when=nonempty(_broken) & training.ENDS_STEP_AFTER_NEWS)
def check_ties() -> None:
    if (optimizer := loop.stepping_optimizer()) is None:
        return
    held, census = set(map(id, loop.parameters_held_by(optimizer))), None
    for address, tie in _broken.copy().items():
        # A slot that the program has set since then has been tied again, or untied on purpose.
        halves = [(slot, slot.parameter) for slot, new in tie.slots.values() if id(slot.parameter) == new]
        if len(halves) < len(tie.slots) or len({id(half) for _, half in halves}) < 2:
            _broken.discard(address)
        elif any(half is not None and id(half) in held and half.requires_grad for _, half in halves):
            _broken.discard(address)
            census = census or Census()
            names = (census.name_of(module, slot.name) for slot, _ in halves if (module := slot.module()) is not None)
            message = f"{' and '.join(names)} were one parameter, and are now trained apart"
            steps.tell_at_step(optimizer, LOST_TIE.flag, message, cause=places.format_location(*tie.location))
