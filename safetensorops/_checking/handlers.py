"""From a rule's guard to a handler for one of torch's callables."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from safetensorops._checking import containment, preconditions
from safetensorops._checking.containment import contain, contain_raw
from safetensorops._checking.guards import EVERY_OPERATOR, Check, Guard, NativeNote, Operator, Precondition
from safetensorops._checking.parameters import Parameters
from safetensorops._checking.relations import CACHING, PASS_AT_THESE_SIZES, Memo
from safetensorops._checking.rule import Followup, GuardSet, Rule, Tracker
from safetensorops._compat.tensors import is_real
from safetensorops._hooks.handlers import CacheKey, Handler, Stage
from safetensorops._hooks.triggers import NEVER, Trigger
from safetensorops._operators.binding import Binder
from safetensorops._operators.call import Call
from safetensorops._operators.schemas import Schema
from safetensorops._operators.selectors import ANY_ARGUMENT, EVERYTHING, Argument, Selector

parameters_of = cache(Parameters)


class UnfitCheckError(TypeError):
    """A check asks for an argument that its operator does not have."""


def takes_raw_args(guard: Guard) -> bool:
    return isinstance(guard, NativeNote) or (isinstance(guard, Check) and guard.raw_args)


def trigger_of(guard: Guard) -> Trigger:
    return preconditions.trigger_of(guard) if isinstance(guard, Precondition) else guard.when


def schemas_checked(guard: Guard, operator: Operator, schemas: list[Schema]) -> list[Schema]:
    """The overloads of `operator`, among these, that have all the arguments that the check asks for."""
    named = [schema for schema in schemas if operator.overload in (None, schema.overload)]
    named = list(filter(guard.overload_filter, named))
    if takes_raw_args(guard):
        return named
    parameters = parameters_of(guard.function)
    return [schema for schema in named if not parameters.lacking_in(schema)]


def concerns(guard: Guard, schema: Schema) -> bool:
    named = (each for each in guard.targets if isinstance(each, Operator))
    operators = (each for each in named if each is EVERY_OPERATOR or each.name == schema.operator)
    return any(schemas_checked(guard, operator, [schema]) for operator in operators)


def require_fit(guard: Guard, operator: Operator, schemas: list[Schema]) -> None:
    """For an operator that is defined: raise unless the check can be put to some overload."""
    named = [schema for schema in schemas if operator.overload in (None, schema.overload)]
    if schemas and not named:
        overloads = ", ".join(schema.overload or "default" for schema in schemas)
        raise UnfitCheckError(f"{operator.name} has no overload {operator.overload or 'default'!r}; it has {overloads}")
    if named and not schemas_checked(guard, operator, named):
        lacking = min((parameters_of(guard.function).lacking_in(schema) for schema in named), key=len)
        offered = "; ".join(f"{each}({', '.join(p.name for p in each.parameters)})" for each in named)
        raise UnfitCheckError(f"{operator} has no argument {', '.join(map(repr, lacking))}; choose from {offered}")


def for_operator(rule: GuardSet, guard: Guard, binder: Binder) -> Handler | None:
    """None if no call by this route can concern the guard."""
    schemas = [schema for schema in binder.schemas if concerns(guard, schema)]
    trigger = trigger_of(guard).placed(binder.select)
    if not schemas or trigger is NEVER:
        return None
    if isinstance(guard, NativeNote) and guard.native_selectors:
        return Handler(
            trigger, partial(guard.function, *map(binder.select, guard.native_selectors)), Stage.AFTER, guard.outcome
        )
    if takes_raw_args(guard):
        return _handler(rule, guard, guard.function)._replace(trigger=trigger)
    is_cached = isinstance(guard, (Check, Precondition)) and guard.cache_by_signature
    parameters, overloads = parameters_of(guard.function), set(map(id, schemas))
    sees_floats = any(map(parameters.may_see_floats, schemas))
    memo = Memo(caching, binder.select, sees_floats) if (caching := CACHING.get(guard.function)) else None

    def passed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if memo is not None:
            memo.add(args, kwargs)
        return True

    def check(args: tuple[Any, ...], kwargs: dict[str, Any], ending: Any = None, snapshot: Any = None) -> Any:
        if (call := binder.bind(args, kwargs)) is None:
            is_traced = any(map(_stands_for_a_tensor, (*args, *kwargs.values())))
            return None if is_traced else _unbound(rule, guard, binder.route.path)
        if id(call.schema) not in overloads:
            answer = None
        elif isinstance(guard, Precondition) and isinstance(rule, Rule):
            answer = preconditions.apply(rule, guard, parameters, call)
            if not (is_cached and call.is_described_by_metadata):
                return answer
            return passed(args, kwargs) if answer is None else answer is PASS_AT_THESE_SIZES or answer
        else:
            offered = {"call": call, "result": ending, "error": ending, "snapshot": snapshot}
            answer = guard.function(*map(offered.__getitem__, parameters.extras), **parameters.pick(call.arguments))
        if is_cached and isinstance(answer, Followup) and answer.after and _is_described_by_signature(call):
            return answer._replace(after=partial(_and_then, answer.after, partial(passed, args, kwargs)))
        return passed(args, kwargs) if answer is None and is_cached and _is_described_by_signature(call) else answer

    key = CacheKey.WITH_FLOATS if sees_floats else CacheKey.WITHOUT_FLOATS
    trigger = trigger if memo is None else trigger & memo.unseen
    return _handler(rule, guard, check)._replace(trigger=trigger, cache_key=key if is_cached else CacheKey.NONE)


def _and_then(after: Callable[[Any], Any], note_pass: Callable[[], object], result: Any) -> Any:
    if (answer := after(result)) is None:
        note_pass()
    return answer


def _stands_for_a_tensor(value: object) -> bool:
    """As a proxy of torch.fx does. Torch hands such a call over without parsing it."""
    return hasattr(type(value), "__torch_function__") and not isinstance(value, Tensor)


def _is_described_by_signature(call: Call) -> bool:
    return call.is_described_by_metadata and all(is_real(each) and not each.is_nested for each in call.tensors())


@cache
def for_callable(rule: GuardSet, guard: Guard) -> Handler:
    """For what is no operator. The check's own signature says where the arguments are."""

    def check(args: tuple[Any, ...], kwargs: dict[str, Any], *ending: Any) -> Any:
        try:
            return guard.function(*ending, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
        return _unbound(rule, guard, guard.function.__name__)

    handler = _handler(rule, guard, guard.function if takes_raw_args(guard) else check)
    return handler._replace(trigger=guard.when.placed(partial(_select_by_signature, guard)))


def _select_by_signature(guard: Guard, arguments: tuple[Argument, ...]) -> Selector:
    if ANY_ARGUMENT in arguments or not all(isinstance(argument, str) for argument in arguments):
        return EVERYTHING
    names: Sequence[object] = guard.signature if isinstance(guard, NativeNote) else ()
    keyword_only: list[str] = []
    if not names:
        spec = inspect.getfullargspec(guard.function)
        names, keyword_only = spec.args[guard.stage is not Stage.BEFORE :], spec.kwonlyargs
    return Selector.of({names.index(name) for name in arguments if name not in keyword_only}, set(map(str, arguments)))


def _unbound(rule: GuardSet, guard: Guard, path: str) -> Followup | None:
    """Torch will reject arguments that fit no signature. If it does not, only the tests hear of it."""

    def note_bug(result: object = None) -> None:
        if result is not NotImplemented:
            containment.bugs.setdefault(rule.name, f"a call of {path} that torch accepts could not be bound")

    if guard.stage is Stage.AFTER:
        note_bug()
    return Followup(after=note_bug) if guard.stage is Stage.BEFORE else None


def _handler(rule: GuardSet, guard: Guard, check: Callable[..., Any]) -> Handler:
    if isinstance(guard, NativeNote):
        return Handler(guard.when, check, guard.stage, guard.outcome)
    if not isinstance(guard, Check):
        return Handler(guard.when, contain(rule.name, _with_followup(rule, check)))
    if guard.raw_args:
        callback = contain_raw(rule.name, check, even_if_off=isinstance(rule, Tracker))
    else:
        adapted = _with_followup(rule, check) if guard.stage is Stage.BEFORE else check
        callback = contain(rule.name, adapted, even_if_off=isinstance(rule, Tracker) or guard.lingers_while is not None)
    if guard.native_fast_path is not None:
        callback = partial(guard.native_fast_path, callback)
    return Handler(guard.when, callback, guard.stage, guard.outcome)


def _with_followup(rule: GuardSet, check: Callable[..., Any]) -> Callable[..., Any]:
    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        followup = check(args, kwargs)
        if not isinstance(followup, Followup):
            return True if followup is True else None
        return (
            args if followup.args is None else followup.args,
            kwargs if followup.kwargs is None else followup.kwargs,
            partial(_ending_for(rule), followup) if followup.after or followup.failed else None,
        )

    return before


@cache
def _ending_for(rule: GuardSet) -> Callable[..., Any]:
    # What a check has begun is finished even if its rule is switched off meanwhile.
    return contain(rule.name, _end, even_if_off=True)


def _end(followup: Followup, result: Any, error: BaseException | None) -> Any:
    if error is None:
        return followup.after and followup.after(result)
    return followup.failed and followup.failed(error)
