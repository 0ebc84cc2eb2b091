"""The vocabulary in which guards are declared."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from typing_extensions import Self

from safetensorops import _hooks
from safetensorops._checking.containment import afterwards, contain
from safetensorops._compat import dynamo
from safetensorops._findings import UnsafeOperationError, context, reporting
from safetensorops._hooks.handlers import Outcome, Stage
from safetensorops._hooks.triggers import ALWAYS, Trigger
from safetensorops._operators.schemas import Schema
from safetensorops._operators.selectors import Argument

Check = TypeVar("Check", bound=Callable[..., Any])


class Operator(NamedTuple):
    """An operator with all its overloads, or one of them. It is hooked on every route."""

    name: str
    overload: str | None = None

    @classmethod
    def named(cls, text: str) -> Self:
        """From "aten::add", "aten::add.out" or "aten::sum.default"."""
        name, dot, overload = text.partition(".")
        return cls(name, ("" if overload == "default" else overload) if dot else None)

    def __str__(self) -> str:
        return self.name if self.overload is None else f"{self.name}.{self.overload or 'default'}"


EVERY_OPERATOR = Operator("every operator")


def aten(names: str) -> list[Operator]:
    return [Operator.named(f"aten::{name}") for name in names.split()]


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
    """What a precondition may return in place of a bare message."""

    message: str
    remedy: str | None = None
    error: type[UnsafeOperationError] = UnsafeOperationError
    in_backward: bool = False
    """Forward is sound, so the objection comes only if backward reaches the result, or calls its operator."""


class Repair(NamedTuple):
    """Or this, to have the call made with other values for some arguments."""

    message: str
    arguments: Mapping[str, Any]
    remedy: str | None = None


ASK_AGAIN: Any = object()
"""Or this: a pass that depends on more than the signature, such as grad mode or a backend's switch."""

Verdict = str | Fault | Repair | Any | None
"""Any of these."""


@dataclass(frozen=True, eq=False)
class Guard:
    """One check on some operators, or on callables that are none, which are named by dotted paths."""

    check: Callable[..., Any]
    stage: Stage
    targets: tuple[Operator | str, ...]
    _: KW_ONLY
    when: Trigger = ALWAYS
    """A fast filter. The check must be right without it."""
    concerns: Callable[[Schema], bool] | None = None
    """Picks the overloads that it is for, where its targets name too many."""
    goes_last: bool = False
    """It puts copies in place of operands, so the other guards must have seen the real ones."""
    outcome: Outcome = Outcome.ANY
    remembers: bool = False
    """The check looks at metadata alone, so a signature for which it has returned None is not shown to it again."""
    without_native: bool = False
    """Whether it also runs on wrapt."""
    bare: bool = False
    """For the hottest checks: it is called as `check(args, kwargs, result)`, with `__torch_function__` still on."""
    shortcut: Callable[..., Any] | None = None
    """A function of the native core, which is given the handler and its arguments, and calls it only if it must."""
    lingers_while: Callable[[], bool] | None = None
    """While this is true the guard stays attached, even with its rule off."""
    by_release: bool = False
    """Its targets may be absent, as they depend on torch's release, build or backends. Otherwise that fails a test."""
    signature: tuple[str, ...] = ()
    """The names of a callable's positional arguments, for the trigger of a check whose own signature lacks them."""
    goes_first: bool = False
    """It makes operands safe to read, so it runs before the checks that may read them."""
    shown: tuple[tuple[Argument, ...], ...] = ()
    """For a function of the native core, which is called with a selector for each, then args, kwargs and the result."""
    is_precondition: bool = False
    remedy: str | None = None
    """A precondition's own, in place of its rule's."""
    reads_values: bool | tuple[str, ...] = False
    """The names of the tensors whose values a precondition reads, or True for all."""
    any_layout: bool = False
    """Whether a precondition also sees sparse and oneDNN tensors."""
    nested: bool = False
    """Whether it also sees nested tensors, whose components no signature describes."""


def _no_reason() -> None:
    return None


_told: ContextVar[frozenset[tuple[str, bool]]] = ContextVar("safetensorops.told", default=frozenset())
"""What has been reported for the calls in progress, which modes, graphs and kernels may show to a hook again."""


@dataclass(eq=False)
class Rule:
    """A named hazard with its guards. Any module-level Rule in `_guards` is registered.

    An operator's check takes any of the schema's arguments by name. Before a `/` it may also ask for `call`, `result`,
    `error` and `snapshot`. The check of any other callable takes the result or the error, if its stage has one, and
    then that callable's own arguments.
    """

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

    def requires(
        self, *operators: str, reads_values: bool | str | tuple[str, ...] = False, **options: Any
    ) -> Callable[[Check], Check]:
        """Declare a precondition, which returns None, a message, a Fault, a Repair or ASK_AGAIN."""
        options["reads_values"] = (reads_values,) if isinstance(reads_values, str) else reads_values
        options.setdefault("remembers", not reads_values)
        return self._declare(Stage.BEFORE, tuple(map(Operator.named, operators)), options | {"is_precondition": True})

    def before(self, *targets: Operator | str, **options: Any) -> Callable[[Check], Check]:
        """Declare a check that may return a Followup."""
        return self._declare(Stage.BEFORE, targets, options)

    def after(self, *targets: Operator | str, **options: Any) -> Callable[[Check], Check]:
        """Declare a check to be run when the call has succeeded."""
        return self._declare(Stage.AFTER, targets, options)

    def failed(self, *targets: Operator | str, **options: Any) -> Callable[[Check], Check]:
        """Declare a check to be run when the call has failed."""
        return self._declare(Stage.FAILED, targets, options)

    def notes(self, *targets: Operator | str, by: Callable[..., None], **options: Any) -> None:
        """Have a function of the native core note each result, without any Python."""
        self._declare(Stage.RESULT, targets, options)(by)

    def _declare(
        self, stage: Stage, targets: tuple[Operator | str, ...], options: dict[str, Any]
    ) -> Callable[[Check], Check]:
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
        self._report(message, remedy, cause, error)

    def repaired(self, message: str, *, cause: str | None = None, remedy: str | None = None) -> None:
        """Record that a real fault was put right."""
        self._report(message, remedy, cause, None, repaired=True)

    def notice(self, message: str, *, cause: str | None = None) -> None:
        """Record a fault that is left as it is, and raise under no policy."""
        self._report(message, None, cause, None)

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
            afterwards=afterwards,
            repaired=repaired,
        )
        self.count_as_told(is_repair=repaired)

    def count_as_told(self, *, is_repair: bool) -> None:
        """Make no further finding of this kind until the present call has ended."""
        if _hooks.at_end(partial(_told.set, told := _told.get())):
            _told.set(told | {(self.name, is_repair)})

    def has_objected(self) -> bool:
        """To the present call, which the policy has let go on."""
        return (self.name, False) in _told.get()

    def is_on(self) -> bool:
        return context.policy_of(self.name) != "off"

    def refuses(self) -> bool:
        """Whether a check may arrange for torch itself to raise later."""
        return reporting.refuses(self.name)

    def deferred(self, check: Callable[..., None]) -> Callable[..., None]:
        """Make a check for torch to call later, such as an autograd hook, on behalf of the present call."""
        operation, run = _hooks.operation_checked() or "torch", contain(self.name, check)

        def run_later(*args: Any) -> None:
            refusal = _hooks.call_as(operation, run, *args)
            if refusal is not None:
                try:
                    raise refusal
                finally:
                    del refusal  # or the traceback would keep this frame, and its tensors, in a cycle

        dynamo.skip(run_later, and_callees=True)
        return run_later
