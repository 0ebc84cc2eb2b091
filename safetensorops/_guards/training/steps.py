"""What the rules on training know of optimizers: which are alive, when each was made, and when it last stepped."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from torch.optim import Optimizer

from safetensorops import _hooks
from safetensorops._checking import causes
from safetensorops._checking.guards import Operator, aten
from safetensorops._checking.rule import Tracker
from safetensorops._compat import loop
from safetensorops._hooks import AddressSet, training
from safetensorops._hooks.training import ENDS_STEP, ENDS_STEP_AFTER_NEWS, LAST_STEPS, Event, called_from
from safetensorops._hooks.triggers import is_text

Note = TypeVar("Note")

STEP_END = Operator(loop.RANGE_END)

STEPS = Tracker("optimizer-steps")
NEW_PARAMETERS = Tracker("new-parameters")


class ObjectNotes(Generic[Note]):
    """A note on each of some objects, which goes when the object does. A weak dict would run their `__hash__`."""

    def __init__(self, make_note: Callable[[], Note]) -> None:
        self._make_note = make_note
        self._entries = AddressSet()

    def __getitem__(self, owner: object) -> Note:
        if (entry := self._entries.get(id(owner))) is None:
            reference = weakref.ref(owner, partial(self._entries.discard, id(owner)))
            entry = self._entries[id(owner)] = reference, self._make_note()
        return entry[1]  # type: ignore[no-any-return]

    def items(self) -> Iterator[tuple[Any, Note]]:
        for reference, note in self._entries.copy().values():
            if (owner := reference()) is not None:
                yield owner, note


@dataclass
class _Life:
    creation: Event | None = None
    forget_steps: list[object] = field(default_factory=list)


_lives = ObjectNotes(_Life)


def _enrol(optimizer: Optimizer) -> _Life:
    life = _lives[optimizer]
    if not life.forget_steps:
        life.forget_steps.append(weakref.ref(optimizer, partial(LAST_STEPS.discard, id(optimizer))))
    return life


@STEPS.before(loop.USAGE_LOG, when=is_text("event", loop.NEW_OPTIMIZER))
def note_creation(event: object) -> None:
    if (optimizer := loop.new_optimizer()) is not None:
        LAST_STEPS.discard(id(optimizer))
        _enrol(optimizer).creation = Event(training.tick(), causes.now())


@STEPS.after(STEP_END, when=ENDS_STEP_AFTER_NEWS, raw_args=True)
def enrol_stepping_optimizer(*_: object) -> None:
    if (optimizer := loop.stepping_optimizer()) is not None:
        _enrol(optimizer)


STEPS.notes(STEP_END, by=training.note_step, when=ENDS_STEP)

NEW_PARAMETERS.notes(
    loop.MAKE_SUBCLASS, *aten("requires_grad_"), by=training.note_parameter, when=called_from(loop.NEW_PARAMETER_CODE)
)


def live_optimizers() -> list[Optimizer]:
    """Those that were made, or have stepped, under the guards."""
    return [optimizer for optimizer, _ in _lives.items()]


def creation_of(optimizer: Optimizer) -> Event | None:
    return _lives[optimizer].creation


def last_step_of(optimizer: Optimizer) -> int:
    """Its time, or 0. While a step ends it is the time of that step."""
    return LAST_STEPS.get(id(optimizer)) or 0


def tell_at_step(optimizer: Optimizer, tell: Callable[..., None], message: str, *, cause: str | None) -> None:
    """Make a finding that names the step as its operation, and not the native call by which that was seen."""
    _hooks.call_as(f"{type(optimizer).__name__}.step", partial(tell, message, cause=cause))
