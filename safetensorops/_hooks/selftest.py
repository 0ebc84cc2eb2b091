"""Proves, before anything relies on it, that the native core works with this Python and this torch."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any

import torch

from safetensorops._compat import layout
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._findings.interruptions import is_interruption
from safetensorops._hooks import core
from safetensorops._hooks.handlers import CacheKey, Outcome, Stage, find_target
from safetensorops._operators.selectors import NOTHING

_ROUNDS = 64  # enough for the interpreter to specialise each call
_PATHS = (
    "torch.Tensor.resize_",
    "torch.Tensor.data",
    "torch.Tensor.__getitem__",
    "torch.neg",
    "torch.overrides.has_torch_function_unary",  # one of the kind that a warm call site shortcuts
)


def _exercise(tensor: torch.Tensor) -> None:
    for _ in range(_ROUNDS):
        tensor.resize_(1)
        tensor.data = tensor
        torch.neg(tensor[...])
        torch.overrides.has_torch_function_unary(tensor)


def hook_problem() -> str | None:
    """Hook one callable of each kind in a loop that is already warm, and count the calls."""
    seen: Counter[tuple[int, str | None]] = Counter()

    def count(args: Any, kwargs: Any) -> None:
        seen[threading.get_ident(), core.operation_checked()] += 1

    try:
        always = core.native.Trigger("all_of", NOTHING, NOTHING, 0, 0, ())
        hook = core.native.Hook(((always, count, Stage.BEFORE, Outcome.ANY, CacheKey.NONE),), NOTHING, False)
        plan = core.native.Plan(None)
        for target in filter(None, map(find_target, _PATHS)):
            plan.add(target.native, target.path, None, hook)
        with no_modes_no_grad():
            tensor = torch.zeros(1, dtype=torch.float32, device="cpu")
            _exercise(tensor)
            try:
                core.native.activate(plan)
                _exercise(tensor)
            finally:
                core.native.activate(None)
            _exercise(tensor)
    except Exception as error:
        if is_interruption(error):
            raise
        return f"its self-test raised {error!r}"
    missed = [path for path in _PATHS if seen[threading.get_ident(), path] != _ROUNDS]
    return f"its self-test miscounted calls of {', '.join(missed)}" if missed else None


def layout_problem() -> str | None:
    """Teach the triggers to read tensors, if they prove able to."""
    try:
        core.native.set_layout(*layout.for_the_core())
        layout.verify(core.native.describe)
    except Exception as error:
        if is_interruption(error):
            raise
        core.native.set_layout()
        return f"it cannot read the tensors of this torch build ({error})"
    return None
