"""A compiled graph does something else to memory than the eager code that it stands for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking import causes
from safetensorops._checking.guards import Order
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan, first
from safetensorops._compat import aot, autograd
from safetensorops._compat.rehearsal import Rehearsal, rehearse
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_dispatch_mode_on, storage_of, version_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.compiled.compilations import COMPILATIONS, Compiled, Graph, around_graphs
from safetensorops._memory.regions import Region
from safetensorops._operators import dataflow

COMPILED_DIFFERS = Rule(
    "compiled-differs",
    summary="A compiled graph writes, returns or saves other memory than eager code does.",
    explanation="The first call of each graph is also run eagerly, on copies of what it writes. The rule objects if "
    "the written values differ by far more than rounding, or if a result shares memory that eager code keeps apart. It "
    "also objects if an argument that a compiled call has saved is changed before backward, which autograd can miss.",
    remedy="move the write, or the result that must be a copy, into a function under torch.compiler.disable",
    strict=True,
    needs=(COMPILATIONS,),
    unsupported=aot.why_no_compiler,
)

_MOST_BYTES = 256 << 20  # of copies
_RELATIVE, _ABSOLUTE = 0.1, 1e-3  # far above what half precision and another order of summation can do


@around_graphs(COMPILED_DIFFERS, Order.LAST)
def _compare(graph: Graph, compiled: Compiled) -> Compiled | None:
    return None if graph.written is None else _Comparison(graph, compiled).function()


class _Comparison:
    def __init__(self, graph: Graph, compiled: Compiled) -> None:
        self._module, self._written, self._compiled = graph.module, graph.written or [], compiled
        self._names = [*map(dataflow.argument_name, dataflow.placeholders(graph.module))]
        self._is_first = True
        self._saved: list[int] | None = None
        """The positions of the arguments of which backward keeps views."""

    def function(self) -> Compiled:
        begin, end = COMPILED_DIFFERS.as_callback(self._rehearse), COMPILED_DIFFERS.as_callback(self._judge)

        def run(*args: Any) -> Any:
            rehearsed: list[tuple[list[Any], Rehearsal]] = []
            if self._is_first:
                begin(args, rehearsed)
            results = self._compiled(*args)
            if rehearsed or self._saved != []:
                end(args, results, rehearsed)
            return results

        return run

    def _rehearse(self, args: Sequence[Any], rehearsed: list[tuple[list[Any], Rehearsal]]) -> None:
        self._is_first = False
        if (copies := _copies_of(args, self._written)) is not None and (eager := rehearse(self._module, copies)):
            rehearsed.append((copies, eager))

    def _judge(self, args: Sequence[Any], results: Sequence[Any], rehearsed: list[tuple[list[Any], Rehearsal]]) -> None:
        self._watch_saved(args, results)
        for copies, eager in rehearsed:
            names = [*self._names, *(f"result {index}" for index in range(len(results)))]
            ours, theirs = [*args, *results], [*copies, *eager.results]
            compared = [*self._written, *range(len(args), len(ours))] if self._written and eager.is_continuous else []
            with no_modes_no_grad():
                faults = [*_new_aliases(names, ours, theirs, len(args)), *_differences(names, ours, theirs, compared)]
            if faults:
                self._is_first = COMPILED_DIFFERS.refuses()  # so that a second try is refused too
                COMPILED_DIFFERS.report(faults[0])

    def _watch_saved(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        nodes = aot.backward_nodes(results, args)
        if self._saved is None:
            given = set(map(id, args))  # autograd itself watches an argument that is saved as it is
            views = {
                id(storage_of(each)): each
                for node in nodes
                for each in autograd.saved_by(node)
                if id(each) not in given
            }
            storages = ((position, storage_of(value)) for position, value in enumerate(args))
            self._saved = [
                position
                for position, storage in storages
                if storage is not None and id(storage) in views and position not in self._written
            ]
        if not (nodes and self._saved):
            return
        with no_modes_no_grad():
            watched = [(self._names[each], args[each].detach(), version_of(args[each])) for each in self._saved]
        cause = causes.here()

        def check(_: object) -> None:
            changed = [name for name, tensor, version in watched if version_of(tensor) != version]
            watched.clear()  # backward is about to free what it saved, and the node lives on
            if changed:
                fault = f"{changed[0]} was changed in place after the compiled call had saved it for backward"
                COMPILED_DIFFERS.report(fault, cause=cause, remedy="change it after backward, or pass a clone()")

        for node in nodes:
            node.register_prehook(COMPILED_DIFFERS.as_callback(check))


def _copies_of(args: Sequence[Any], written: Sequence[int]) -> list[Any] | None:
    """Arguments that overlap just as these do, and whose writing the program cannot see. None if there can be none."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    if is_dispatch_mode_on() or not all(can_scan(each) and not (each.is_conj() or each.is_neg()) for each in tensors):
        return None
    storages = {id(storage): storage for storage in (args[position].untyped_storage() for position in written)}
    if sum(storage.nbytes() for storage in storages.values()) > _MOST_BYTES:
        return None

    def copy_of(value: Tensor) -> Tensor:
        if (clone := clones.get(id(value.untyped_storage()))) is None:
            return value.detach()
        return value.new_empty(0).set_(clone, value.storage_offset(), value.shape, value.stride())

    with tolerating(RuntimeError), no_modes_no_grad():  # memory may be short
        clones = {key: storage.clone() for key, storage in storages.items()}
        return [copy_of(value) if isinstance(value, Tensor) else value for value in args]
    return None


def _share_bytes(left: Any, right: Any) -> bool:
    storage = storage_of(left)
    return storage is not None and storage is storage_of(right) and Region.of(left).overlaps(Region.of(right))


def _new_aliases(names: list[str], ours: list[Any], theirs: list[Any], first_result: int) -> Iterator[str]:
    by_storage: dict[object, list[int]] = {}
    for position, value in enumerate(ours):
        if (storage := storage_of(value)) is not None:
            by_storage.setdefault(storage, []).append(position)
    for left, right in (pair for positions in by_storage.values() for pair in combinations(positions, 2)):
        if (
            right < first_result
            or not _share_bytes(ours[left], ours[right])
            or _share_bytes(theirs[left], theirs[right])
        ):
            continue
        # The compiler computes the parts of a cat() in place in its result, and may return both.
        if left < first_result or Region.of(ours[left]) == Region.of(ours[right]):
            yield f"{names[right]} of the graph shares memory with {names[left]}, but in eager code it is a copy"


def _differences(names: list[str], ours: list[Any], theirs: list[Any], positions: Sequence[int]) -> Iterator[str]:
    for position in positions:
        got, wanted = ours[position], theirs[position]
        if not (can_scan(got) and can_scan(wanted) and got.shape == wanted.shape and got.numel()):
            continue
        with tolerating(RuntimeError, TypeError):  # some dtypes have no arithmetic
            if (index := first(_differs(got, wanted))) is not None:
                place = f"{names[position]}{list(index) if index else ''}"
                yield f"{place} is {got[index].item()} when compiled, but {wanted[index].item()} in eager code"


def _differs(got: Tensor, wanted: Tensor) -> Tensor:
    if not (got.is_floating_point() or got.is_complex()):
        return got != wanted
    is_finite = got.isfinite() & wanted.isfinite()
    scale = torch.where(is_finite, wanted, 0).abs().max()
    return is_finite & ((got - wanted).abs() > _RELATIVE * scale + _ABSOLUTE)
