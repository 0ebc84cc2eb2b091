"""The vocabulary in which guards are declared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeVar

from safetensorops import _hooks
from safetensorops._checking.containment import contain
from safetensorops._compat import dynamo
from safetensorops._findings import UnsafeOperationError, context, reporting
from safetensorops._hooks.handlers import Outcome, Stage
from safetensorops._hooks.triggers import ALWAYS, Trigger

Check = TypeVar("Check", bound=Callable[..., Any])


class Followup(NamedTuple):
    """What a `before` check may return: other arguments, and things to do once the call has ended."""

    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    after: Callable[[Any], None] | None = None  # given the result
    failed: Callable[[BaseException], None] | None = None  # given the error


@dataclass(frozen=True, eq=False)
class Guard:
    """One check on some of torch's callables, which are named by dotted paths. Absent ones are skipped."""

    check: Callable[..., Any]
    stage: Stage
    targets: tuple[str, ...]
    _: KW_ONLY
    when: Trigger = ALWAYS
    """A fast filter. The check must be right without it."""
    outcome: Outcome = Outcome.ANY
    core: bool = False
    """Whether it also runs without the native core."""
    bare: bool = False
    """For the hottest checks: it is called as `check(args, kwargs, result)`, with `__torch_function__` still on."""
    lingers_while: Callable[[], bool] | None = None
    """While this is true the guard stays attached, even with its rule off."""


def _no_reason() -> None:
    return None


@dataclass(eq=False)
class Rule:
    """A named hazard with its guards. Any module-level Rule in `_guards` is found by the engine."""

    name: str
    _: KW_ONLY
    summary: str
    explanation: str
    remedy: str
    strict: bool = False
    unsupported: Callable[[], str | None] = _no_reason
    """Says what this torch lacks, if the rule cannot work on it."""
    unneeded: Callable[[], str | None] = _no_reason
    """Says why this torch does not have the hazard, if it does not."""
    on_switch: Callable[[bool], None] | None = None
    """Told when the rule's hooks come and go."""
    guards: list[Guard] = field(default_factory=list)

    def before(self, *targets: str, **options: Any) -> Callable[[Check], Check]:
        """Declare `check(*args, **kwargs)`, which may return a Followup."""
        return self._declare(Stage.BEFORE, targets, options)

    def after(self, *targets: str, **options: Any) -> Callable[[Check], Check]:
        """Declare `check(result, *args, **kwargs)`, run when the call has succeeded."""
        return self._declare(Stage.AFTER, targets, options)

    def failed(self, *targets: str, **options: Any) -> Callable[[Check], Check]:
        """Declare `check(error, *args, **kwargs)`, run when the call has failed."""
        return self._declare(Stage.FAILED, targets, options)

    def _declare(self, stage: Stage, targets: tuple[str, ...], options: dict[str, Any]) -> Callable[[Check], Check]:
        def register(check: Check) -> Check:
            self.guards.append(Guard(check, stage, targets, **options))
            return check

        return register

    def report(
        self,
        message: str,
        *,
        cause: str | None = None,
        remedy: str | None = None,
        error: type[UnsafeOperationError] = UnsafeOperationError,
    ) -> None:
        """Object to the present call. Raises under the `raise` policy, and otherwise returns."""
        reporting.report(
            self.name, _operation(), message, remedy or self.remedy, cause=cause, error=error, afterwards=_now
        )

    def repaired(self, message: str, *, cause: str | None = None, remedy: str | None = None) -> None:
        """Record that a real fault was put right."""
        reporting.report(
            self.name, _operation(), message, remedy or self.remedy, cause=cause, error=None, afterwards=_now
        )

    def refuses(self) -> bool:
        """Whether a check may arrange for torch itself to raise later."""
        return context.policy_of(self.name) == "raise"

    def deferred(self, check: Callable[..., None]) -> Callable[..., None]:
        """Make a check for torch to call later, such as an autograd hook, on behalf of the present call."""
        operation, run = _operation(), contain(self.name, check)

        def run_later(*args: Any) -> None:
            refusal = _hooks.call_as(operation, run, args, {})
            if refusal is not None:
                try:
                    raise refusal
                finally:
                    del refusal  # or the traceback would keep this frame, and its tensors, in a cycle

        dynamo.skip(run_later, and_callees=True)
        return run_later


def _now(action: Callable[[], object]) -> object:
    return action()


def _operation() -> str:
    return _hooks.current_operation() or "torch"
