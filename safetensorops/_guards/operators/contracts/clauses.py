"""The clauses from which contracts are put together. Each passes an argument that is None, or that a schema lacks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops._checking.guards import Guard
from safetensorops._checking.relations import CACHING, PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import Fault, Repair, Rule
from safetensorops._checking.scanning import entry, first
from safetensorops._findings import UnsafeIndexError
from safetensorops._guards.operators.contracts.patterns import Pattern
from safetensorops._guards.operators.contracts.rules import ARGUMENT_RANGE, INDEX_RANGE, OPERAND_SHAPES, OPERAND_STRIDES
from safetensorops._hooks.triggers import ALWAYS, Trigger
from safetensorops._operators.call import Call
from safetensorops._operators.integers import INT64_MAX

Arguments = Mapping[str, Any]


class Clause(NamedTuple):
    rule: Rule
    names: tuple[str, ...]
    """The arguments that it needs."""
    check: Callable[[Arguments], Any]
    """Answers as a precondition does."""
    reads: tuple[str, ...] = ()
    """The tensors whose values it reads."""
    when: Trigger = ALWAYS
    is_relational: bool = False
    """Whether it keeps the promise of `by_relations`."""


class Condition(NamedTuple):
    """A whole precondition, which a contract requires just as it is, on every device."""

    rule: Rule
    check: Callable[..., Any]
    options: dict[str, Any]


class Contract(NamedTuple):
    operators: tuple[str, ...]
    clauses: tuple[Clause, ...]
    guards: tuple[Guard, ...]


CONTRACTS: list[Contract] = []


def contract(operators: str, *terms: Clause | Condition, **options: Any) -> None:
    """Require conditions of all calls, and clauses of those on the host.

    Operators without a namespace are ATen's. The options are a Precondition's, and hold for the clauses.
    """
    names = tuple(name if "::" in name else f"aten::{name}" for name in operators.split())
    clauses = tuple(each for each in terms if isinstance(each, Clause))
    conditions = [each for each in terms if isinstance(each, Condition)]
    groups: dict[tuple[Rule, tuple[str, ...], Trigger], list[Clause]] = {}
    for each in clauses:
        groups.setdefault((each.rule, each.reads, each.when), []).append(each)
    for (rule, reads, when), group in groups.items():
        settings = {"reads_values": reads or False, "when": when} | options
        conditions.append(Condition(rule, _precondition(group), settings))
    guards = []
    for rule, check, settings in conditions:
        rule.requires(*names, **settings)(check)
        guards.append(rule.guards[-1])
    CONTRACTS.append(Contract(names, clauses, tuple(guards)))


def condition(rule: Rule, **options: Any) -> Callable[[Callable[..., Any]], Condition]:
    """Make a condition of what `rule.requires` would take, for operators of which some have a contract."""
    return lambda check: Condition(rule, check, options)


def _precondition(clauses: Sequence[Clause]) -> Callable[..., Any]:
    names = dict.fromkeys(name for clause in clauses for name in clause.names)

    def check(call: Call, /, **given: Any) -> Any:
        if not all(tensor.is_cpu for tensor in call.tensors()):
            return None
        arguments = names | given
        verdict = None
        for clause in clauses:
            if (answer := clause.check(arguments)) is PASS_AT_THESE_SIZES:
                verdict = answer
            elif answer is not None:
                return answer
        return verdict

    # Passes are remembered by the arguments that the signature names.
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
    call = inspect.Parameter("call", inspect.Parameter.POSITIONAL_ONLY)
    check.__signature__ = inspect.Signature([call, *parameters])  # type: ignore[attr-defined]
    return by_relations()(check) if all(clause.is_relational for clause in clauses) else check


def _by_name(function: Callable[..., Any]) -> tuple[tuple[str, ...], Callable[[Arguments], Any]]:
    """The names of its parameters, and a way to call it. It is not called if one without a default is None."""
    parameters = inspect.signature(function).parameters
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]

    def call(arguments: Arguments) -> Any:
        if any(arguments[name] is None for name in required):
            return None
        return function(**{name: arguments[name] for name in parameters})

    return tuple(parameters), call


def clause(rule: Rule, *, reads: str = "") -> Callable[[Callable[..., Any]], Clause]:
    """Make a clause of a function that takes arguments by name."""
    return lambda function: Clause(rule, *_by_name(function), tuple(reads.split()), is_relational=function in CACHING)


def only_if(test: Callable[..., Any], inner: Clause) -> Clause:
    names, holds = _by_name(test)
    return inner._replace(
        names=inner.names + names,
        check=lambda arguments: inner.check(arguments) if holds(arguments) else None,
        is_relational=inner.is_relational and test in CACHING,
    )


def _for_each(rule: Rule, names: str, check: Callable[[str, Any], Any], *, kind: Any = Tensor) -> Clause:
    def check_all(arguments: Arguments) -> Any:
        present = (name for name in names.split() if isinstance(arguments[name], kind))
        return next(filter(None, (check(name, arguments[name]) for name in present)), None)

    return Clause(rule, tuple(names.split()), check_all, is_relational=True)


# operand-shapes


def shapes(**texts: str) -> Clause:
    """Each tensor has the shape of its pattern. Earlier ones settle the sizes for later ones."""
    patterns = {name: Pattern(text) for name, text in texts.items()}
    numbers = tuple(name for pattern in patterns.values() for name in pattern.arguments)

    def check(arguments: Arguments) -> Fault | None:
        sizes = {name: arguments[name] for name in numbers if arguments[name] is not None}
        context = [f"{name}={value}" for name, value in sizes.items()]
        for name, pattern in patterns.items():
            if not isinstance(tensor := arguments[name], Tensor):
                continue
            if not pattern.match(tensor.shape, sizes):
                return misfit(name, tensor, pattern.spelled(sizes), " and ".join(context[:2]))
            context.append(f"{name} {tuple(tensor.shape)}")
        return None

    return Clause(
        OPERAND_SHAPES,
        (*patterns, *numbers),
        check,
        is_relational=all(each.is_relational for each in patterns.values()),
    )


def misfit(name: str, tensor: Tensor, demand: str, context: str = "") -> Fault:
    message = f"{name} is {tuple(tensor.shape)}, but must {demand}{context and f' to go with {context}'}"
    return Fault(message, error=UnsafeIndexError)  # as torch's own error is for a dimension that is missing


def shaped(name: str, tensor: Tensor, shape: Sequence[int]) -> Fault | None:
    return None if tuple(tensor.shape) == tuple(shape) else misfit(name, tensor, f"have shape {tuple(shape)}")


def given(names: str) -> Clause:
    return _for_each(OPERAND_SHAPES, names, lambda name, _: f"{name} is needed, but is None", kind=type(None))


def nonempty(names: str, dims: slice = slice(None)) -> Clause:
    """None of these dimensions has size 0."""

    def check(name: str, tensor: Tensor) -> Fault | None:
        return misfit(name, tensor, "not be empty") if 0 in tensor.shape[dims] else None

    return _for_each(OPERAND_SHAPES, names, check)


def alike(leader: str, followers: str) -> Clause:
    """Lists of tensors pair up item by item. An empty one stands for none."""

    def check(arguments: Arguments) -> Fault | None:
        for name in followers.split():
            for index, (model, tensor) in enumerate(zip(arguments[leader], arguments[name] or (), strict=False)):
                if (
                    model is not None
                    and tensor is not None
                    and (fault := shaped(f"{name}[{index}]", tensor, model.shape))
                ):
                    return fault
        return None

    return Clause(OPERAND_SHAPES, (leader, *followers.split()), check, is_relational=True)


# argument-range


def within(names: str, low: float, high: float = INT64_MAX) -> Clause:
    """The number, or each in the list, is from `low` to `high`."""

    def check(name: str, value: Any) -> str | None:
        if all(low <= number <= high for number in (value if isinstance(value, tuple) else [value])):
            return None
        return f"{name} is {value}, but must be {f'at least {low}' if high == INT64_MAX else f'from {low} to {high}'}"

    return _for_each(ARGUMENT_RANGE, names, check, kind=(int, float, tuple))


def entries(names: str, least: int) -> Clause:
    def check(name: str, items: Sequence[Any]) -> str | None:
        return f"{name} has {len(items)} entries, but needs {least}" if len(items) < least else None

    return _for_each(ARGUMENT_RANGE, names, check, kind=(tuple, list))


def dimension(name: str, *, of: str) -> Clause:
    """The dimension, or each in the list, counts from 0 and is named once."""

    def check(arguments: Arguments) -> Fault | None:
        value, tensor = arguments[name], arguments[of]
        if not isinstance(value, (int, tuple)) or not isinstance(tensor, Tensor):
            return None
        dims = value if isinstance(value, tuple) else (value,)
        if len(set(dims)) == len(dims) and all(0 <= dim < tensor.dim() for dim in dims):
            return None
        message = f"{name} is {value}, but must name dimensions of {of} {tuple(tensor.shape)}, from 0 and once each"
        return Fault(message, error=UnsafeIndexError)

    return Clause(ARGUMENT_RANGE, (name, of), check, is_relational=True)


# index-range


def indices(name: str, *, below: Callable[..., int], low: int = 0, ignoring: str | None = None) -> Clause:
    """Each element is from `low` up to what `below` works out from the arguments, or equals the argument `ignoring`."""
    needed, count_of = _by_name(below)

    def check(arguments: Arguments) -> Fault | None:
        count, ignored = count_of(arguments), arguments[ignoring] if ignoring else None
        return None if count is None else stray_index(name, arguments[name], range(low, count), ignored)

    return Clause(INDEX_RANGE, (name, *needed, *filter(None, [ignoring])), check, reads=(name,))


def stray_index(name: str, tensor: Any, allowed: range, ignored: int | None = None) -> Fault | None:
    if not holds_integers(tensor):
        return None
    least, largest = (int(bound) for bound in tensor.aminmax())
    if least in allowed and largest in allowed:
        return None
    values = tensor.long()
    is_stray = (values < allowed.start) | (values >= min(allowed.stop, INT64_MAX))
    if (stray := first(is_stray if ignored is None else is_stray & (values != ignored))) is None:
        return None
    message = f"{entry(name, tensor, stray)}, but must be at least {allowed.start} and below {allowed.stop}"
    return Fault(message, error=UnsafeIndexError)


def holds_integers(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.numel() or value.is_quantized:
        return False
    return not (value.is_floating_point() or value.is_complex())


# operand-strides


def contiguous(names: str, *, test: Callable[[Tensor], bool] = Tensor.is_contiguous) -> Clause:
    """The tensors that the kernel reads pass the test, or else it is given copies."""

    def check(arguments: Arguments) -> Repair | None:
        tensors = {name: value for name in names.split() if isinstance(value := arguments[name], Tensor)}
        if not (strided := {name: tensor for name, tensor in tensors.items() if not test(tensor)}):
            return None
        copies = {name: tensor.contiguous() for name, tensor in strided.items()}
        return Repair(_ignored_strides(*next(iter(strided.items()))), copies)

    is_relational = test in (Tensor.is_contiguous, has_contiguous_rows)
    return Clause(OPERAND_STRIDES, tuple(names.split()), check, is_relational=is_relational)


def written_flat(names: str, *, test: Callable[[Tensor], bool] = Tensor.is_contiguous) -> Clause:
    """The same for tensors that it writes, which a copy cannot stand in for."""
    flat = _for_each(OPERAND_STRIDES, names, lambda name, each: None if test(each) else _ignored_strides(name, each))
    return flat._replace(is_relational=test is Tensor.is_contiguous)


def _ignored_strides(name: str, tensor: Tensor) -> str:
    return f"{name} {tuple(tensor.shape)} has strides {tensor.stride()}, which the kernel ignores"


def has_contiguous_rows(tensor: Tensor) -> bool:
    return not tensor.dim() or tensor.size(-1) <= 1 or tensor.stride(-1) == 1 or not tensor.numel()
