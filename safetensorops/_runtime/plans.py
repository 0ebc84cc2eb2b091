"""Deriving the hooks of a set of guards: every route of each operator, and each other callable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

from safetensorops import _hooks
from safetensorops._checking import containment, handlers
from safetensorops._checking.guards import EVERY_OPERATOR, Check, Guard, Operator, Precondition
from safetensorops._checking.rule import GuardSet
from safetensorops._compat import dynamo
from safetensorops._findings.interruptions import is_interruption
from safetensorops._findings.reporting import logger
from safetensorops._hooks import core
from safetensorops._hooks.handlers import Handler, Hook, Stage, Target, find_target
from safetensorops._hooks.triggers import ALWAYS, MUTATED
from safetensorops._operators import dispatcher, routes, schemas
from safetensorops._operators.binding import Binder
from safetensorops._operators.routes import Route, Style
from safetensorops._runtime import operators

Member = tuple[GuardSet, Guard]

_binder = cache(Binder)
_kernels: dict[tuple[str, str], dispatcher.Kernel] = {}
_active: Plan | None = None


class Plan:
    """The hooks of some guards, in the guards' order."""

    def __init__(
        self,
        members: Iterable[Member],
        *,
        with_kernels: bool = False,
        after_lingering: Callable[[Check], None] | None = None,
        first: Handler | None = None,
    ) -> None:
        """`after_lingering` hears of each run of a guard that may linger. `first` precedes each hook's handlers."""
        self._members = {member: (member[1].order, index) for index, member in enumerate(members)}
        self._with_kernels, self._after_lingering, self._first = with_kernels, after_lingering, first
        self._by_operator: defaultdict[str, list[Member]] = defaultdict(list)
        self._by_callable: dict[object, tuple[Target, list[Member]]] = {}
        for member in self._members:
            for name in member[1].targets:
                if isinstance(name, Operator):
                    self._by_operator[name.name].append(member)
                elif (target := find_target(name)) is not None:
                    self._by_callable.setdefault(target.identity, (target, []))[1].append(member)
                elif ":" in name:
                    _hooks.await_import(name.partition(":")[0])
        self.hooks = _hooks.Plan(self.hook_for)
        self.routes: list[Route] = []
        self.kernels: dict[tuple[str, str], dispatcher.Kernel] = {}
        self._ops_seen = 0
        self._add_routes(operators.python_routes())
        reached = {id(route.native) for route in self.routes}
        self.callables = [target for target, _ in self._by_callable.values()]
        for target in self.callables:
            if target.identity not in reached:
                self.hooks.add(target, target)
        if self._by_operator and _hooks.backend().is_native:
            for maker in filter(None, map(find_target, routes.MAKERS)):
                self.hooks.add(maker, None, at_once=True)
            for operator in list(self._by_operator):
                self._add_kernels(operator)

    def _add_routes(self, found: Iterable[Route]) -> None:
        if EVERY_OPERATOR.name not in self._by_operator:
            found = [route for route in found if route.operator in self._by_operator]
        self.routes += found
        if self.hooks.native is not None:
            for route in found:
                self.hooks.native.add(route.native, route.path, route)
            return
        for route in found:
            if (target := find_target(route.path)) is not None and target.native is route.native:
                self.hooks.add(target, route)

    def take_in_new_operators(self) -> None:
        if self._by_operator and self.hooks.native is not None:
            new = operators.ops_routes[self._ops_seen :]
            self._ops_seen += len(new)
            self._add_routes(new)
            for operator in {route.operator for route in new}.intersection(self._by_operator):
                self._add_kernels(operator)

    def _add_kernels(self, operator: str) -> None:
        if not self._with_kernels or operator == EVERY_OPERATOR.name:
            return
        guards = [guard for _, guard in self._by_operator[operator] if isinstance(guard, Precondition)]
        for schema in schemas.schemas_of(operator) if guards else ():
            key = str(schema), repr([parameter[:2] for parameter in schema.parameters])  # it may be defined anew
            if key in self.kernels or not any(handlers.concerns(guard, schema) for guard in guards):
                continue
            if key not in _kernels and dispatcher.Kernel.is_possible(schema):
                _kernels[key] = dispatcher.Kernel(schema, core.native.relay, core.native.call_as_kernel)
            if (kernel := _kernels.get(key)) is not None:
                self.kernels[key] = kernel
                self._add_routes([kernel.route])
                if self is _active:
                    dispatcher.activate(list(self.kernels.values()))

    def hook_for(self, key: Route | Target | None) -> Hook:
        if key is None:
            return Hook([Handler(ALWAYS, _notice_operator, Stage.AFTER)], sees_checks=True)
        _, members = self._by_callable.get(key.identity if isinstance(key, Target) else id(key.native), (None, []))
        found = {member: handlers.for_callable(*member) for member in members}
        hook = Hook([])
        if isinstance(key, Route):
            _unless_it_fails(key.path, lambda: found.update(self._operator_handlers(key)))
            hook = Hook([], _binder(key).select((MUTATED,))) if found else hook
        ordered = [self._finished(member[1], found[member]) for member in sorted(found, key=self._members.__getitem__)]
        return hook._replace(handlers=[self._first, *ordered] if self._first and ordered else ordered)

    def _operator_handlers(self, route: Route) -> Iterator[tuple[Member, Handler]]:
        members = self._by_operator.get(route.operator, [])
        if route.style is Style.KERNEL:
            members = [member for member in members if isinstance(member[1], Precondition)]
        else:
            members = members + self._by_operator.get(EVERY_OPERATOR.name, [])
        for rule, guard in members:
            if "/" in rule.name:
                _tell_if_unfit(rule, guard, route.operator)
            if (handler := handlers.for_operator(rule, guard, _binder(route))) is not None:
                yield (rule, guard), handler

    def _finished(self, guard: Guard, handler: Handler) -> Handler:
        if not isinstance(guard, Check) or guard.lingers_while is None or (notice := self._after_lingering) is None:
            return handler

        def callback(*arguments: Any) -> Any:
            answer = handler.callback(*arguments)
            notice(guard)
            return answer

        return handler._replace(callback=dynamo.skipped_with_callees(callback))


def _unless_it_fails(path: str, work: Callable[[], object]) -> None:
    """A schema that we cannot read must not stop the program's call."""
    try:
        work()
    except Exception as error:
        if is_interruption(error) or isinstance(error, RecursionError):
            raise
        containment.bugs.setdefault(path, repr(error))
        _hooks.after_check(partial(logger.error, "%s cannot be guarded; please report this", path, exc_info=error))


def _tell_if_unfit(rule: GuardSet, guard: Guard, operator: str) -> None:
    """For a precondition that was registered before its operator."""
    try:
        for target in guard.targets:
            if isinstance(target, Operator) and target.name == operator:
                handlers.require_fit(guard, target, schemas.schemas_of(operator))
    except handlers.UnfitCheckError as error:
        if rule.name not in containment.bugs:
            containment.bugs[rule.name] = str(error)
            _hooks.after_check(partial(logger.error, "a precondition of %s is not applied: %s", rule.name, str(error)))


@dynamo.skipped_with_callees
def _notice_operator(args: tuple[Any, ...], kwargs: dict[str, Any], made: Any) -> None:
    operators.note_made(args, made)
    if _active is not None:
        _unless_it_fails(str(args[:1]), _active.take_in_new_operators)


def activate(plan: Plan | None) -> None:
    """Make exactly this plan's hooks and kernels active."""
    global _active
    _hooks.activate(plan.hooks if plan else None)
    _active = plan
    if plan is not None and _hooks.backend().is_native:
        operators.look_for_ops()
        plan.take_in_new_operators()
    dispatcher.activate(list(plan.kernels.values()) if plan else [])
