"""Inductor has fused the read of a tensor into the loop that overwrites it."""

from __future__ import annotations

from functools import partial
from typing import Any

from safetensorops._checking.rule import Rule
from safetensorops._compat import aot
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._guards.compiled.compilations import COMPILATIONS, Compiled, Graph, around_graphs, before_first_call
from safetensorops._memory.regions import Region
from safetensorops._operators import dataflow, kernel_source
from safetensorops._operators.dataflow import Touch

SELF_READING_KERNEL = Rule(
    "self-reading-kernel",
    summary="A kernel that inductor has generated reads the tensor that it is writing, at other places.",
    explanation="Inductor takes out the clone() in `x[1:] = x[:-1].clone()`, and other temporaries of that kind. The "
    "kernel then reads elements that it has already overwritten, and the compiled function gives other numbers than "
    "the eager one.",
    remedy="build the whole new value and write it with one copy_(), as in x.copy_(torch.cat([x[:1], x[:-1]])), or "
    "move the write into a function under torch.compiler.disable",
    needs=(COMPILATIONS,),
    unsupported=aot.why_no_compiler,
)


@around_graphs(SELF_READING_KERNEL)
def _look_at_kernels(graph: Graph, compiled: Compiled) -> Compiled | None:
    """The source says that a read and a write were fused. The graph says whether they can meet, and on which line."""
    if not any(map(kernel_source.reads_what_it_writes, graph.sources)):
        return None
    with no_modes_no_grad():
        if (node := _write_that_needs_old_values(graph.module)) is None:
            return None
    fault = f"the kernel for {dataflow.name_of(node)} reads elements that it may already have overwritten"
    return before_first_call(
        SELF_READING_KERNEL, compiled, partial(SELF_READING_KERNEL.flag, fault, cause=dataflow.line_of(node))
    )


def _write_that_needs_old_values(module: Any) -> Any:
    writes = [(node, write) for node in module.graph.nodes for write in dataflow.writes_of(node)]
    for node, write in writes:
        for read, is_aligned in dataflow.reads_behind(node, write.storage):
            if is_aligned and _place(read) == _place(write):
                continue
            if any(other.storage == read.storage and _meet(read, other) for _, other in writes):
                return node
    return None


def _place(touch: Touch) -> tuple[object, ...]:
    return touch.view.shape, touch.view.stride(), touch.view.storage_offset(), touch.is_selective


def _meet(read: Touch, write: Touch) -> bool:
    """Indices may pick any elements, so they are sure to meet only what covers them all."""
    read_region, written_region = Region.of(read.view), Region.of(write.view)
    if read.is_selective:
        return not write.is_selective and written_region.contains(read_region)
    return read_region.contains(written_region) if write.is_selective else read_region.overlaps(written_region)
