"""Values that backward needs are changed after forward, and autograd is not told."""

from __future__ import annotations

import threading
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from safetensorops._checking.access import on_access
from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd, storage_flags, storages, streams
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import base_of, storage_of, view_count
from safetensorops._findings import places
from safetensorops._guards.autograd.needed_values import Moment, check_at_use
from safetensorops._hooks import AddressSet
from safetensorops._hooks.training import ClearedPlaces, called_from, shares_storage, storage_key
from safetensorops._hooks.triggers import WRITTEN, Trigger, held, on_device, watched
from safetensorops._memory import entry_points
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.geometry import Geometry, is_in_memory
from safetensorops._memory.regions import Region
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.call import Call
from safetensorops._operators.schemas import Schema
from safetensorops._operators.selectors import Argument
from safetensorops._system import frames, raw_memory

REPLACED_VALUES = Rule(
    "replaced-values",
    summary="Backward uses a tensor whose values were changed after forward, by a route that autograd cannot see.",
    explanation="An in-place op bumps a version, so that backward can tell. `.data =`, a write through `.data`, NumPy "
    "or a pointer, and a collective do not, and a tensor that a custom Function keeps on `ctx` has no version check "
    "at all. This rule takes a checksum before the change, and compares it when backward needs the tensor: swapping "
    "values out and back in stays allowed.",
    remedy="run backward first, change a copy, or put the old values back before backward",
    strict=True,
    unsupported=autograd.why_no_saved_tensors,
)

_TENSORS_REMEMBERED, _CHANGES_REMEMBERED, _MOST_HARMLESS_LOOKS = 50_000, 32, 16


class _Part(NamedTuple):
    """Of a storage."""

    region: Region
    geometry: Geometry
    dtype: torch.dtype

    def within(self, storage: UntypedStorage) -> Tensor | None:
        if storage_flags.is_marked(storage) or self.region.stop > storage.nbytes():
            return None
        sizes, strides, offset = self.geometry
        with no_modes_no_grad():
            return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, offset, sizes, strides)


class _Change(NamedTuple):
    moment: Moment
    checksum: object
    """Of the values before it."""
    part: _Part | None
    """None if a tensor was given other memory."""
    is_in_function: bool


# An entry may outlive its tensor. That is harmless: a later tensor at its address is only saved by later nodes.
_by_tensor: dict[int, deque[_Change]] = {}
_by_storage: Watchlist[deque[_Change]] = Watchlist()
_refilled: Watchlist[None] = Watchlist()
"""Storages that are resized. Sharding frees and refills them between forward and backward, by design."""
_given_to_functions = AddressSet()
"""The storages of the inputs of custom Functions since the last backward, which those may have kept on `ctx`."""
_writes_without_alias = ClearedPlaces()


# Noting changes


def _note(history: deque[_Change], tensor: Tensor, part: _Part | None) -> None:
    moment = Moment.now()
    if history and history[-1].moment[:2] == moment[:2] and history[-1].part == part:
        return  # no node has seen the present values
    history.append(_Change(moment, _checksum(tensor), part, autograd.is_in_function()))


@REPLACED_VALUES.before(entry_points.SET_DATA, when=held("tensor"))
def note_assignment(tensor: Tensor, value: Any, /) -> None:
    history = _by_tensor.pop(autograd.identity(tensor), None) or deque(maxlen=_CHANGES_REMEMBERED)
    _by_tensor[autograd.identity(tensor)] = history
    _note(history, tensor, None)
    if len(_by_tensor) > _TENSORS_REMEMBERED:
        _by_tensor.pop(next(iter(_by_tensor)), None)


def _note_write(tensor: Tensor) -> None:
    is_between_passes = autograd.next_sequence_number() > 0 and autograd.running_backward_pass() == -1
    if not (is_between_passes and is_in_memory(tensor)) or (storage := tensor.untyped_storage()) in _refilled:
        return
    if (history := _by_storage.get(storage)) is None:
        _by_storage.put(storage, history := deque(maxlen=_CHANGES_REMEMBERED))
    if not (tensor.is_conj() or tensor.is_neg()):
        _note(history, tensor, _Part(Region.of(tensor), Geometry.of(tensor), tensor.dtype))


def _has_separate_alias(tensor: Tensor) -> bool:
    """Whether its memory is also that of a tensor which is no view of it, and so may have a version of its own."""
    root = tensor if (base := base_of(tensor)) is None else base
    return not root.requires_grad and (storages.tensor_count(root.untyped_storage()) or 0) > 1 + view_count(root)


def _is_in_place(schema: Schema) -> bool:
    """Not one that updates statistics on the side, which its backward does not read."""
    return schema.operator.startswith("aten::") and (schema.operator.endswith("_") or "out" in schema.having(WRITTEN))


_MAY_BE_UNSEEN = shares_storage(WRITTEN, unless_at=_writes_without_alias) | watched(_given_to_functions, WRITTEN)


@REPLACED_VALUES.before(EVERY_OPERATOR, when=_MAY_BE_UNSEEN, overload_filter=_is_in_place)
def note_write(call: Call, /) -> None:
    unseen = {
        storage_key(each)
        for each in call.tensors(WRITTEN)
        if storage_of(each) is not None and (storage_key(each) in _given_to_functions or _has_separate_alias(each))
    }
    if not unseen and (frame := frames.of_hooked_call()) is not None:
        _writes_without_alias.count_look(frame, _MOST_HARMLESS_LOOKS)
    for tensor in call.writes if unseen else ():
        if storage_key(tensor) in unseen:
            _note_write(tensor)


def _may_be_saved(argument: Argument) -> Trigger:
    return shares_storage(argument) | held(argument)


@REPLACED_VALUES.before(
    EVERY_OPERATOR, when=_may_be_saved(WRITTEN), overload_filter=lambda schema: "c10d" in schema.operator
)
def note_collective(call: Call, /) -> None:
    for tensor in call.writes:
        _note_write(tensor)


@on_access(
    REPLACED_VALUES, Kind.EXPORT | Kind.POINTER, lambda each: _may_be_saved(each) & ~on_device(each), operators=False
)
def note_export(accesses: list[Access]) -> None:
    frame = frames.of_hooked_call()
    for access in accesses:
        if access.tensor is not None and (access.kind is Kind.EXPORT or (frame and places.is_users(frame))):
            _note_write(access.tensor)


@on_access(REPLACED_VALUES, Kind.MOVE, lambda each: ~watched(_refilled.addresses, each), operators=False)
def note_resize(accesses: list[Access]) -> None:
    for access in accesses:
        if access.new_nbytes is not None:
            _refilled.put(access.storage, None)
            _by_storage.discard(access.storage)


@REPLACED_VALUES.before(autograd.FUNCTION_ENTRY, when=called_from(autograd.APPLY_CODE))
def note_function_inputs() -> None:
    if torch.is_grad_enabled() and len(_given_to_functions) < _TENSORS_REMEMBERED:
        for key in filter(None, map(storage_key, autograd.inputs_of_function())):
            _given_to_functions.add(key)


# Judging them


@REPLACED_VALUES.before(autograd.RUN_BACKWARD)
def watch_backward(_: Any, tensors: Any, *__: Any, **___: Any) -> None:
    for key in _given_to_functions.copy():
        _given_to_functions.discard(key)
    if _by_tensor or len(_by_storage.addresses):  # hooks may still swap values, in either direction, before a node runs
        check_at_use(REPLACED_VALUES, filter(_needs_changed_tensor, autograd.nodes_behind(tensors)), _check_node)


def _needs_changed_tensor(node: autograd.Node) -> bool:
    needed = autograd.needed_by(node)
    return bool(needed) and (bool(_by_tensor) or any(storage_key(each) in _by_storage.addresses for each in needed))


def _check_node(caller: threading.Thread, node: autograd.Node) -> None:
    for tensor in autograd.needed_by(node):
        for change, present in _changes_to(tensor, node, caller):
            is_changed = change.checksum is not None and _checksum(present) not in (None, change.checksum)
            if is_changed and change.moment.surely_follows(node) and not autograd.sees_change_itself(node):
                REPLACED_VALUES.report(
                    f"{node.name()} needs a tensor of size {tuple(tensor.shape)} whose values are not those it saved",
                    cause=change.moment.place,
                )
                return


def _changes_to(tensor: Tensor, node: autograd.Node, caller: threading.Thread) -> Iterator[tuple[_Change, Any]]:
    """The changes whose checksums are of what the node saw, each with the tensor that should have that checksum now."""
    if assignments := _since(node, caller, _by_tensor.get(autograd.identity(tensor))):
        yield assignments[0], tensor
        return
    if (storage := storage_of(tensor)) is None:
        return
    needed, earlier = Region.of(tensor), list[Region]()
    for change in _since(node, caller, _by_storage.get(storage)):
        if change.part is None:
            continue
        region = change.part.region
        # A Function fills its own outputs inside forward, when its node has long had its number.
        is_own = change.is_in_function and autograd.is_custom(node)
        is_first = all(region.overlaps_if_known(each) is False for each in earlier)
        if is_first and not is_own and (needed.contains(region) or region.contains(needed)):
            yield change, change.part.within(storage)
        earlier += [] if is_own else [region]


def _since(node: autograd.Node, caller: threading.Thread, history: deque[_Change] | None) -> list[_Change]:
    """The changes after the node was made. There are none if the first of them may have been forgotten."""
    later = [change for change in list(history or ()) if change.moment.follows(node, caller)]
    return later if len(later) < _CHANGES_REMEMBERED else []


def _checksum(tensor: Any) -> object:
    """None where the values cannot be read."""
    if not is_in_memory(tensor) or tensor.is_quantized:
        return None
    if not tensor.is_cpu and (stream := streams.current_stream()) is not None and streams.is_capturing(stream):
        return None
    with no_modes_no_grad():
        values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        length = values.numel() * values.element_size()
        return values.shape, length and zlib.crc32(raw_memory.view(values.data_ptr(), length))
