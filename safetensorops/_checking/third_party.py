"""Making a rule of a precondition that somebody else has written, so that a slip in it does not let calls through."""

from __future__ import annotations

import functools
import inspect
import linecache
import traceback
from collections.abc import Callable
from typing import Any

from safetensorops._checking import handlers
from safetensorops._checking.guards import Operator
from safetensorops._checking.rule import PASS_UNCACHED, Rule, Verdict
from safetensorops._checking.scanning import can_read
from safetensorops._compat.value_reads import UnreadableError, ValueReads
from safetensorops._findings.interruptions import is_interruption
from safetensorops._operators import schemas

_TORCHS_ASSERTIONS = ("_check", "_assert", "assert_")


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
    check = functools.wraps(function)(functools.partial(_ask if reads_values else _ask_about_metadata, function))
    rule.requires(*operators, reads_values=reads_values, any_layout=True, remedy=remedy)(check)
    for operator in map(Operator.named, operators):
        defined = [] if schemas.why_no_schemas() else schemas.schemas_of(operator.name)
        handlers.require_fit(rule.guards[0], operator, defined)
    return rule


def _ask(function: Callable[..., Any], /, **arguments: Any) -> Verdict:
    try:
        return function(**arguments)
    except Exception as error:
        if is_interruption(error) or (objection := _failed_assertion(error)) is None:
            raise
        return objection


def _ask_about_metadata(function: Callable[..., Any], /, **arguments: Any) -> Verdict:
    """A pass that has rested on values after all says nothing of the next call with this signature."""
    reads = ValueReads(can_read)
    try:
        answer = reads.during(_ask, function, **arguments)
    except UnreadableError:
        return PASS_UNCACHED
    return PASS_UNCACHED if answer is None and reads.has_seen_one else answer


def _failed_assertion(error: Exception) -> str | None:
    """The message of an `assert` or a `torch._check` that the precondition made, and None for any other error."""
    stack = list(traceback.walk_tb(error.__traceback__))
    in_torch = [frame.f_globals.get("__name__", "").partition(".")[0] == "torch" for frame, _ in stack]
    if not any(in_torch):
        is_assertion, (frame, line) = isinstance(error, AssertionError), stack[-1]
    else:
        entry = in_torch.index(True)
        is_assertion, (frame, line) = stack[entry][0].f_code.co_name.startswith(_TORCHS_ASSERTIONS), stack[entry - 1]
        is_assertion &= isinstance(error, AssertionError) or stack[-1][0].f_code.co_name == "_check_with"
    if not is_assertion:
        return None
    if (message := str(error)) and not message.startswith("Expected cond to be True"):
        return message
    source = linecache.getline(frame.f_code.co_filename, line).strip()
    return f"`{source}` failed" if source else f"an assertion failed in {frame.f_code.co_name}"
