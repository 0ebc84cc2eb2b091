"""`read_only`: a block in which some tensors may not be changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import TYPE_CHECKING, Any

from safetensorops._compat import dynamo
from safetensorops._runtime import activation

if TYPE_CHECKING:
    from torch import Tensor, nn


class read_only:
    """A context manager inside which these tensors, or these modules' parameters and buffers, may not be changed.

    A write to their bytes from any thread, through any alias, is refused at the line that makes it, under the policy of
    the rule `read-only`. Blocks nest, and work without `install()`.
    """

    @dynamo.skipped
    def __init__(self, *tensors_or_modules: Tensor | nn.Module) -> None:
        import torch

        for given in tensors_or_modules:
            if not isinstance(given, (torch.Tensor, torch.nn.Module)):
                hint = "; unpack a list or an iterator with *" if hasattr(given, "__iter__") else ""
                raise TypeError(f"read_only takes tensors and modules, not {type(given).__name__}{hint}")
        self._given = tensors_or_modules
        self._entered: list[ExitStack] = []

    @dynamo.skipped
    def __enter__(self) -> None:
        if not dynamo.is_dynamo_tracing():
            self._entered.append(_enter(self._given))

    @dynamo.skipped
    def __exit__(self, *exception: object) -> None:
        if not dynamo.is_dynamo_tracing() and self._entered:
            _leave(self._entered.pop())


@dynamo.skipped_with_callees
def _enter(given: tuple[Any, ...]) -> ExitStack:
    with ExitStack() as stack:
        stack.enter_context(activation.needing("read-only"))
        from safetensorops._checking import causes
        from safetensorops._guards.memory import read_only_scope

        leases: list[Any] = []
        stack.callback(read_only_scope.end, leases)
        read_only_scope.READ_ONLY.as_callback(read_only_scope.begin)(_named(given), causes.here(), leases)
        return stack.pop_all()


@dynamo.skipped_with_callees
def _leave(stack: ExitStack) -> None:
    stack.close()


def _named(given: tuple[Any, ...]) -> Iterator[tuple[str, Tensor]]:
    for position, each in enumerate(given, 1):
        if hasattr(each, "named_parameters"):
            members = chain(each.named_parameters(), each.named_buffers())
            yield from ((f"{type(each).__name__}.{name}", tensor) for name, tensor in members)
        else:
            yield f"argument {position} of read_only()", each
