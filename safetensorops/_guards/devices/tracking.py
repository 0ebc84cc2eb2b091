"""From the two ends of a non-blocking copy to an entry in the ledger."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from torch import Tensor

from safetensorops._checking import causes
from safetensorops._compat import storages
from safetensorops._compat.backends import is_pinned
from safetensorops._compat.parts import parts_of
from safetensorops._compat.streams import Backend, backend_of
from safetensorops._compat.tensors import PLAIN_TYPES, base_of, is_real
from safetensorops._guards.devices.homes import HOMES
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._guards.devices.ledger.book import COPY_WEIGHT
from safetensorops._guards.devices.ledger.records import ARRIVING, COPIED_FROM, COPIED_TO, LEAVING, span_of
from safetensorops._hooks.copies import Exemption, Recipe, Side


def track(source: Any, destination: Any, *, is_fresh: bool = False) -> Recipe | Exemption | None:
    """Protect both ends of a copy that has just been queued. A fresh destination was allocated for it."""
    sources, destinations = parts_of(source), parts_of(destination)
    if len(sources) != len(destinations):  # some backends have sparse tensors but do not show their parts
        _track_unpaired(sources, destinations or [destination], arrives=False, is_fresh=False)
        _track_unpaired(destinations, sources or [source], arrives=True, is_fresh=is_fresh)
        return None
    recipes = [_track_pair(*pair, is_fresh) for pair in zip(sources, destinations, strict=True)]
    is_plain = type(source) in PLAIN_TYPES and type(destination) in PLAIN_TYPES and len(recipes) == 1
    return recipes[0] if is_plain and not LEDGER.captures else None


def _track_pair(source: Tensor, destination: Tensor, is_fresh: bool) -> Recipe | Exemption | None:
    arrives = destination.is_cpu
    host, far = (destination, source) if arrives else (source, destination)
    if (backend := backend_of(far.device)) is None or not far.numel():
        return None
    if not host.is_cpu:
        _track_device_end(source, COPIED_FROM, is_fresh=False)
        _track_device_end(destination, COPIED_TO, is_fresh)
        return None
    if arrives and backend.traits.fills_at_once(host):
        return Exemption(unless=is_pinned)
    if not arrives and backend.traits.reads_at_once(host, far, non_blocking=True):
        _track_device_end(far, COPIED_TO, is_fresh)
        is_alone = not HOMES.may_matter(backend.current_stream())
        return Exemption(unless=is_pinned) if is_alone and backend.traits.stages_pageable_uploads else None
    return _track_host_end(host, far, backend, arrives=arrives, is_fresh=is_fresh and not arrives)


def _track_unpaired(parts: list[Tensor], far_parts: list[Any], *, arrives: bool, is_fresh: bool) -> None:
    far = next((part for part in far_parts if is_real(part) and not part.is_cpu), None)
    for part in filter(Tensor.numel, parts):
        if not part.is_cpu:
            _track_device_end(part, COPIED_TO if arrives else COPIED_FROM, is_fresh)
        elif far is not None and (backend := backend_of(far.device)) is not None:
            _track_host_end(part, None, backend, arrives=arrives, is_fresh=is_fresh)


def _track_device_end(tensor: Tensor, side: Side, is_fresh: bool) -> None:
    """There is no host memory to hold, so only another stream could do harm."""
    if (backend := backend_of(tensor.device)) is None or not HOMES.may_matter(stream := backend.current_stream()):
        return
    if not is_fresh:
        HOMES.share(stream, tensor)
    LEDGER.add([(None, span_of(side, tensor), None, None, *causes.now())], _weight(tensor), 0, backend, stream)


def _weight(tensor: Tensor) -> int:
    return COPY_WEIGHT + tensor.numel() * tensor.element_size()


def _track_host_end(
    host: Tensor, far: Tensor | None, backend: Backend, *, arrives: bool, is_fresh: bool
) -> Recipe | None:
    """Host memory is held. Device memory never is: its allocator is told of the stream instead."""
    stream, storage = backend.current_stream(), host.untyped_storage()
    host_side, far_side = (ARRIVING, COPIED_FROM) if arrives else (LEAVING, COPIED_TO)
    is_held = backend.pinned_allocator is None or storages.allocator_of(storage) != backend.pinned_allocator
    share = partial(HOMES.share, stream) if HOMES.may_matter(stream) and not is_fresh else None
    if share is not None and far is not None:
        share(far)

    kept, owner = (storage, _owner_with_finalizer(host)) if is_held else (weakref.ref(storage), None)
    entry = span_of(host_side, host), None if far is None else span_of(far_side, far), kept, owner, *causes.now()
    lane = LEDGER.add([entry], _weight(host), storage.nbytes() if is_held else 0, backend, stream)

    # A recipe cannot ask whether memory is registered as pinned.
    is_by_pinning = backend.traits.blocks_pageable_downloads if arrives else backend.traits.stages_pageable_uploads
    if lane is None or (is_by_pinning and is_held):
        return None
    when_full = partial(LEDGER.end_batch, lane)
    return Recipe(lane, backend.current_stream, stream, host_side, far_side, is_held, COPY_WEIGHT, share, when_full)


def _owner_with_finalizer(host: Tensor) -> Tensor | None:
    """Its death might unregister the memory. Any other tensor could come to hold a graph or device memory."""
    owner = base if (base := base_of(host)) is not None else host
    return owner if weakref.getweakrefcount(owner) and not owner.requires_grad else None
