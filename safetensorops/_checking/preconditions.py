"""Putting a precondition to a call: with which tensors it may be asked, and what its answer leads to."""

from __future__ import annotations

from typing import Any

import torch

from safetensorops._checking import causes
from safetensorops._checking.backward import is_backward, refuse_backward, was_told_by_node
from safetensorops._checking.guards import Precondition
from safetensorops._checking.parameters import Parameters
from safetensorops._checking.relations import PASS_AT_THESE_SIZES
from safetensorops._checking.rule import PASS_UNCACHED, Fault, Followup, Repair, Rule
from safetensorops._checking.scanning import DEVICE_VALUES, READING_DEVICES, can_read
from safetensorops._compat import tracing
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real, layers_of
from safetensorops._findings import places
from safetensorops._findings.interruptions import tolerating
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.triggers import Trigger, on_device
from safetensorops._operators import dispatcher
from safetensorops._operators.call import Call, tensors_in
from safetensorops._operators.routes import Style
from safetensorops._operators.schemas import Role

SEEING_CPP = Flag()
"""Set while `cpp-callers` is on."""

CPP_CALLERS = Rule(
    "cpp-callers",
    summary="TorchScript, backward or C++ calls an operator with arguments that a rule objects to.",
    explanation="Such calls pass no Python callable, so the default hooks miss them. This rule puts a kernel in "
    "front of each operator that has a precondition, which costs every call of it some microseconds. Findings keep "
    "the name of the rule that objects.",
    remedy="see the rule that the finding names",
    strict=True,
    unsupported=dispatcher.why_no_kernels,
    on_switch=SEEING_CPP.set,
)

_told_while_tracing: set[tuple[str, object]] = set()
"""Rules and compilations. Each stage of the compiler traces a call anew."""
_told_before_first_run: set[str] = set()


def trigger_of(guard: Precondition) -> Trigger:
    """Values on a device can only be read by waiting for it, which is for the strict tier."""
    if not guard.reads_values:
        return guard.when
    is_remote = on_device() if guard.reads_values is True else on_device(*guard.reads_values)
    return (~is_remote & guard.when) | (READING_DEVICES.when_set & is_remote)


def apply(rule: Rule, guard: Precondition, parameters: Parameters, call: Call) -> Any:
    """Returns None for a pass, PASS_UNCACHED if the precondition has not passed for good, or a Followup."""
    if call.route.style is Style.KERNEL and not CPP_CALLERS.is_on():
        return PASS_UNCACHED
    arguments, extras, tensors = parameters.pick(call.arguments), [call] * len(parameters.extras), call.tensors()
    if parameters.required and _lacks_a_tensor(call):
        return PASS_UNCACHED
    is_plain = all(map(is_real, tensors))
    if not call.has_plain_integers or not (is_plain or all(is_real(layers_of(tensor)[-1]) for tensor in tensors)):
        if not guard.reads_values and tracing.is_graph_traced():
            _apply_to_example(rule, guard, extras, arguments)
        return PASS_UNCACHED
    for tensor in tensors:
        if tensor.is_nested:
            if not guard.nested:
                return PASS_UNCACHED
            is_plain = False
        if not guard.any_layout and tensor.layout is not torch.strided:
            return None if is_plain else PASS_UNCACHED
    if not guard.reads_values:
        if (answer := guard.function(*extras, **arguments)) is None or answer is PASS_AT_THESE_SIZES:
            return answer if is_plain else PASS_UNCACHED
        return _act(rule, rule, guard.remedy or rule.remedy, call, answer)
    read = tensors if guard.reads_values is True else tensors_in(map(call.arguments.get, guard.reads_values))
    is_remote = not all(tensor.is_cpu for tensor in read)
    if (is_remote and not DEVICE_VALUES.is_on()) or not all(map(can_read, read)):
        return PASS_UNCACHED
    with no_modes_no_grad():
        answer = guard.function(*extras, **arguments)
    reporter = DEVICE_VALUES if is_remote and "/" not in rule.name else rule
    return _act(rule, reporter, guard.remedy or rule.remedy, call, answer)


def _lacks_a_tensor(call: Call) -> bool:
    """`torch.ops` takes None for any tensor, and nearly every kernel then raises. Few checks are ready for it."""
    needed = (each for each in call.schema.parameters if each.type == "Tensor" and not each.is_optional)
    return any(call.arguments.get(each.name, ...) is None and Role.OUT not in each.roles for each in needed)


def _as_fault(answer: Any) -> Fault | Repair:
    if not isinstance(answer, (str, Fault, Repair)):
        raise TypeError(f"a precondition returns None or a message, not {answer!r}")
    return Fault(answer) if isinstance(answer, str) else answer


def _act(rule: Rule, reporter: Rule, remedy: str, call: Call, answer: Any) -> Any:
    if answer is None or answer is PASS_UNCACHED:
        return answer
    fault = _as_fault(answer)
    if isinstance(fault, Repair):
        if not reporter.may_repair():
            reporter.report(fault.message, remedy=fault.remedy or remedy)
            return PASS_UNCACHED
        reporter.repaired(fault.message, remedy=fault.remedy or remedy)
        return Followup(*call.replacing(**fault.arguments))
    if fault.in_backward and not is_backward(call):
        return Followup(after=lambda result: refuse_backward(rule, tensors_in([result])[0], fault.message))
    if fault.in_backward and was_told_by_node(rule):
        return PASS_UNCACHED
    if rule.name in _told_before_first_run and not rule.refuses() and places.is_in_graph(tracing.GRAPH_RUNNERS):
        _told_before_first_run.discard(rule.name)
        rule.count_as_told(is_repair=False)
    else:
        reporter.report(fault.message, remedy=fault.remedy or remedy, error=fault.error)
    return PASS_UNCACHED


def _apply_to_example(rule: Rule, guard: Precondition, extras: list[Call], arguments: dict[str, Any]) -> None:
    """Repairs, and what only backward minds, are left to the operators that the graph will call."""
    answer = None
    with tolerating(Exception):  # a stand-in cannot be computed with, and a bug will show outside the compiler
        answer = guard.function(
            *extras, **{name: tracing.as_in_the_example(value) for name, value in arguments.items()}
        )
    if (
        any(answer is each for each in (None, PASS_UNCACHED, PASS_AT_THESE_SIZES))
        or not isinstance(fault := _as_fault(answer), Fault)
        or fault.in_backward
    ):
        return
    if (key := (rule.name, tracing.compilation() or causes.here())) not in _told_while_tracing or rule.refuses():
        rule.report(fault.message, cause=tracing.traced_line(), remedy=fault.remedy or guard.remedy, error=fault.error)
        _told_while_tracing.add(key)
        _told_before_first_run.add(rule.name)
