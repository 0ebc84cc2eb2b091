"""A model has been given new parameters, and its optimizer still holds the old ones."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import Parameter, UninitializedParameter
from torch.optim import Optimizer

from safetensorops._checking.modules import Census, Slot
from safetensorops._checking.rule import Rule
from safetensorops._compat import loop
from safetensorops._findings import places
from safetensorops._guards.training import steps
from safetensorops._hooks import training

STALE_OPTIMIZER = Rule(
    "stale-optimizer",
    summary="An optimizer holds parameters that its model has since replaced, so that the new ones are never trained.",
    explanation="Assigning a new Parameter or layer, fully_shard, to_empty() and load_state_dict(assign=True) all give "
    "the model new parameters. An optimizer that was made before goes on with the old ones, which get no gradient.",
    remedy="make the optimizer after the model's last change, or give it the new parameters with add_param_group",
    needs=(steps.STEPS, steps.NEW_PARAMETERS),
    unsupported=loop.why_no_steps,
)

_MOST_STEPS_WITHOUT_GRADIENT = 8


class _Successor(NamedTuple):
    """A module's parameter that no optimizer holds, and that may have replaced one that has left every module."""

    slot: Slot
    name: str


@dataclass
class _Inquiry:
    homes: dict[int, Slot | None] = field(default_factory=dict)
    """Where the latest census found each of the optimizer's parameters, by its id."""
    left: set[int] = field(default_factory=set)
    """The ids of those that it found in no module, and without a gradient."""
    successors: list[_Successor] = field(default_factory=list)
    steps_left: int = 0


_inquiries = steps.ObjectNotes(_Inquiry)


@STALE_OPTIMIZER.after(steps.STEP_END, when=training.ENDS_STEP_AFTER_NEWS)
def check_parameters() -> None:
    if (optimizer := loop.stepping_optimizer()) is None:
        return
    inquiry = _inquiries[optimizer]
    if any(_may_have_left(each, inquiry) for each in loop.parameters_held_by(optimizer) if _lacks_gradient(each)):
        _look_for_successors(optimizer, inquiry)
    if inquiry.successors and any(
        id(each) in inquiry.left and not _lacks_gradient(each) for each in loop.parameters_held_by(optimizer)
    ):
        inquiry.successors = []  # it is still in use, outside any module
    if not inquiry.successors:
        return
    held = {id(each) for other in steps.live_optimizers() for each in loop.parameters_held_by(other)}
    untrained = [
        (parameter, name)
        for slot, name in inquiry.successors
        if (parameter := slot.parameter) is not None and parameter.grad is not None and id(parameter) not in held
    ]
    inquiry.steps_left -= 1
    if inquiry.steps_left > 0 and not untrained:
        training.announce_news()  # a first step is often taken without gradients, to please a scheduler
    else:
        inquiry.successors = []
    if untrained:
        _flag(optimizer, untrained)


def _lacks_gradient(parameter: Tensor) -> bool:
    return parameter.is_leaf and parameter.requires_grad and parameter.grad is None


def _may_have_left(parameter: Tensor, inquiry: _Inquiry) -> bool:
    if id(parameter) not in inquiry.homes:
        return True
    home = inquiry.homes[id(parameter)]
    return home is not None and home.parameter is not parameter


def _look_for_successors(optimizer: Optimizer, inquiry: _Inquiry) -> None:
    creation = steps.creation_of(optimizer)
    if creation is not None and creation.time > training.latest_parameter_time():
        return
    census, held = Census(), list(loop.parameters_held_by(optimizer))
    members = list(census.parameters())
    homes = {id(parameter): (module, name) for module, name, parameter in members}
    inquiry.homes = {id(each): Slot.of(*homes[id(each)]) if id(each) in homes else None for each in held}
    homeless = [each for each in held if id(each) not in homes and isinstance(each, Parameter) and each.requires_grad]
    left = list(filter(_lacks_gradient, homeless))
    roots = {id(census.root_of(homes[id(each)][0])) for each in held if id(each) in homes}
    holds_master_copies = not roots and len(left) < len(homeless) / 2
    if not left or holds_master_copies or not census.is_complete:
        return
    trained = {id(each) for other in census.optimizers for each in loop.parameters_held_by(other)}
    shapes = {each.shape for each in left if not isinstance(each, UninitializedParameter)}
    inquiry.left, inquiry.successors, inquiry.steps_left = set(map(id, left)), [], _MOST_STEPS_WITHOUT_GRADIENT
    for module, name, parameter in members:
        if id(parameter) in trained or not parameter.requires_grad or isinstance(parameter, UninitializedParameter):
            continue
        is_successor = parameter.shape in shapes
        if creation is not None:
            made = training.creation_of(parameter)
            is_related = is_successor or len(left) == len(held) > 1 or id(census.root_of(module)) in roots
            is_successor = is_related and made is not None and made.time > creation.time
        if is_successor:
            inquiry.successors.append(_Successor(Slot.of(module, name), census.name_of(module, name)))


def _flag(optimizer: Optimizer, untrained: list[tuple[Tensor, str]]) -> None:
    (parameter, name), others = untrained[0], len(untrained) - 1
    made = training.creation_of(parameter)
    steps.tell_at_step(
        optimizer,
        STALE_OPTIMIZER.flag,
        f"no optimizer trains {name}{f' or {others} more' if others else ''}: "
        "this one holds parameters that the model no longer has",
        cause=made and places.format_location(*made.location),
    )
