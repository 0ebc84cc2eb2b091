"""A tensor is changed inside a `read_only()` block."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops._checking.access import on_access
from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Rule
from safetensorops._checking.scripts import follow_into_scripts
from safetensorops._compat import autograd, parts
from safetensorops._memory import entry_points
from safetensorops._memory.access import Access
from safetensorops._memory.leases import CHANGES, Lease, Leases
from safetensorops._operators.selectors import ANY_ARGUMENT
from safetensorops._system import frames

READ_ONLY = Rule(
    "read-only",
    summary="A tensor is changed inside a `safetensorops.read_only()` block that names it.",
    explanation="Torch cannot say who is changing a tensor. Inside such a block, a write to its bytes is refused at "
    "the line that makes it, whether that goes through the tensor, a view, `.data`, a storage or an optimizer.",
    remedy="write to a clone(), or use the out-of-place form of the operation",
)


class Promise(NamedTuple):
    name: str
    identity: int
    place: str | None


_leases: Leases[Promise] = Leases()
end = _leases.end
follow_into_scripts(READ_ONLY, _leases.may_be_broken(ANY_ARGUMENT))


def begin(named: Iterable[tuple[str, Tensor]], place: str | None, leases: list[Lease[Promise]]) -> None:
    """Adds to `leases` as it goes, so that they can be ended even if it is interrupted."""
    for name, tensor in named:
        leases += _leases.lend(
            parts.parts_of(tensor), Promise(name, autograd.identity(tensor), place), may_be_read=True
        )


@on_access(READ_ONLY, CHANGES, _leases.may_be_broken)
def check_changes(changes: list[Access]) -> None:
    for promise, access in _leases.broken_by(changes):
        READ_ONLY.report(
            f"{promise.name} is read-only here, and {access} that lies on it is changed", cause=promise.place
        )
        return


@READ_ONLY.before(entry_points.SET_DATA, when=_leases.may_be_broken("self"))
def check_assignment(self: Tensor, value: Any, /) -> None:
    """Module.to() assigns what it has not changed, and FSDP points its parameters elsewhere in each forward."""
    is_same = (
        isinstance(value, Tensor)
        and bool(parts.parts_of(value))
        and self.dtype == value.dtype
        and _view(self) == _view(value)
    )
    if not is_same and frames.innermost_in("torch.distributed.fsdp") is None:
        check_repointing(self)


@READ_ONLY.before(*aten("set_"), when=_leases.may_be_broken("self"))
def check_repointing(self: Tensor) -> None:
    for promise in _leases.holders_of(self):
        if promise.identity == autograd.identity(self):
            READ_ONLY.report(f"{promise.name} is read-only here, and is given other values", cause=promise.place)
            return


@READ_ONLY.before(entry_points.SWAP, when=_leases.may_be_broken(ANY_ARGUMENT))
def check_swap(first: Tensor, second: Tensor, /) -> None:
    check_assignment(first, second)
    check_assignment(second, first)


def _view(tensor: Tensor) -> list[object]:
    return [(part.data_ptr(), part.shape, part.stride()) for part in parts.parts_of(tensor)]
