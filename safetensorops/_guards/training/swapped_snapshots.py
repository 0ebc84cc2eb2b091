"""Weights are swapped into a model, put in a state dict, and swapped out again before the dict is saved."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from safetensorops import _hooks
from safetensorops._checking import causes
from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import places
from safetensorops._guards.training.snapshots import LOAD_REFUSALS, SNAPSHOTS
from safetensorops._hooks import training
from safetensorops._hooks.triggers import is_instance, nonempty, on_device
from safetensorops._memory import entry_points, pickling
from safetensorops._memory.fingerprints import fingerprint_of
from safetensorops._memory.watchlist import Watchlist

SWAPPED_SNAPSHOT = Rule(
    "swapped-snapshot",
    summary="A state dict of swapped-in weights, such as averaged ones, is saved after they were swapped out again.",
    explanation="The dict's tensors share their memory with the model. Copying the live weights back into the model "
    "copies them into the dict too, so that the checkpoint holds those and not the ones that were swapped in.",
    remedy="save before swapping back, or take the snapshot with copy.deepcopy(state_dict)",
    strict=True,
    needs=(SNAPSHOTS, LOAD_REFUSALS),
)


class _Overwrite(NamedTuple):
    time: int
    displaced: int
    """The fingerprint of the values before it."""


class _Swap(NamedTuple):
    start: int
    end: training.Event


_overwrites: Watchlist[_Overwrite] = Watchlist()
_swaps: Watchlist[_Swap] = Watchlist()
"""Those during which a snapshot was taken."""

_MAY_BE_A_WEIGHT = is_instance("self", nn.Parameter) | training.shares_storage("self")


@SWAPPED_SNAPSHOT.before(*aten("copy_"), when=_MAY_BE_A_WEIGHT & ~on_device("self"))
def note_overwrite(self: Tensor) -> Followup | None:
    storage = storage_of(self)
    if storage is None or not 0 < self.numel() * self.element_size() == storage.nbytes():
        return None
    if (before := fingerprint_of(storage)) is None:
        return None
    earlier, snapshot = _overwrites.get(storage), training.snapshot_events(self).latest
    _overwrites.put(storage, _Overwrite(training.tick(), before))
    if earlier is None or snapshot is None or snapshot.time < earlier.time or before == earlier.displaced:
        return None

    def note_swap(_: object) -> None:
        if fingerprint_of(storage) == earlier.displaced:
            _swaps.put(storage, _Swap(earlier.time, training.Event(training.tick(), causes.now())))

    return Followup(after=note_swap)


@SWAPPED_SNAPSHOT.before(entry_points.SAVE, when=nonempty(_swaps.addresses))
def check_save(*_: Any, **__: Any) -> None:
    for tensor in pickling.tensors_being_saved():
        storage = storage_of(tensor)
        swap = None if storage is None else _swaps.get(storage)
        taking = swap and training.snapshot_events(tensor).own
        if swap and taking and swap.start < taking.time < swap.end.time:
            message = f"a tensor of size {tuple(tensor.shape)} no longer holds the swapped-in values of its snapshot"
            return _hooks.call_as("torch.save", _report, message, swap)  # type: ignore[no-any-return]
    return None


def _report(message: str, swap: _Swap) -> None:
    SWAPPED_SNAPSHOT.report(message, cause=places.format_location(*swap.end.location))
