"""`precondition`: the public way to guard an operator."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

from safetensorops._findings.settings import is_third_party
from safetensorops._runtime import activation

Function = TypeVar("Function", bound=Callable[..., str | None])

_OPERATOR_NAME = re.compile(r"\w+::\w+(\.\w+)?")


def precondition(
    operator: object, /, *operators: object, rule: str, remedy: str, reads_values: bool = False
) -> Callable[[Function], Function]:
    """Guard an operator with the decorated function, on every route by which it can be called.

    The function takes any of the arguments in the operator's schema, by name. It returns None if the call is sound,
    and otherwise says what is wrong, or fails an `assert` or a `torch._check`. It runs once for each signature that it
    passes.

    Args:
        operator: a name such as `"shop::pair"` or `"shop::pair.out"`, or an object of `torch.ops`. One that is
            given by name may be defined later.
        rule: `"vendor/name"`, by which findings and settings know it. Several preconditions may share one.
        remedy: what the user should do, for the message.
        reads_values: whether the function looks at the elements of a tensor. It then runs on every call with host
            tensors, and with device tensors only in the strict tier.
    """
    if not is_third_party(rule):
        raise ValueError(f"a rule is named in lower case after its vendor, as in 'shop/pair-sizes', not {rule!r}")
    if not isinstance(remedy, str) or not isinstance(reads_values, bool):
        raise TypeError(f"remedy is a string and reads_values a bool, not {remedy!r} and {reads_values!r}")
    names = [_name_of(each) for each in (operator, *operators)]

    def register(function: Function) -> Function:
        import torch  # noqa: F401  # first, because the variable may load the engine from inside this import

        _register(function, names, rule, remedy, reads_values)
        activation.rules_changed()
        return function

    return register


def _name_of(operator: object) -> str:
    name = operator
    if not isinstance(operator, str):
        from safetensorops._operators import routes

        name = routes.name_of(operator)
    if not isinstance(name, str) or not _OPERATOR_NAME.fullmatch(name):
        raise ValueError(f"{operator!r} is no operator; give a name such as 'shop::pair', or an object of torch.ops")
    return name


def _register(function: Callable[..., Any], operators: list[str], name: str, remedy: str, reads_values: bool) -> None:
    from safetensorops._checking import third_party
    from safetensorops._runtime import registry

    draft = third_party.rule_for(function, operators, name, remedy, reads_values)
    (guard,) = draft.guards
    if (rule := registry.RULES.get(name)) is None:
        registry.register(draft)
    else:
        same_targets = (old for old in rule.guards if old.targets == guard.targets)
        replaced = [old for old in same_targets if _is_redefined(vars(old.function)["__wrapped__"], function)]
        rule.guards = [*(old for old in rule.guards if old not in replaced), guard]


def _is_redefined(old: Any, new: Any) -> bool:
    """As when a notebook's cell is run again. Functions without a name of their own are told apart by their line."""
    if not (inspect.isfunction(old) and inspect.isfunction(new)):
        return old is new
    is_anonymous = new.__name__ in ("_", "<lambda>")
    same_line = old.__code__.co_firstlineno == new.__code__.co_firstlineno
    same_name = (old.__module__, old.__qualname__) == (new.__module__, new.__qualname__)
    return same_name and new.__closure__ is None and (same_line or not is_anonymous)
