"""A compiled graph writes an argument that shares memory with another, otherwise than its examples did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import aot
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.compiled.compilations import COMPILATIONS, Compiled, Graph, around_graphs
from safetensorops._hooks.contracts import written_may_overlap
from safetensorops._memory.geometry import Geometry
from safetensorops._memory.regions import Region
from safetensorops._operators import dataflow

GRAPH_OVERLAP = Rule(
    "graph-overlap",
    summary="A compiled graph writes an argument that overlaps another otherwise than when the graph was traced.",
    explanation="The compiler looks once at which arguments share memory, and does not compile again when that "
    "changes. The graph then reads old values where eager code would read new ones, or writes to the wrong place. The "
    "guard runs such a call eagerly.",
    remedy="clone() the argument that is only read, or pass the whole buffer and slice it inside the compiled function",
    needs=(COMPILATIONS,),
    unsupported=aot.why_no_compiler,
)


@GRAPH_OVERLAP.before(aot.COMPILE)
def tell_overlaps_apart(module: Any, examples: Sequence[Any], /, *_: Any, **__: Any) -> Followup | None:
    """A graph has the offsets of arguments that overlap built in, but they are no part of its key in the cache."""
    examples = tuple(examples)
    if not (written_may_overlap(examples, b"\1" * len(examples)) and aot.takes_plain_arguments(module)):
        return None
    written = {dataflow.storage_of(target) for node in module.graph.nodes for target in dataflow.targets_of(node)}
    nodes = dataflow.placeholders(module)
    offsets = [
        [(position, dataflow.fixed_offset(nodes[position])) for position in pair]
        for pair in _pairs_that_meet(examples)
        if dataflow.storage_of(nodes[pair[0]]) in written
    ]
    if not offsets or not GRAPH_OVERLAP.may_repair():
        return None
    undo = aot.extend_cache_keys(f"overlaps {sorted(offsets)}")
    return Followup(after=lambda _: undo(), failed=lambda _: undo())


@around_graphs(GRAPH_OVERLAP)
def _compare_overlap(graph: Graph, compiled: Compiled) -> Compiled | None:
    nodes = dataflow.placeholders(graph.module)
    if not graph.written or len(nodes) < 2:
        return None
    is_written = bytes(map(set(graph.written).__contains__, range(len(nodes))))

    def judge(args: Sequence[Any], verdict: list[Compiled]) -> None:
        faults = _broken_groups(graph, nodes, args), _new_overlaps(graph, nodes, args)
        if (fault := next((each for found in faults for each in found), None)) is None:
            return
        if GRAPH_OVERLAP.may_repair():
            GRAPH_OVERLAP.repaired(f"{fault}, so this call is run eagerly")
            verdict[0] = graph.module.forward
        else:
            GRAPH_OVERLAP.report(fault)

    ask, has_groups = GRAPH_OVERLAP.as_callback(judge), bool(graph.merged)

    def run(*args: Any) -> Any:
        if not (has_groups or written_may_overlap(args, is_written)):
            return compiled(*args)
        ask(args, verdict := [compiled])
        return verdict[0](*args)

    return run


def _broken_groups(graph: Graph, nodes: list[Any], args: Sequence[Any]) -> Iterator[str]:
    """The graph rebuilds each member of a group from the first one's base, at the example's offset."""
    for first, *others in graph.merged:
        if (storage := storage_of(args[first])) is None:
            continue
        for position in (first, *others):
            name, offset = dataflow.argument_name(nodes[position]), dataflow.fixed_offset(nodes[position])
            if (own := storage_of(args[position])) is not None and own is not storage:
                yield f"the graph was traced with {name} in the memory of {dataflow.argument_name(nodes[first])}"
            elif offset not in (None, args[position].storage_offset()):
                yield f"the graph was traced with {name} at offset {offset}, not {args[position].storage_offset()}"


def _new_overlaps(graph: Graph, nodes: list[Any], args: Sequence[Any]) -> Iterator[str]:
    written = set(graph.written or ())
    for earlier, later in _pairs_that_meet(args):
        target, other = (earlier, later) if earlier in written else (later, earlier)
        if target not in written or any(target in group and other in group for group in graph.merged):
            continue
        # Fusion moves a read in among the writes, which is harmless only element for element.
        keeps_order = not graph.sources or _is_same_view(args[target], args[other])
        if other in written or not (keeps_order and dataflow.is_done_before_write(nodes[other], nodes[target])):
            names = map(dataflow.argument_name, (nodes[target], nodes[other]))
            yield "the graph writes {}, and was traced with {} in other memory".format(*names)


def _is_same_view(left: Tensor, right: Tensor) -> bool:
    return (left.data_ptr(), left.dtype, Geometry.of(left)[:2]) == (
        right.data_ptr(),
        right.dtype,
        Geometry.of(right)[:2],
    )


def _pairs_that_meet(args: Sequence[Any]) -> Iterator[tuple[int, int]]:
    regions = sorted(
        (str(value.device), Region.of(value)._replace(start=value.data_ptr()), position)
        for position, value in enumerate(args)
        if storage_of(value) is not None and value.numel() and value.data_ptr()
    )
    reaching: list[tuple[str, Region, int]] = []
    for device, region, position in regions:
        reaching = [each for each in reaching if each[0] == device and each[1].stop > region.start]
        yield from ((earlier, position) for _, other, earlier in reaching if other.overlaps(region))
        reaching.append((device, region, position))
