"""The collectives and messages that gloo has under way, each with leases on its operands."""

from __future__ import annotations

import atexit
import itertools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from safetensorops._checking import causes
from safetensorops._checking.guards import Operator
from safetensorops._checking.rule import Followup, Tracker
from safetensorops._findings import context
from safetensorops._findings.interruptions import tolerating
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.triggers import on_device, option_is_false
from safetensorops._memory.leases import Lease, Leases
from safetensorops._operators import collectives, works
from safetensorops._operators.call import Call
from safetensorops._operators.routes import Style

_serials = itertools.count(1)


@dataclass(eq=False)
class Transfer:
    name: str
    location: causes.CodeLocation
    future: Any
    """None for a message, and for a collective that cannot be asked whether it has ended."""
    serial: int = field(default_factory=_serials.__next__)
    leases: list[Lease[Transfer]] = field(default_factory=list)
    handle: weakref.ref[Any] | None = None
    nbytes: int = 0
    boxed: Any = None
    """For a send, what keeps its buffer alive without its handle."""
    may_have_been_awaited: bool = False
    """The program has waited in some other way than on the handle, so only `future` can show a fault."""


LEASES: Leases[Transfer] = Leases()
_by_handle: dict[int, Transfer] = {}
_IS_ANY_OPEN = Flag()
_open: dict[Transfer, int] = {}
"""With the id of its handle."""

on_dropped: list[Callable[[Transfer], None]] = []
"""Told of a message whose handle has died before anybody waited for it."""


def end(transfer: Transfer) -> None:
    if (key := _open.pop(transfer, None)) is not None:
        LEASES.end(transfer.leases)
        _IS_ANY_OPEN.set(bool(_open))
        if _by_handle.get(key) is transfer:
            del _by_handle[key]
        transfer.leases, transfer.handle = [], None


def _end_all(*_: object) -> None:
    for transfer in list(_open):
        end(transfer)


TRANSFERS = Tracker("transfers", on_switch=_end_all)
_ANY_OPEN = _IS_ANY_OPEN.when_set

atexit.register(_end_all)  # a handle that dies later must not call into a package that is being torn down
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_all)


@TRANSFERS.before(*map(Operator, collectives.OPERATORS), when=~option_is_false("asyncOp") & ~on_device())
def lend_operands(call: Call, /) -> Followup | None:
    group = collectives.group_of(call.arguments)
    if call.route.style is not Style.COLLECTIVE or group is None or group.size() == 1:
        return None
    is_on_host = all(tensor.is_cpu for tensor in call.tensors())
    return Followup(after=partial(_begin, call)) if is_on_host and collectives.host_backend(group) == "gloo" else None


def _begin(call: Call, work: Any) -> None:
    if not works.is_native(work):
        return
    transfer = Transfer(call.operator.removeprefix("c10d::").strip("_"), causes.now(), works.future_of(work))
    if transfer.name == "send" and context.policies().repair:
        transfer.boxed, transfer.nbytes = (
            works.box(work),
            sum(each.untyped_storage().nbytes() for each in call.tensors()),
        )
    _open[transfer], _by_handle[id(work)] = id(work), transfer
    _IS_ANY_OPEN.set(True)
    transfer.handle = weakref.ref(work, partial(_after_drop, transfer))
    written = call.writes
    read = [tensor for tensor in call.tensors() if not any(tensor is each for each in written)]
    transfer.leases += LEASES.lend(written, transfer, may_be_read=False) + LEASES.lend(read, transfer, may_be_read=True)
    if transfer.serial % (len(_open) // 8 + 1) == 0:  # so that each call pays a constant share
        _sweep(before=transfer.serial, has_waited=False)


def _drop(transfer: Transfer, _: object) -> None:
    if _by_handle.get(key := _open.get(transfer, 1)) is transfer:
        del _by_handle[key]
    transfer.handle = None
    if transfer.future is None or transfer.future.done():
        end(transfer)
    for listener in on_dropped if transfer.name in ("send", "recv", "recv_any_source") else ():
        listener(transfer)


_after_drop = TRANSFERS.as_callback(_drop)


@TRANSFERS.after(works.WAIT, when=_ANY_OPEN)
@TRANSFERS.failed(works.WAIT, when=_ANY_OPEN)
def note_wait(_: object, work: Any, /, *__: Any, **___: Any) -> None:
    """Whatever a peer has answered, or all ranks have passed, may prove that earlier transfers have ended too."""
    if (transfer := _by_handle.get(id(work))) is not None:
        end(transfer)
    if transfer is None or transfer.name != "send":
        _sweep(before=transfer.serial if transfer else next(_serials), has_waited=True)


@TRANSFERS.after(works.POLL, when=_ANY_OPEN)
def note_poll(has_ended: bool, work: Any, /) -> None:
    if has_ended and (transfer := _by_handle.get(id(work))) is not None:
        end(transfer)


@TRANSFERS.before(*works.HANDOVERS, when=_ANY_OPEN)
def note_handover(work: Any, /, *_: Any, **__: Any) -> None:
    if (transfer := _by_handle.get(id(work))) is not None:
        _excuse(transfer)


@TRANSFERS.after(*works.UNSEEN_WAITS, Operator(works.WAIT_TENSOR), when=_ANY_OPEN, raw_args=True)
def note_unseen_wait(*_: Any) -> None:
    _sweep(before=next(_serials), has_waited=True)


def _sweep(*, before: int, has_waited: bool) -> None:
    for transfer in _begun_before(before):
        if has_waited:
            _excuse(transfer)
        elif (transfer.handle is None or transfer.may_have_been_awaited) and transfer.future and transfer.future.done():
            end(transfer)


def _begun_before(serial: int) -> list[Transfer]:
    with tolerating(RuntimeError):  # another thread has begun or ended one meanwhile
        return list(itertools.takewhile(lambda transfer: transfer.serial < serial, _open))
    return [transfer for transfer in list(_open) if transfer.serial < serial]


def _excuse(transfer: Transfer) -> None:
    transfer.may_have_been_awaited = True
    if transfer.future is None or transfer.future.done():
        end(transfer)
