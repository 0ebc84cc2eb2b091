"""Running a check so that torch cannot see it and a bug in it cannot stop the job."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from safetensorops._compat import dynamo
from safetensorops._compat.private import MissingApiError
from safetensorops._compat.switches import torch_function_disabled
from safetensorops._compat.tensors import is_jit_tracing
from safetensorops._findings import UnsafeOperationError
from safetensorops._findings.context import policy_of
from safetensorops._findings.interruptions import is_interruption
from safetensorops._findings.reporting import logger
from safetensorops._hooks import after_check

bugs: dict[str, str] = {}
"""The first internal error of each rule. The tests fail unless this stays empty."""

disabled: dict[str, str] = {}
"""The rules that have met a missing API, and which."""


def contain(rule: str, check: Callable[..., Any], *, even_if_off: bool = False) -> Callable[..., Any]:
    """Wrap a check. A refusal is returned, not raised, so that its traceback ends at the user's line."""

    def run(*arguments: Any) -> Any:
        # Under torch.jit.trace, even reading a size would be recorded.
        if is_jit_tracing() or (not even_if_off and policy_of(rule) == "off") or rule in disabled:
            return None
        try:
            with torch_function_disabled():
                return check(*arguments)
        except UnsafeOperationError as refusal:
            return refusal.with_traceback(None)
        except Exception as error:
            return _absorb(rule, error)

    return dynamo.skipped_with_callees(run)


def contain_raw(rule: str, check: Callable[..., Any], *, even_if_off: bool = False) -> Callable[..., Any]:
    """The same for a check that is spared the switch, and cannot refuse."""

    def run_raw(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any = None) -> None:
        if (even_if_off or policy_of(rule) != "off") and not is_jit_tracing():
            try:
                check(args, kwargs, result)
            except Exception as error:
                _absorb(rule, error)

    return dynamo.skipped_with_callees(run_raw)


def _absorb(rule: str, error: Exception) -> None:
    if is_interruption(error):
        try:
            raise error
        finally:
            del error  # or its traceback would keep the check's frames, and their tensors, in a cycle
    if isinstance(error, MissingApiError):
        if rule not in disabled:
            disabled[rule] = str(error)
            after_check(partial(logger.warning, "safetensorops has turned off %s: %s", rule, str(error)))
    elif rule not in bugs and not _is_stack_full(error):
        bugs[rule] = repr(error)
        whom = "its author" if "/" in rule else "us"
        message = f"a check of rule %s failed on torch %s and the call went ahead; please report this to {whom}"
        after_check(partial(logger.error, message, rule, torch.__version__, exc_info=error))


def _is_stack_full(error: Exception) -> bool:
    """Whether the user's own frames, rather than the check's, have used up the stack."""
    depth, entry = 0, error.__traceback__
    while entry is not None:
        depth, entry = depth + 1, entry.tb_next
    return isinstance(error, RecursionError) and depth < 50
