"""A state dict is kept as a snapshot of a model, although its tensors are aliases of the model's own."""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor, nn

from safetensorops import _hooks
from safetensorops._checking import causes
from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Followup, Rule, Tracker
from safetensorops._compat import layout, loop
from safetensorops._compat.tensors import base_of
from safetensorops._findings import UnsafeOperationError, places
from safetensorops._guards.training import steps
from safetensorops._hooks import training
from safetensorops._hooks.training import Event, called_from, may_alias_snapshot, storage_key
from safetensorops._hooks.triggers import is_instance, may_overlap

# A tensor that is detached while the guards are off may take the address of one that has a note.
SNAPSHOTS = Tracker("snapshots", on_switch=lambda _: training.forget_snapshots())

SNAPSHOTS.notes(
    *aten("detach"),
    by=training.note_snapshot,
    when=is_instance("self", nn.Parameter) | may_alias_snapshot("self"),
    native_selectors=(("self",),),
)
SNAPSHOTS.notes(
    *aten("copy_ mul_ zero_ fill_ masked_fill_ __setitem__"),
    by=training.note_edit,
    when=may_alias_snapshot("self"),
    native_selectors=(("self",),),
)

ALIASED_SNAPSHOT = Rule(
    "aliased-snapshot",
    summary="A state dict that was kept without a copy is loaded back after further steps, and restores nothing.",
    explanation="The tensors of state_dict() share their memory with the model or the optimizer. `best = "
    "model.state_dict()` follows the training, and so does any dict that is rebuilt from it with detach() or, on the "
    "host, with cpu(). Loading it back copies each weight onto itself.",
    remedy="take the snapshot with copy.deepcopy(state_dict), or clone each of its tensors",
    needs=(steps.STEPS, SNAPSHOTS),
    unsupported=loop.why_no_steps,
)


def _taking_of(snapshot: Tensor, parameter: Tensor) -> Event | None:
    """When an alias of a parameter was detached from it, if that is known."""
    root = snapshot if (base := base_of(snapshot)) is None else base
    events = training.snapshot_events(root)
    # An alias that came about unnoted may have the address, and so the note, of a dead snapshot: a parameter, a view
    # as another dtype, what `.data` returns, or what was detached from a view while the storage had no note.
    is_alike = not isinstance(root, nn.Parameter) and root.dtype == parameter.dtype
    return events.own if is_alike and layout.share_version(root, parameter) and events.latest else None


class _Latest(threading.local):
    told: tuple[str | None, int] | None = None
    """The place and the step of the latest finding, so that a load makes one and not one for each tensor."""
    is_loading = False
    refusal: UnsafeOperationError | None = None


_latest = _Latest()
_LOAD = "torch.nn.Module.load_state_dict"


@ALIASED_SNAPSHOT.before(*aten("copy_"), when=may_overlap("self", "src") & called_from(loop.LOAD_CODE))
def check_copy(self: Tensor, src: Any) -> None:
    _check_load(src)


@ALIASED_SNAPSHOT.before(loop.MAKE_SUBCLASS, when=called_from(loop.LOAD_CODE, depth=1))
def check_assignment(_: type, data: Any, *__: Any, **___: Any) -> None:
    _check_load(data)


def _check_load(snapshot: Any) -> None:
    if (load := loop.replacement_in_progress()) is None or snapshot is load.old:
        return
    storage = storage_key(snapshot)
    if not storage or storage != storage_key(load.old) or (taking := _taking_of(snapshot, load.old)) is None:
        return
    _, _, edit, step = training.snapshot_events(snapshot)
    if step is None or step.time < max(taking.time, edit.time if edit else 0):
        return
    if (occasion := (causes.here(), step.time)) == _latest.told or _latest.refusal is not None:
        return
    cause = places.format_location(*taking.location)
    message = f"the value for {load.key} is the parameter's own memory, which steps have changed since it was taken"
    try:
        _hooks.call_as(_LOAD, lambda: ALIASED_SNAPSHOT.flag(message, cause=cause))
    except UnsafeOperationError as refusal:
        _latest.refusal = refusal if _latest.is_loading else None
        raise
    _latest.told = occasion


LOAD_REFUSALS = Tracker("load-refusals")
"""Torch turns whatever a copy raises into a RuntimeError of its own. Only the strict tier needs that undone."""


@LOAD_REFUSALS.before(_LOAD)
def raise_refusal_as_it_was(*_: Any, **__: Any) -> Followup | None:
    def finish(_: object) -> None:
        _latest.is_loading = False
        if _latest.refusal is not None:
            raise vars(_latest).pop("refusal")

    if _latest.is_loading:
        return None
    _latest.is_loading = True
    return Followup(after=finish, failed=finish)
