"""The kinds of guard, each of which is one function attached to some operators or callables."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypedDict

from typing_extensions import Self

from safetensorops._hooks.handlers import Outcome, Stage
from safetensorops._hooks.triggers import ALWAYS, Trigger
from safetensorops._operators.schemas import Schema
from safetensorops._operators.selectors import Argument


class Operator(NamedTuple):
    """An operator with all its overloads, or one of them. It is hooked on every route."""

    name: str
    overload: str | None = None

    @classmethod
    def named(cls, text: str) -> Self:
        """Parse "aten::add", "aten::add.out" or "aten::sum.default"."""
        name, dot, overload = text.partition(".")
        return cls(name, ("" if overload == "default" else overload) if dot else None)

    def __str__(self) -> str:
        return self.name if self.overload is None else f"{self.name}.{self.overload or 'default'}"


EVERY_OPERATOR = Operator("every operator")


def aten(names: str) -> list[Operator]:
    return [Operator.named(f"aten::{name}") for name in names.split()]


class Order(IntEnum):
    """When a guard starts, among those of one call. They finish in reverse. None may rely on any other order."""

    FIRST = 0
    """It makes operands safe to read, as by waiting for them."""
    NORMAL = 1
    LAST = 2
    """It puts copies in place of operands, so the other guards must have seen the real ones."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Guard:
    """What the three kinds have in common."""

    function: Callable[..., Any]
    targets: tuple[Operator | str, ...]
    """Operators, and the dotted paths of other callables. In "package.module:Class.method", the module may be imported
    later, and is hooked then."""
    stage: Stage = Stage.BEFORE
    when: Trigger = ALWAYS
    """A fast filter. The function must be right without it."""
    overload_filter: Callable[[Schema], bool] | None = None
    """Picks the overloads that it is for, where its targets name too many."""
    order: Order = Order.NORMAL
    runs_on_fallback: bool = False
    """Whether it also runs on wrapt, without the native core."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Precondition(Guard):
    """A stateless condition on an operator's arguments. It is also put to traced calls, and to those from C++."""

    cache_by_signature: bool
    remedy: str | None = None
    """In place of its rule's."""
    reads_values: bool | tuple[str, ...] = False
    """The names of the tensors whose values it reads, or True for all."""
    any_layout: bool = False
    """Whether it also sees sparse and oneDNN tensors."""
    nested: bool = False
    """Whether it also sees nested tensors, whose components no signature describes."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Check(Guard):
    """Python that runs before a call, after it or on its failure, and may keep state."""

    outcome: Outcome = Outcome.ANY
    cache_by_signature: bool = False
    """It looks at metadata alone, so a signature for which it has returned None is not shown to it again."""
    raw_args: bool = False
    """For the hottest checks: it is called as `check(args, kwargs, result)`, with `__torch_function__` still on."""
    native_fast_path: Callable[..., Any] | None = None
    """A function of the native core, which is given the handler and its arguments, and calls it only if it must."""
    lingers_while: Callable[[], bool] | None = None
    """While this is true the check stays attached, even with its rule off."""


@dataclass(frozen=True, eq=False, kw_only=True)
class NativeNote(Guard):
    """A function of the native core that notes each result, without any Python."""

    outcome: Outcome = Outcome.ANY
    signature: tuple[str, ...] = ()
    """The names of a callable's positional arguments, for its trigger."""
    native_selectors: tuple[tuple[Argument, ...], ...] = ()
    """If given, the function is called with a selector for each, and then args, kwargs and the result."""


class GuardOptions(TypedDict, total=False):
    when: Trigger
    overload_filter: Callable[[Schema], bool]
    order: Order
    runs_on_fallback: bool


class PreconditionOptions(GuardOptions, total=False):
    remedy: str
    any_layout: bool
    nested: bool


class CheckOptions(GuardOptions, total=False):
    outcome: Outcome
    cache_by_signature: bool
    raw_args: bool
    native_fast_path: Callable[..., Any]
    lingers_while: Callable[[], bool]


class NoteOptions(GuardOptions, total=False):
    outcome: Outcome
    signature: tuple[str, ...]
    native_selectors: tuple[tuple[Argument, ...], ...]
