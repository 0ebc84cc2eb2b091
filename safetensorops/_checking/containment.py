"""Running a check so that torch cannot see it and a bug in it cannot stop the job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from safetensorops._compat import dynamo
from safetensorops._compat.tensors import TorchFunctionDisabled, is_tracing
from safetensorops._findings import UnsafeOperationError, UnsafeOperationWarning
from safetensorops._findings.context import policy_of
from safetensorops._findings.reporting import logger

bugs: dict[str, str] = {}
"""The first internal error of each rule. The tests fail unless this stays empty."""


def contain(
    rule: str, check: Callable[..., Any], *, even_if_off: bool = False, bare: bool = False
) -> Callable[..., Any]:
    """Wrap `check` as `run(args, kwargs, *leading)`, which calls `check(*leading, *args, **kwargs)`.

    A refusal is returned, not raised, so that its traceback ends at the user's line.
    A bare check is spared the unpacking and the switch, and cannot refuse.
    """

    def run(args: tuple[Any, ...], kwargs: dict[str, Any], *leading: Any) -> Any:
        # Under torch.jit.trace, even reading a size would be recorded.
        if is_tracing() or (not even_if_off and policy_of(rule) == "off"):
            return None
        try:
            with TorchFunctionDisabled():
                return check(*leading, *args, **kwargs)
        except (UnsafeOperationError, UnsafeOperationWarning) as refusal:
            return refusal.with_traceback(None)
        except Exception as error:
            if not _does_not_bind(error):
                _log_bug(rule, error)
            return None

    def run_bare(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any = None) -> None:
        if policy_of(rule) != "off" and not is_tracing():
            try:
                check(args, kwargs, result)
            except Exception as error:
                _log_bug(rule, error)

    return dynamo.skip(run_bare if bare else run, and_callees=True)


def _does_not_bind(error: Exception) -> bool:
    """Whether the arguments did not fit the check's signature. Torch will have its own say on those."""
    return isinstance(error, TypeError) and error.__traceback__ is not None and error.__traceback__.tb_next is None


def _log_bug(rule: str, error: Exception) -> None:
    if rule in bugs:
        return
    bugs[rule] = repr(error)
    try:
        logger.error(
            "a check of rule %s failed on torch %s and the call went ahead; please report this",
            rule,
            torch.__version__,
            exc_info=error,
        )
    except RecursionError:  # the user's stack is all but full
        del bugs[rule]
