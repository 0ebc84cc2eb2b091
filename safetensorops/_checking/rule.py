"""Rules and trackers, under which guards are declared, and what a guard may answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from typing_extensions import Unpack

from safetensorops import _hooks
from safetensorops._checking.containment import contain
from safetensorops._checking.guards import (
    Check,
    CheckOptions,
    Guard,
    NativeNote,
    NoteOptions,
    Operator,
    Precondition,
    PreconditionOptions,
)
from safetensorops._compat import dynamo
from safetensorops._findings import UnsafeOperationError, context, reporting
from safetensorops._hooks.handlers import Stage

Function = TypeVar("Function", bound=Callable[..., Any])


class Followup(NamedTuple):
    """What a `before` check may return: other arguments, and things to do once the call has ended."""

    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    after: Callable[[Any], Instead | None] | None = None  # given the result
    failed: Callable[[BaseException], None] | None = None  # given the error


class Instead(NamedTuple):
    """What a Followup's `after` may return: another result for the call."""

    result: Any


class Fault(NamedTuple):
    """A precondition's objection, where a bare message does not say enough."""

    message: str
    remedy: str | None = None
    error: type[UnsafeOperationError] = UnsafeOperationError
    in_backward: bool = False
    """Forward is sound, so the objection comes only if backward reaches the result, or calls its operator."""


class Repair(NamedTuple):
    """A precondition's request to have the call made with other values for some arguments."""

    message: str
    arguments: Mapping[str, Any]
    remedy: str | None = None


PASS_UNCACHED: Any = object()
"""A pass that depends on more than the signature, such as grad mode or a backend's switch, and so is not cached."""

Verdict = str | Fault | Repair | Any | None
"""What a precondition returns: None or PASS_UNCACHED for a pass, and otherwise a message, a Fault or a Repair."""


def _no_reason() -> None:
    return None


_told: ContextVar[frozenset[tuple[str, bool]]] = ContextVar("safetensorops.told", default=frozenset())
"""What has been reported for the calls in progress, which modes, graphs and kernels may show to a hook again."""


@dataclass(eq=False)
class GuardSet:
    """A name, and the guards that are declared under it.

    An operator's check takes any of the schema's arguments by name. Before a `/` it may also ask for `call`, `result`,
    `error` and `snapshot`. The check of any other callable takes the result or the error, if its stage has one, and
    then that callable's own arguments.
    """

    name: str
    _: KW_ONLY
    on_switch: Callable[[bool], None] | None = None
    """Told when the hooks come and go."""
    guards: list[Guard] = field(default_factory=list)

    def before(self, *targets: Operator | str, **options: Unpack[CheckOptions]) -> Callable[[Function], Function]:
        """Declare a check that may return a Followup."""
        return self._declare(partial(Check, targets=targets, stage=Stage.BEFORE, **options))

    def after(self, *targets: Operator | str, **options: Unpack[CheckOptions]) -> Callable[[Function], Function]:
        """Declare a check to be run when the call has succeeded."""
        return self._declare(partial(Check, targets=targets, stage=Stage.AFTER, **options))

    def failed(self, *targets: Operator | str, **options: Unpack[CheckOptions]) -> Callable[[Function], Function]:
        """Declare a check to be run when the call has failed."""
        return self._declare(partial(Check, targets=targets, stage=Stage.FAILED, **options))

    def notes(self, *targets: Operator | str, by: Callable[..., None], **options: Unpack[NoteOptions]) -> None:
        """Have a function of the native core note each result, without any Python."""
        self.guards.append(NativeNote(function=by, targets=targets, stage=Stage.RESULT, **options))

    def _declare(self, make_guard: Callable[..., Guard]) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.guards.append(make_guard(function=function))
            return function

        return register

    def as_callback(self, check: Callable[..., None]) -> Callable[..., None]:
        """Make a check for torch to call later, such as an autograd hook, on behalf of the present call."""
        operation = _hooks.operation_checked() or "torch"
        run = contain(self.name, check, even_if_off=isinstance(self, Tracker))

        def run_later(*args: Any) -> None:
            refusal = _hooks.call_as(operation, run, *args)
            if refusal is not None:
                try:
                    raise refusal
                finally:
                    del refusal  # or the traceback would keep this frame, and its tensors, in a cycle

        dynamo.skip(run_later, and_callees=True)
        return run_later


class Tracker(GuardSet):
    """Bookkeeping that makes no finding. It is on, once, while any rule that `needs` it is on.

    Within one Order its checks start after those of rules, so what it notes after a call is there when theirs run.
    """


@dataclass(eq=False, kw_only=True)
class Rule(GuardSet):
    """A named hazard with its guards. Any module-level Rule in `_guards` is registered."""

    summary: str
    explanation: str
    remedy: str
    strict: bool = False
    needs: tuple[Tracker, ...] = ()
    unsupported: Callable[[], str | None] = _no_reason
    """Says what this torch lacks, if the rule cannot work on it."""
    unneeded: Callable[[], str | None] = _no_reason
    """Says why this torch does not have the hazard, if it does not."""

    def requires(
        self,
        *operators: str,
        reads_values: bool | str | tuple[str, ...] = False,
        cache_by_signature: bool = True,
        **options: Unpack[PreconditionOptions],
    ) -> Callable[[Function], Function]:
        """Declare a precondition, which returns a Verdict."""
        return self._declare(
            partial(
                Precondition,
                targets=tuple(map(Operator.named, operators)),
                reads_values=(reads_values,) if isinstance(reads_values, str) else reads_values,
                cache_by_signature=cache_by_signature and not reads_values,
                **options,
            )
        )

    def report(
        self,
        message: str,
        *,
        cause: str | None = None,
        remedy: str | None = None,
        error: type[UnsafeOperationError] = UnsafeOperationError,
    ) -> None:
        """Object to the present call. Raises under the `raise` policy, and otherwise returns."""
        self._report(message, remedy, cause, error)

    def repaired(self, message: str, *, cause: str | None = None, remedy: str | None = None) -> None:
        """Record that a real fault was put right."""
        self._report(message, remedy, cause, None, repaired=True)

    def notice(self, message: str, *, cause: str | None = None, remedy: str | None = None) -> None:
        """Record a fault that is left as it is, and raise under no policy."""
        self._report(message, remedy, cause, None)

    def goes_unrepaired(self, fault: str, *, cause: str | None = None, remedy: str | None = None) -> bool:
        """If repairs are off, report the fault and return True."""
        if not self.may_repair():
            self.report(fault, cause=cause, remedy=remedy)
        return not self.may_repair()

    def flag(self, message: str, *, cause: str | None = None, remedy: str | None = None) -> None:
        """Record a fault that does not crash: `notice` in the default tier, and `report` in the strict one."""
        self._report(message, remedy, cause, UnsafeOperationError if context.policies().strict else None)

    def may_repair(self) -> bool:
        """Whether the settings let a guard rewrite, move, hold or wait. If not, a fault goes to `report` instead."""
        return context.policies().repair

    def _report(
        self,
        message: str,
        remedy: str | None,
        cause: str | None,
        error: type[UnsafeOperationError] | None,
        repaired: bool = False,
    ) -> None:
        if (self.name, repaired) in _told.get():
            return
        operation = _hooks.operation_checked() or "torch"
        reporting.report(
            self.name,
            operation,
            message,
            remedy or self.remedy,
            cause=cause,
            error=error,
            after_check=_hooks.after_check,
            repaired=repaired,
        )
        self.count_as_told(is_repair=repaired)

    def count_as_told(self, *, is_repair: bool) -> None:
        """Make no further finding of this kind until the present call has ended."""
        if _hooks.on_call_exit(partial(_told.set, told := _told.get())):
            _told.set(told | {(self.name, is_repair)})

    def has_objected(self) -> bool:
        """To the present call, which the policy has let go on."""
        return (self.name, False) in _told.get()

    def is_on(self) -> bool:
        return context.policy_of(self.name) != "off"

    def refuses(self) -> bool:
        """Whether a check may arrange for torch itself to raise later."""
        return reporting.refuses(self.name)
