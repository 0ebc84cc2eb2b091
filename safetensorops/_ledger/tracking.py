"""From the two ends of a non-blocking copy to an entry in the ledger."""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from safetensorops import _hooks
from safetensorops._compat import storages, streams
from safetensorops._compat.parts import nbytes_of, parts_of
from safetensorops._compat.streams import backend_of
from safetensorops._ledger import LEDGER
from safetensorops._ledger.records import Copy, Index
from safetensorops._ledger.regions import Region
from safetensorops._places import user_frame

ONE_STREAM = _hooks.AddressSet()
"""Has a member, for triggers to see, until the program first switches streams."""
ONE_STREAM.add(id(ONE_STREAM))

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CALLER_DEPTH = 4  # above _hold are track, a check, its containment, and then whoever called torch
_user_files: set[str] = set()


def notice_switch() -> None:
    ONE_STREAM.discard(id(ONE_STREAM))


def is_non_blocking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """On every route the flag is the first Boolean argument. That of `to(copy=True)` follows it."""
    if kwargs.get("non_blocking") is True or kwargs.get("async") is True:
        return True
    for value in args:
        if value is True or value is False:
            return value
    return False


def track(source: Any, destination: Any, is_fresh: bool) -> None:
    """Protect both ends of a copy that has just been queued. A fresh destination was allocated for it."""
    if type(source) in _PLAIN_TYPES and type(destination) in _PLAIN_TYPES:
        try:
            if source.is_cpu:
                return _hold(source, LEDGER.sources, destination, not is_fresh)
            if destination.is_cpu:
                return _hold(destination, LEDGER.destinations, source, True)
        except RuntimeError:  # it has no storage: it is sparse, or wrapped by a transform
            pass
    return _track_parts(source, destination, is_fresh)


def _track_parts(source: Any, destination: Any, is_fresh: bool) -> None:
    """The general case: storages, subclasses, sparse and wrapped tensors, and copies without a host end."""
    sources, destinations = parts_of(source), parts_of(destination)
    for parts, index, far_parts, far_end in (
        (sources, LEDGER.sources, destinations, destination),
        (destinations, LEDGER.destinations, sources, source),
    ):
        # Some backends have sparse tensors but do not show their parts.
        far_parts = far_parts or ([far_end] if type(far_end) in _PLAIN_TYPES else [])
        other = next((part for part in far_parts if not part.is_cpu), None)
        for part in parts:
            if part.is_cpu and other is not None:
                _hold(part, index, other, False)
            elif not (is_fresh and parts is destinations) and (backend := backend_of(part.device)) is not None:
                _share(part, backend.current_stream())


def _share(tensor: Tensor, stream: streams.Stream) -> None:
    """Device memory is never held: its allocator is told of the stream instead."""
    if (stream.stream_id or not ONE_STREAM) and not (LEDGER.captures and streams.is_capturing(stream)):
        streams.record_stream(tensor, stream)


def _hold(host: Tensor, index: Index, other: Tensor, shares_other: bool) -> None:
    """Every tracked copy takes this path, on which each call of torch shows in the benchmark."""
    backend = backend_of(other.device)
    if backend is None:
        return
    storage, start, stream = host.untyped_storage(), host.data_ptr(), backend.current_stream()
    if shares_other:
        _share(other, stream)

    copy = Copy()
    if backend.pinned_allocator and storages.allocator_of(storage) == backend.pinned_allocator:
        copy.storage, copy.owner, nbytes = weakref.ref(storage), None, 0
    elif backend.stages_pageable and not streams.is_pinned(host):
        return
    else:
        # Only a tensor with a finalizer is held itself: any other could come to hold a graph or device memory.
        owner = host._base
        if owner is None:
            owner = host
        copy.owner = owner if weakref.getweakrefcount(owner) and not owner.requires_grad else None
        copy.storage, nbytes = storage, storage.nbytes()
    copy.index, copy.address = index, storages.address(storage)
    if host.is_contiguous():
        copy.start, copy.length, copy.axes = start, nbytes_of(host), ()
    else:
        copy.start, copy.length, copy.axes = Region.of(host)

    try:
        frame: FrameType | None = sys._getframe(_CALLER_DEPTH)
    except ValueError:
        frame = None
    if frame is None or frame.f_code.co_filename not in _user_files:
        frame = _find_user()
    copy.code, copy.instruction = (None, 0) if frame is None else (frame.f_code, frame.f_lasti)
    if start:  # an empty or a functional tensor has no memory
        LEDGER.add(copy, nbytes, backend, stream)


def _find_user() -> FrameType | None:
    frame = user_frame()
    if frame is not None:
        _user_files.add(frame.f_code.co_filename)
    return frame
