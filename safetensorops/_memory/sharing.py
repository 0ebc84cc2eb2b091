"""Which operands of a call share bytes, and in what way. All of this looks at metadata alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops._compat import storages
from safetensorops._compat.tensors import is_dense
from safetensorops._memory.geometry import Geometry, is_in_memory
from safetensorops._memory.regions import Region
from safetensorops._operators.call import Call
from safetensorops._operators.schemas import Role


class Operand(NamedTuple):
    name: str
    position: int | None
    """Its place in the argument, if that is a list."""
    tensor: Tensor
    is_written: bool
    region: Region
    """By address, since two storages may lie over one array."""

    @classmethod
    def of(cls, name: str, position: int | None, tensor: Tensor, *, is_written: bool) -> Operand:
        return cls(name, position, tensor, is_written, Region.of(tensor)._replace(start=tensor.data_ptr()))

    def __str__(self) -> str:
        return self.name if self.position is None else f"{self.name}[{self.position}]"

    @property
    def overlaps_itself(self) -> bool:
        """It errs towards True, for axes that are woven into each other."""
        reached = 0
        for stride, size in sorted(zip(self.tensor.stride(), self.tensor.shape, strict=True)):
            if size > 1 and stride <= reached:
                return self.tensor.numel() > 0
            reached += stride * (size - 1)
        return False


def operands(call: Call, role: Role) -> list[Operand]:
    found = []
    for name in call.schema.having(role):
        value = call[name]
        items: Iterable[tuple[int | None, Any]] = (
            enumerate(value) if isinstance(value, (list, tuple)) else [(None, value)]
        )
        found += [
            Operand.of(name, position, item, is_written=role is not Role.READ)
            for position, item in items
            if is_in_memory(item)
        ]
    return found


def with_others(call: Call, others: Iterable[tuple[Operand, Tensor]]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of the call, with other tensors in place of some operands."""
    values: dict[str, Any] = {}
    for operand, other in others:
        if operand.position is None:
            values[operand.name] = other
        else:
            if operand.name not in values:
                values[operand.name] = list(call[operand.name])
            values[operand.name][operand.position] = other
    kinds = {name: type(call[name]) for name in values}
    return call.replacing(**{name: tuple(value) if kinds[name] is tuple else value for name, value in values.items()})


def twin(view: Tensor) -> Tensor:
    """The same values with the same strides, in new memory."""
    geometry = Geometry.of(view)
    memory = view.as_strided((geometry.end - geometry.offset if view.numel() else 0,), (1,)).clone()
    return memory.as_strided(geometry.sizes, geometry.strides)


def copy_of(tensor: Tensor) -> Tensor:
    """A copy that takes no more memory than the original, whose elements may share theirs as windows do."""
    geometry = Geometry.of(tensor)
    return twin(tensor) if tensor.numel() > geometry.end - geometry.offset else tensor.clone()


def neighbours(everyone: list[Operand]) -> Iterator[tuple[Operand, Operand]]:
    """The pairs that may share bytes, of which the first is written. Pieces of one buffer take n log n steps."""
    for run in _runs([each for each in everyone if each.tensor.numel()]):
        open_arcs: dict[bool, list[tuple[int, Operand]]] = {True: [], False: []}
        for start, stop, operand in sorted(_arcs(run), key=lambda arc: arc[0]):
            for is_written in (True, False) if operand.is_written else (True,):
                open_arcs[is_written] = [arc for arc in open_arcs[is_written] if arc[0] > start]
                others = (other for _, other in open_arcs[is_written] if other is not operand)
                yield from ((other, operand) if is_written else (operand, other) for other in others)
            open_arcs[operand.is_written].append((stop, operand))


def _runs(everyone: list[Operand]) -> list[list[Operand]]:
    """Groups whose stretches of memory, from first byte to last, are chained together."""
    runs: list[list[Operand]] = []
    reached = 0
    for operand in sorted(everyone, key=lambda each: (str(each.tensor.device), each.region.start)):
        if not runs or operand.region.start >= reached or operand.tensor.device != runs[-1][0].tensor.device:
            runs.append([])
            reached = 0
        runs[-1].append(operand)
        reached = max(reached, operand.region.stop)
    return runs


def _arcs(run: list[Operand]) -> Iterator[tuple[int, int, Operand]]:
    """Where each lies within a period that all have in common, so that the columns of a table come apart."""
    regions = [each.region for each in run]
    periods = {math.gcd(*(each.axes[end][0] for each in regions if each.axes)) for end in (0, -1)} - {0}
    period = min(periods, key=lambda period: sum(each.width(period) for each in regions) / period, default=0)
    for operand in run:
        start, width = operand.region.start, operand.region.length
        if period:
            start, width = start % period, operand.region.width(period)
        yield start, start + width, operand
        if 0 < period < start + width:
            yield start - period, start + width - period, operand


def _steps(tensor: Tensor, dims: int) -> list[tuple[int, int]]:
    """The size and the stride in bytes of each dimension, counted from the last as in broadcasting."""
    own = zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True)
    steps = [(size, stride * tensor.element_size() * (size > 1)) for size, stride in own]
    return steps + [(1, 0)] * (dims - len(steps))


def are_aligned(written: Operand, read: Operand) -> bool:
    """Whether elements meet only at the same index: the two are one view, or complex numbers and a part of them."""
    dims = max(written.tensor.dim(), read.tensor.dim())
    part, whole = sorted((written, read), key=lambda each: each.tensor.element_size())
    room = whole.tensor.element_size() - part.tensor.element_size()
    is_inside = 0 <= part.region.start - whole.region.start <= room
    return is_inside and _steps(written.tensor, dims) == _steps(read.tensor, dims)


def is_own_slice(written: Operand, read: Operand) -> bool:
    """Whether `read` is a slice of `written` that broadcasting spreads back over it, as in `x[:] = x[0]`."""
    dims, ours, theirs = max(written.tensor.dim(), read.tensor.dim()), written.tensor, read.tensor
    if (ours.dtype, ours.is_conj(), ours.is_neg()) != (theirs.dtype, theirs.is_conj(), theirs.is_neg()):
        return False
    distance = read.region.start - written.region.start
    pairs = zip(_steps(ours, dims), _steps(theirs, dims), strict=True)
    for (size, stride), (_, its_stride) in sorted(pairs, key=lambda pair: -pair[0][1]):
        if its_stride not in (0, stride):
            return False
        if stride and not its_stride:
            distance -= stride * min(size - 1, max(0, distance // stride))
    return distance == 0


def is_visible_to_torch(written: Operand, read: Operand) -> bool:
    """Whether torch's own checks can see that these two overlap, which they do."""
    mine, theirs = (storages.address(each.tensor.untyped_storage()) for each in (written, read))
    return written.tensor is read.tensor or (is_dense(written.tensor) and is_dense(read.tensor) and mine == theirs)
