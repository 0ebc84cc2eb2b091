"""Indices and labels that would trip a device-side assert, judged from what was seen of them on the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetensorops._checking import causes
from safetensorops._checking.guards import EVERY_OPERATOR, aten
from safetensorops._checking.rule import Fault, Rule
from safetensorops._checking.scanning import UNREADABLE, can_scan, entry, first
from safetensorops._compat import startups, storages, streams
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real, layers_of
from safetensorops._findings import UnsafeIndexError, places
from safetensorops._guards.devices.indexings import FAMILIES, HAS_DEVICES, Family, Indexing
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._hooks import bounds
from safetensorops._hooks.bounds import NOTED, bounds_of, has_bounds
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import NEVER, WRITTEN, Trigger, given, nonempty, on_device, takes, watched
from safetensorops._operators.call import Call

_INTEGERS = (torch.uint8, torch.int32, torch.int64)


def _start_afresh(_: bool) -> None:
    """Nothing is seen while the rule is off."""
    for address in NOTED.copy():
        NOTED.discard(address)
    if startups.has_any_started():
        note_startup()


DEVICE_INDICES = Rule(
    "device-indices",
    summary="An index or a label on a device is out of range.",
    explanation="On CUDA the kernel trips a device-side assert, which surfaces at some later line and leaves the "
    "device unusable; other backends return garbage. Torch does not check, because it would have to wait for the "
    "device. The guard notes the least and greatest of the integers as they leave the host, and reads the device "
    "only to confirm a suspicion.",
    remedy="keep each index below the size of what it indexes",
    unsupported=storages.why_no_lasting_objects,
    on_switch=_start_afresh,
)


@DEVICE_INDICES.before(*startups.STARTUPS)
def note_startup(*_: Any, **__: Any) -> None:
    HAS_DEVICES.set(True)


# Following the values


def _note_result(operators: str, source: str, when: Trigger) -> None:
    DEVICE_INDICES.notes(
        *aten(operators), by=bounds.note_result, native_selectors=((source,),), when=when, outcome=Outcome.ON_DEVICE
    )


def _is_noted(argument: str) -> Trigger:
    return watched(NOTED, argument) & has_bounds(argument)  # the latter spares calls on floats the look-up


def _note_write(operators: str, source: str) -> None:
    when = on_device("self") & has_bounds(source)
    DEVICE_INDICES.notes(*aten(operators), by=bounds.note_write, native_selectors=((source,), ("self",)), when=when)


_note_result("to _to_copy type_as", "self", (takes("device", "dtype", "other") | nonempty(NOTED)) & has_bounds("self"))
_note_result("copy", "src", on_device("self") & has_bounds("src"))
_note_result("as_tensor", "self", given("device") | _is_noted("self"))
_note_result("new_tensor", "data", given("device") | on_device("self"))
_note_result("full", "fill_value", given("device"))
_note_result("full_like new_full", "fill_value", given("device") | on_device("self"))
_note_write("copy_ _foreach_copy_", "src")
_note_write("__setitem__", "value")
DEVICE_INDICES.notes(
    *aten("arange"),
    by=bounds.note_progression,
    native_selectors=(("start", "end"), ("start",), ("step",)),
    when=given("device") | on_device("out"),
    outcome=Outcome.ON_DEVICE,
)

# These keep every value. What selects some, as a mask does, is there to leave out those that would be suspected.
_note_result("clone contiguous reshape reshape_as flatten ravel repeat tile roll flip", "self", _is_noted("self"))
_note_result("pad constant_pad_nd", "self", _is_noted("self"))
_note_result("cat concat concatenate stack hstack vstack", "tensors", _is_noted("tensors"))

# Handlers finish in reverse, so a write ends the old note before it makes a new one.
DEVICE_INDICES.notes(
    EVERY_OPERATOR, by=bounds.forget_written, native_selectors=((WRITTEN,),), when=watched(NOTED, WRITTEN)
)


# Judging them

_cleared: set[tuple[str, int, int] | None] = set()
"""The places at which a suspicion has proved false."""


def _place() -> tuple[str, int, int] | None:
    code, instruction = causes.now()
    return code and (code.co_filename, code.co_firstlineno, instruction)


def _is_captured(tensor: Tensor) -> bool:
    """A capture forbids waits on every stream, and the kernels that would fill the tensor do not run."""
    backend = streams.backend_of(tensor.device)
    return backend is not None and (bool(LEDGER.captures) or streams.is_capturing(backend.current_stream()))


UNREADABLE.append(_is_captured)


def _indexings(family: Family, call: Call) -> list[Indexing]:
    """A subclass that dispatches by itself, such as a sharded table, has its own idea of the range."""
    if not all(is_real(layers_of(tensor)[-1]) and not tensor.is_nested for tensor in call.tensors()):
        return []
    with no_modes_no_grad():
        return [each for each in family.indexings(call) if _holds_integers(each.values)]


def _holds_integers(values: object) -> bool:
    return isinstance(values, Tensor) and values.dtype in _INTEGERS and values.numel() > 0


def _find_stray(indexing: Indexing) -> str | None:
    """This waits for the device."""
    with no_modes_no_grad():
        values = indexing.values
        once_each = [
            min(size, 1) if stride == 0 else size for size, stride in zip(values.shape, values.stride(), strict=True)
        ]
        values = values.as_strided(once_each, values.stride()).cpu().long()
        stray = first(indexing.is_stray(values))
        return None if stray is None else f"{entry(indexing.name, values, stray)}, but {indexing.limit}"


def _confirm(indexing: Indexing) -> None:
    known = bounds_of(indexing.values)
    if known is None or not any(map(indexing.is_stray, known.extremes)) or not can_scan(indexing.values):
        return
    if (fault := _find_stray(indexing)) is not None:
        cause = places.format_location(*known.moment)
        DEVICE_INDICES.report(fault, cause=cause, remedy=indexing.remedy, error=UnsafeIndexError)
    else:
        _cleared.add(_place())


def _declare(family: Family) -> None:
    operators = aten(family.operators)

    @DEVICE_INDICES.before(*operators, when=family.suspected)
    def check_suspicion(call: Call, /) -> None:
        if _place() not in _cleared:
            for indexing in _indexings(family, call):
                _confirm(indexing)

    @DEVICE_INDICES.requires(*map(str, operators), reads_values=family.argument, when=NEVER)
    def check_on_device(call: Call, /) -> Fault | None:
        """In the strict tier, as `device-values`."""
        for indexing in () if DEVICE_INDICES.has_objected() else _indexings(family, call):
            if (fault := _find_stray(indexing)) is not None:
                return Fault(fault, indexing.remedy, UnsafeIndexError)
        return None


for _family in FAMILIES:
    _declare(_family)
