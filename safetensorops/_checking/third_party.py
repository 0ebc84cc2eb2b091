"""Making a rule of a precondition that somebody else has written."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from safetensorops._checking import handlers
from safetensorops._checking.guards import Operator
from safetensorops._checking.rule import Rule
from safetensorops._operators import schemas


def rule_for(function: Callable[..., Any], operators: list[str], name: str, remedy: str, reads_values: bool) -> Rule:
    """A rule whose one guard is this function. Raises TypeError if that does not fit an operator which is defined."""
    if handlers.parameters_of(function).extras:
        raise TypeError("a precondition is given its arguments by name, so none may be positional-only")
    summary, _, explanation = (inspect.getdoc(function) or "").partition("\n\n")
    rule = Rule(
        name,
        summary=" ".join(summary.split()) or f"A precondition of {', '.join(operators)} does not hold.",
        explanation=" ".join(explanation.split()),
        remedy=remedy,
    )
    rule.requires(*operators, reads_values=reads_values, any_layout=True, remedy=remedy)(function)
    for operator in map(Operator.named, operators):
        defined = [] if schemas.why_no_schemas() else schemas.schemas_of(operator.name)
        handlers.require_fit(rule.guards[0], operator, defined)
    return rule
