"""Noting what the compiler decides about each graph, and standing round the function that it returns."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from safetensorops import _hooks
from safetensorops._checking.guards import Order
from safetensorops._checking.rule import Followup, Instead, Rule, Tracker
from safetensorops._compat import aot, dynamo

Compiled = Callable[..., Any]

COMPILATIONS = Tracker("compilations")


@dataclass
class Graph:
    module: Any
    """Dynamo's graph, which does what the program does when it is called."""
    written: list[int] | None = None
    """The positions of the arguments that it writes. None if that is not known."""
    merged: list[list[int]] = field(default_factory=list)
    """The groups of arguments that overlapped in the example, and that it takes as views of one base."""
    sources: list[str] = field(default_factory=list)
    """What inductor has generated for it."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Graph] = []


_thread = _Thread()


@COMPILATIONS.before(aot.COMPILE, order=Order.FIRST)
def _begin(module: Any, *_: Any, **__: Any) -> Followup:
    def end(_: object) -> None:
        _thread.open.pop()

    _thread.open.append(Graph(module))
    return Followup(after=end, failed=end)


@COMPILATIONS.before(aot.WRAP_FOR_RUNTIME)
def _note_writes(*_: Any, runtime_metadata: Any, **__: Any) -> None:
    if _thread.open:
        _thread.open[-1].written = aot.written_positions(runtime_metadata)


@COMPILATIONS.before(aot.WRAP_ALIASES)
def _note_merges(wrapper: Any, *_: Any, **__: Any) -> None:
    if _thread.open and aot.changes_arguments(wrapper):
        graph, groups = _thread.open[-1], aot.merged_arguments(wrapper)
        if groups is None or graph.written is None:
            graph.written = None
        else:
            graph.written = [position for inner in graph.written for position in groups[inner]]
            graph.merged = [group for group in groups if len(group) > 1]


@COMPILATIONS.before(aot.WRAP_DUPLICATES)
def _note_duplicates(wrapper: Any, *_: Any, **__: Any) -> None:
    if _thread.open and aot.changes_arguments(wrapper):  # dynamo removes them first, so this is rare
        _thread.open[-1].written = None


@COMPILATIONS.before(aot.FINISH_KERNELS)
def _note_source(kernels: Any, *_: Any, **__: Any) -> None:
    if _thread.open:
        _thread.open[-1].sources.append(aot.source_of(kernels))


def around_graphs(
    rule: Rule, order: Order = Order.NORMAL
) -> Callable[[Callable[[Graph, Compiled], Compiled | None]], None]:
    """Declare a function that is shown each graph once it is compiled, and may return a stand-in for the result.

    The stand-in of a rule that comes LAST lies inside those of the others.
    """

    def declare(wrap: Callable[[Graph, Compiled], Compiled | None]) -> None:
        def finish(module: Any, compiled: Compiled) -> Instead | None:
            graph = _thread.open[-1] if _thread.open else None
            if graph is None or graph.module is not module or not aot.takes_plain_arguments(module):
                return None
            stand_in = _hooks.call_as("torch.compile", wrap, graph, compiled)
            return stand_in and Instead(functools.wraps(compiled)(dynamo.skipped(stand_in)))

        @rule.before(aot.COMPILE, order=order)
        def await_result(module: Any, *_: Any, **__: Any) -> Followup:
            return Followup(after=functools.partial(finish, module))

    return declare


def before_first_call(rule: Rule, compiled: Compiled, check: Callable[[], None]) -> Compiled:
    """An objection that is made while compiling would reach the program inside the compiler's own error."""
    ask, is_first = rule.as_callback(check), True

    def run(*args: Any) -> Any:
        nonlocal is_first
        if is_first:
            ask()
            is_first = False  # not if it has refused, so that a second try is refused too
        return compiled(*args)

    return run
