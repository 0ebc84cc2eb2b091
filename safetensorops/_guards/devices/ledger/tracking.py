"""From the two ends of a non-blocking copy to an entry in the ledger."""

from __future__ import annotations

import weakref
from sys import _getframe
from types import FrameType
from typing import Any
from weakref import getweakrefcount

import torch
from torch import Tensor

from safetensorops import _hooks
from safetensorops._checking.regions import Axes, Region
from safetensorops._compat import storages, streams
from safetensorops._compat.parts import parts_of
from safetensorops._compat.streams import Backend, Stream, backend_of
from safetensorops._compat.tensors import TorchFunctionDisabled, is_function_mode_on, is_real
from safetensorops._findings.places import user_frame
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._hooks import describe_copy

ONE_STREAM = _hooks.AddressSet()
"""Has a member, for triggers to see, until the program first switches streams."""
ONE_STREAM.add(id(ONE_STREAM))

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CALLER_DEPTH = 4  # above _hold are track, a check, its containment, and then whoever called torch
_user_files: set[str] = set()
_backends: dict[int, Backend | None] = {}  # by the native core's code for the device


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
    """Protect both ends of a copy that has just been queued. A fresh destination was allocated for it.

    Nearly every copy takes the first path, on which each call shows in the benchmark.
    """
    if (
        type(source) in _PLAIN_TYPES
        and type(destination) in _PLAIN_TYPES
        and (description := describe_copy(source, destination)) is not None
        and not is_function_mode_on()
    ):
        arrives, device, address, nbytes, start, length = description
        host, other = (destination, source) if arrives else (source, destination)
        if device not in _backends:
            _backends[device] = backend_of(other.device)
        if (backend := _backends[device]) is not None:
            stream = backend.current_stream()
            if (arrives or not is_fresh) and (stream.stream_id or not ONE_STREAM):
                _share(other, stream)
            if backend.stages_pageable and not arrives and host.dtype is not other.dtype:
                length = 0  # it has been read already
            _hold(host, arrives, address, nbytes, start, length, (), backend, stream)
    else:
        with TorchFunctionDisabled():
            _track_parts(source, destination, is_fresh)


def _track_parts(source: Any, destination: Any, is_fresh: bool) -> None:
    """The general case: storages, subclasses, sparse, wrapped and scattered tensors, and copies between devices."""
    sources, destinations = parts_of(source), parts_of(destination)
    # Some backends have sparse tensors but do not show their parts.
    _track_end(sources, destinations or [destination], arrives=False, is_fresh=False)
    _track_end(destinations, sources or [source], arrives=True, is_fresh=is_fresh)


def _track_end(parts: list[Tensor], far_parts: list[Any], *, arrives: bool, is_fresh: bool) -> None:
    far = next((part for part in far_parts if is_real(part) and not part.is_cpu), None)
    for part in parts:
        on_device = far if part.is_cpu else part
        if on_device is None or (backend := backend_of(on_device.device)) is None or not part.numel():
            continue
        stream = backend.current_stream()
        if part.is_cpu:
            storage, (start, length, axes) = part.untyped_storage(), Region.of(part)
            if backend.stages_pageable and not arrives and (axes or part.dtype is not on_device.dtype):
                length = 0  # it has been read already
            _hold(part, arrives, storages.address(storage), storage.nbytes(), start, length, axes, backend, stream)
        elif not is_fresh and (stream.stream_id or not ONE_STREAM):
            _share(part, stream)


def _share(tensor: Tensor, stream: Stream) -> None:
    """Device memory is never held: its allocator is told of the stream instead."""
    if not (LEDGER.captures and streams.is_capturing(stream)):
        streams.record_stream(tensor, stream)


def _hold(
    host: Tensor,
    arrives: bool,
    address: int,
    nbytes: int,
    start: int,
    length: int,
    axes: Axes,
    backend: Backend,
    stream: Stream,
) -> None:
    try:
        storage: Any = host.untyped_storage()
    except RuntimeError:  # it is wrapped by a transform
        return
    if backend.pinned_allocator and storages.allocator_of(storage) == backend.pinned_allocator:
        storage, owner, nbytes = weakref.ref(storage), None, 0
    elif backend.stages_pageable and not streams.is_pinned(host):
        return
    else:
        # Only a tensor with a finalizer is held itself: any other could come to hold a graph or device memory.
        owner = host._base
        if owner is None:
            owner = host
        if not getweakrefcount(owner) or owner.requires_grad:
            owner = None

    # Not a search, as in causes.now(): making an object of each frame on the way would cost a tenth more per copy.
    try:
        frame: FrameType | None = _getframe(_CALLER_DEPTH)
    except ValueError:
        frame = None
    if frame is not None and (code := frame.f_code).co_filename in _user_files:
        instruction = frame.f_lasti
    else:
        code, instruction = _find_caller()
    index = LEDGER.destinations if arrives else LEDGER.sources
    LEDGER.add((index, address, length, start, axes, storage, owner, code, instruction), nbytes, backend, stream)


def _find_caller() -> tuple[Any, int]:
    frame = user_frame()
    if frame is None:
        return None, 0
    _user_files.add(frame.f_code.co_filename)
    return frame.f_code, frame.f_lasti
