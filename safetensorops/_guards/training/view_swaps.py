"""Two parts of tensors are swapped as the items of a list would be."""

from __future__ import annotations

import threading
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Rule
from safetensorops._compat.tensors import is_real
from safetensorops._hooks.training import ClearedPlaces, shares_storage, storage_key
from safetensorops._memory.geometry import Geometry
from safetensorops._operators.call import Call
from safetensorops._system import bytecode, frames

VIEW_SWAP = Rule(
    "view-swap",
    summary="Two rows or elements are swapped as in a list, so that both end up with the same values.",
    explanation="`a[i]` is a view. In `a[i], a[j] = a[j], a[i]` the first assignment overwrites what the second is "
    "about to read. random.shuffle does this to a tensor, and so repeats some rows and loses others.",
    remedy="clone the right-hand sides, or index with lists: a[[i, j]] = a[[j, i]]; shuffle with torch.randperm",
)

_MOST_LOOKS = 32
"""An assignment that is harmless so often only resembles a swap."""


class _View(NamedTuple):
    storage: int
    geometry: Geometry


class _Assignment(NamedTuple):
    frame: int
    offset: int
    target: _View
    value: _View


class _InProgress(threading.local):
    assignments: tuple[_Assignment, ...] = ()


_in_progress = _InProgress()
_harmless = ClearedPlaces()


@VIEW_SWAP.before(*aten("__setitem__"), when=shares_storage("value", unless_at=_harmless))
def check_exchange(call: Call, /) -> None:
    if (frame := frames.of_hooked_call()) is None:
        return
    if (exchange := bytecode.exchange_in_progress(frame)) is None:
        _harmless.add(frame)
        return
    _harmless.count_look(frame, _MOST_LOOKS)
    earlier = [
        each
        for each in _in_progress.assignments
        if each.frame == id(frame) and each.offset in exchange.offsets and each.offset < frame.f_lasti
    ]
    _in_progress.assignments = ()
    if not (is_real(call["value"]) and _selects_plainly(call["index"]) and (targets := call.writes)):
        return
    target, value = (_View(storage_key(each), Geometry.of(each)) for each in (targets[0], call["value"]))
    if target == value or not target.geometry.end:
        return
    _in_progress.assignments = (*earlier, _Assignment(id(frame), frame.f_lasti, target, value))
    # A variable may be meant as a live view, unless it goes exactly where the other value came from.
    if any(each.target == value and (exchange.is_one_statement or each.value == target) for each in earlier):
        _harmless.restart_counts()
        VIEW_SWAP.flag(
            f"the value is a view of size {value.geometry.sizes}, which the assignment before this one has overwritten"
        )


def _selects_plainly(index: Any) -> bool:
    """Whether the view can be made again without running the program's code or waiting for a device."""
    if type(index) is slice:
        return _selects_plainly((index.start, index.stop, index.step))
    if type(index) is tuple:
        return all(map(_selects_plainly, index))
    if type(index) is Tensor:
        return index.is_cpu and index.dim() == 0 and index.element_size() > 1
    is_number = type(index) is int or (type(index).__module__ == "numpy" and isinstance(index, Integral))
    return is_number or index is None or index is ...
