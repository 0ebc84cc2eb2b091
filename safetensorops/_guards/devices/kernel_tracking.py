"""What each operator does on a device, for the native core's log of kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking.containment import contain
from safetensorops._checking.guards import EVERY_OPERATOR, Operator, aten
from safetensorops._compat import streams
from safetensorops._compat.parts import parts_of
from safetensorops._guards.devices.allocations import MAY_ALLOCATE
from safetensorops._guards.devices.clocks import StreamTimeline, timeline_of
from safetensorops._guards.devices.ledger import CAPTURING
from safetensorops._guards.devices.order_tracking import LOGGING, STREAM_ORDER
from safetensorops._hooks import kernel_log
from safetensorops._hooks.kernel_log import Work
from safetensorops._hooks.triggers import ALWAYS, READ, WRITTEN, Trigger, given, on_device, takes
from safetensorops._memory import entry_points
from safetensorops._operators import corrections, transfers
from safetensorops._operators.schemas import Schema

_WAITING = (*transfers.READBACKS, *transfers.SIZED_BY_VALUES, *transfers.MAY_WAIT)
_COPYING = (*transfers.CONVERSIONS, *transfers.COPIES, *transfers.FUNCTIONAL_COPIES, "aten::type_as")
_INDEXING = ("aten::__getitem__", "aten::__setitem__")
_OF_THEIR_OWN_KIND = frozenset((*_WAITING, *_COPYING, *_INDEXING, *corrections.READS_NOTHING))
_NOT_KERNELS = ("c10d", "_c10d", "_dtensor", "fsdp", "inductor", "prim", "profiler", "symm_mem")
"""Namespaces whose operators run on streams of their own, or not at all."""

_ON_DEVICE = MAY_ALLOCATE | (takes("pin_memory") & on_device("self"))  # the latter for factories such as zeros_like
_PICKS = takes("index", "indices", "mask", "condition")


def _introduce(tensor: Tensor) -> tuple[Callable[[], object] | None, StreamTimeline | None]:
    if (backend := streams.backend_of(tensor.device)) is None:
        return None, None
    timeline = timeline_of(stream := backend.stream_for_events())
    if timeline.is_external:
        return backend.stream_token, None
    timeline.backend, timeline.stream = backend, stream
    return backend.stream_token, timeline


kernel_log.introduce_streams_by(contain(STREAM_ORDER.name, _introduce, even_if_off=True))


def _log(
    work: Work, *operators: Operator, when: Trigger, option: str = "", writes: bool = True, **options: Any
) -> None:
    STREAM_ORDER.notes(
        *operators,
        by=partial(kernel_log.note_work, work),
        native_selectors=((READ,), (WRITTEN,) if writes else (), (option,)),
        when=LOGGING & ~CAPTURING & when,
        **options,
    )


def _is_torchs(schema: Schema) -> bool:
    name = schema.operator
    return name.startswith("aten::") and name not in _OF_THEIR_OWN_KIND and name not in corrections.WRITES_IF


def _is_torchs_kernel(schema: Schema) -> bool:
    return _is_torchs(schema) and "empty" not in schema.operator


def _is_torchs_allocation(schema: Schema) -> bool:
    return _is_torchs(schema) and "empty" in schema.operator


def _is_custom(schema: Schema) -> bool:
    return not schema.operator.startswith(("aten::", *_NOT_KERNELS))


_SOMETIMES_WRITING = [
    Operator(name) for name in corrections.WRITES_IF if name.startswith("aten::") and name not in _COPYING
]

_log(Work.KERNEL, EVERY_OPERATOR, when=~_PICKS & _ON_DEVICE, overload_filter=_is_torchs_kernel)
_log(Work.SELECTIVE, EVERY_OPERATOR, when=_PICKS & _ON_DEVICE, overload_filter=_is_torchs_kernel)
_log(Work.SELECTIVE, EVERY_OPERATOR, when=_ON_DEVICE, overload_filter=_is_custom)
_log(Work.ALLOCATION, EVERY_OPERATOR, when=_ON_DEVICE, overload_filter=_is_torchs_allocation)
_log(Work.KERNEL, *_SOMETIMES_WRITING, when=_ON_DEVICE, writes=False)
_log(Work.COPY, *map(Operator, _COPYING), when=ALWAYS, option="non_blocking")
_log(Work.INDEXING, *map(Operator, _INDEXING), when=_ON_DEVICE, option="index")
_log(Work.HOST_WAIT, *map(Operator, _WAITING), when=_ON_DEVICE)
_log(Work.HOST_WAIT, *aten("where"), when=_ON_DEVICE & ~given("other"))


@STREAM_ORDER.after(entry_points.STORAGE_RESIZE, when=LOGGING & ~CAPTURING & on_device("storage"))
def note_reallocation(_: Any, storage: UntypedStorage, /, *__: Any, **___: Any) -> None:
    for part in parts_of(storage):
        kernel_log.note_fresh_memory(part)


@STREAM_ORDER.after(*streams.CAPTURE_ENDS, when=LOGGING)
def forget_kernels(*_: Any, **__: Any) -> None:
    """Which stream allocated a graph's memory says nothing of the stream that will replay it."""
    kernel_log.forget_kernels()
