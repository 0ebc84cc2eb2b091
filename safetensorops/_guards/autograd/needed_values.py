"""Ordering a change against the nodes of a graph. A change is noted when it happens, and judged when backward comes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from typing_extensions import Self

from safetensorops import _hooks
from safetensorops._checking import causes
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd
from safetensorops._findings import places


class Moment(NamedTuple):
    """A point in a thread's forward passes. Each thread numbers the nodes that it makes."""

    thread: threading.Thread
    sequence_number: int
    location: causes.CodeLocation

    @classmethod
    def now(cls) -> Self:
        return cls(threading.current_thread(), autograd.next_sequence_number(), causes.now())

    @property
    def place(self) -> str | None:
        return places.format_location(*self.location)

    def follows(self, node: autograd.Node, caller: threading.Thread) -> bool:
        """Whether the node was made before it. The thread that calls backward is taken to have run forward."""
        return self.thread is caller and autograd.sequence_number(node) < self.sequence_number

    def surely_follows(self, node: autograd.Node) -> bool:
        """A node of another thread, such as a replica's, may have a low number and yet have newer nodes behind it."""
        return all(
            autograd.sequence_number(each) < self.sequence_number or not each.next_functions
            for each in autograd.nodes_from([node])
        )


def check_at_use(
    rule: Rule, nodes: Iterable[autograd.Node], check: Callable[[threading.Thread, autograd.Node], None]
) -> None:
    """For a backward that is about to begin: call `check(caller, node)` as it reaches each of these nodes."""
    caller = threading.current_thread()
    autograd.before_nodes(nodes, rule.as_callback(lambda node: check(caller, node)), _hooks.on_call_exit)
