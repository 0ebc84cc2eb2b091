"""The doctor's trials. Each is harmless even if the guards do not work."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

import safetensorops
from safetensorops import UnsafeOperationError, _hooks
from safetensorops._checking import containment
from safetensorops._checking.guards import Operator
from safetensorops._findings.interruptions import tolerating
from safetensorops._findings.reporting import logger
from safetensorops._hooks import wrapped
from safetensorops._hooks.handlers import Handler, Target, find_target
from safetensorops._hooks.triggers import ALWAYS
from safetensorops._runtime import engine, operators, plans

_MOST_ARGUMENTS = 3
_MOST_HOOKS = 200


class HookTrial(NamedTuple):
    fired: int
    silent: list[str]
    untried: int
    """Methods that wrapt cannot reach, or whose class cannot be instantiated here, as with an absent device."""


class _Intercepted(BaseException):
    pass


def try_hooks(rule: str) -> HookTrial:
    """Attach a rule's hooks as the engine does, each with a probe in front that stops the call, and call them."""
    plan = plans.Plan(engine.members(frozenset([rule])), first=Handler(ALWAYS, lambda args, kwargs: _Intercepted()))
    for guard in engine.RULES[rule].guards:
        for namespace, _, name in (each.name.partition("::") for each in guard.targets if isinstance(each, Operator)):
            if name:
                getattr(getattr(torch.ops, namespace), name, None)  # torch makes the object on demand
    operators.look_for_ops()
    plan.take_in_new_operators()
    calls = [(target.path, _ways_to_call(target)) for target in _sample(plan)]
    plans.activate(plan)
    try:
        silent = [path for path, ways in calls if ways and not any(map(_is_intercepted, ways))]
    finally:
        plans.activate(None)
    untried = sum(not ways for _, ways in calls)
    return HookTrial(len(calls) - len(silent) - untried, silent, untried)


def _sample(plan: plans.Plan) -> list[Target]:
    """A rule on every operator has thousands of hooks, all of a few kinds."""
    routes = [route for route in plan.routes[:: len(plan.routes) // _MOST_HOOKS + 1] if plan.hook_for(route).handlers]
    if _hooks.backend().is_native:
        return [Target(route.path, None, "", route.native) for route in routes] + plan.callables
    return [*filter(None, (find_target(route.path) for route in routes)), *plan.callables]


def _ways_to_call(target: Target) -> list[Callable[[], object]]:
    is_native = _hooks.backend().is_native and target.native is not None
    if not is_native and not wrapped.can_patch(target):
        return []
    subject, is_method = target.owner, hasattr(target.native, "__objclass__")
    if is_method:  # Python checks the type of self before any hook runs
        subject = None
        with tolerating(Exception):
            subject = _specimen(target.owner or torch.Tensor)
        if subject is None:
            return []
    if hasattr(target.native, "__set__"):
        return [lambda: setattr(subject, target.attribute, subject)]

    def call(*arguments: None) -> object:
        if not is_native:
            return getattr(subject, target.attribute)(*arguments)
        return target.native(subject, *arguments) if is_method else target.native(*arguments)

    # It checks the number of arguments too, for some kinds of builtin.
    return [partial(call, *[None] * number) for number in range(_MOST_ARGUMENTS + 1)]


def _specimen(kind: type) -> object:
    tensor = torch.zeros(1, device="cpu")
    return tensor if isinstance(tensor, kind) else kind()


def _is_intercepted(call: Callable[[], object]) -> bool:
    try:
        with suppress(Exception):
            call()
    except _Intercepted:
        return True
    return False


def try_faults() -> Iterator[tuple[str, bool]]:
    """Provoke the core faults under `install()`. Yields what should happen, and whether it did."""
    logger.disabled = True  # the repairs are expected
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls sparse layouts a beta feature
            safetensorops.install()
            outcomes = [(claim, fault()) for claim, fault in _FAULTS.items()]
    finally:
        safetensorops.uninstall()
        logger.disabled = False
    yield from outcomes
    for rule, bug in containment.bugs.items():
        yield f"the checks of {rule} run without error ({bug})", False


def _is_refused(call: Callable[[], object]) -> bool:
    try:
        call()
    except Exception as error:
        return isinstance(error, UnsafeOperationError)
    return False


def _failed_resize() -> bool:
    borrowed = torch.frombuffer(bytearray(4), dtype=torch.uint8)
    with suppress(RuntimeError):
        borrowed.resize_(64)
    return borrowed.shape == (4,)


def _partial_assignment() -> bool:
    old, new = torch.eye(2).to_sparse_csr(), torch.ones(3, 3).to_sparse_csr()
    return _is_refused(lambda: setattr(old, "data", new))


def _safe_calls() -> bool:
    tensor = torch.arange(4.0).resize_(2).to(torch.float64, non_blocking=True)
    tensor.data = tensor + 1
    return bool(torch.nn.AdaptiveAvgPool1d(1)(tensor[None]).item() == 1.5)


_FAULTS: dict[str, Callable[[], bool]] = {
    "a failed resize_ is rolled back": _failed_resize,
    "resize_(-1, 2) is refused": lambda: _is_refused(lambda: torch.zeros(4).resize_(-1, 2)),
    ".data = on a CSR tensor is refused": _partial_assignment,
    "AdaptiveAvgPool2d((-5, 7)) is refused": lambda: _is_refused(lambda: torch.nn.AdaptiveAvgPool2d((-5, 7))),
    "safe calls go through": _safe_calls,
}
