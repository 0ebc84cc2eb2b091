"""Deriving the hooks of a set of guards: every route of each operator, and each other callable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

from safetensorops import _hooks
from safetensorops._checking import containment, handlers
from safetensorops._checking.binding import Binder
from safetensorops._checking.rule import EVERY_OPERATOR, Guard, Operator, Rule
from safetensorops._compat import dispatcher, dynamo, routes, schemas
from safetensorops._compat.routes import Route, Style
from safetensorops._findings.interruptions import is_interruption
from safetensorops._findings.reporting import logger
from safetensorops._hooks import core
from safetensorops._hooks.handlers import Handler, Hook, Stage, Target, find_target
from safetensorops._hooks.triggers import ALWAYS, MUTATED

Member = tuple[Rule, Guard]


class _Key(NamedTuple):
    route: Route | None
    by_path: tuple[Member, ...] = ()


@cache
def python_routes() -> list[Route]:
    return (
        []
        if schemas.without_schemas()
        else list({id(route.native): route for route in routes.python_routes()}.values())
    )


class _OpsRoutes:
    """The routes through `torch.ops`. They appear as the program asks for operators, so the list only grows."""

    def __init__(self) -> None:
        self.found: list[Route] = []
        self._known: set[int] = set()
        self._objects = routes.OperatorObjects()

    def add(self, route: Route) -> None:
        if id(route.native) not in self._known:
            self.found.append(route)
            self._known.add(id(route.native))

    def catch_up(self) -> None:
        for route in self._objects.routes_if_changed():
            self.add(route)


_ops = _OpsRoutes()
_binder = cache(Binder)
_active: Plan | None = None


@cache
def _kernel(operator: str, overload: str) -> dispatcher.Kernel | None:
    (schema,) = schemas.schemas_of(operator, overload)
    return dispatcher.Kernel(schema, core.native.relay) if dispatcher.Kernel.is_possible(schema) else None


class Plan:
    """The hooks of some guards, in the guards' order."""

    def __init__(
        self,
        members: Iterable[Member],
        *,
        with_kernels: bool = False,
        after_lingering: Callable[[Guard], None] | None = None,
        first: Handler | None = None,
    ) -> None:
        """`after_lingering` hears of each run of a guard that may linger. `first` precedes each hook's handlers."""
        self._members = {member: index for index, member in enumerate(members)}
        self._by_operator: defaultdict[str, list[Member]] = defaultdict(list)
        self._with_kernels, self._after_lingering, self._first = with_kernels, after_lingering, first
        self._kernels: list[dispatcher.Kernel] = []
        self._has_kernels: set[str] = set()
        self._ops_added = 0
        self.hooks = _hooks.Plan(self.hook_for)
        self.targets: list[tuple[Target, _Key]] = []
        self._by_path: dict[object, tuple[Member, ...]] = defaultdict(tuple)
        others: dict[object, Target] = {}
        for member in self._members:
            for name in member[1].targets:
                if isinstance(name, Operator):
                    self._by_operator[name.name].append(member)
                elif (target := find_target(name)) is not None:
                    others.setdefault(target.identity, target)
                    self._by_path[target.identity] += (member,)
        for route in filter(self._concerns, python_routes()):
            others.pop(id(route.native), None)
            self._add(route)
        for identity, target in others.items():
            self._add_target(target, _Key(None, self._by_path[identity]))
        if self._by_operator and _hooks.backend().is_native:
            for maker in filter(None, map(find_target, (routes.PACKET_MAKER, routes.OVERLOAD_MAKER))):
                self.hooks.add(maker, None, at_once=True)

    def other_than_operators(self) -> list[tuple[Target, _Key]]:
        return [(target, key) for target, key in self.targets if key.by_path]

    def _concerns(self, route: Route) -> bool:
        return EVERY_OPERATOR.name in self._by_operator or route.operator in self._by_operator

    def _add(self, route: Route) -> None:
        is_wrapped = not _hooks.backend().is_native
        if (
            target := find_target(route.path) if is_wrapped else Target(route.path, None, "", route.native)
        ) is not None:
            self._add_target(target, _Key(route, self._by_path.get(id(route.native), ())))

    def _add_target(self, target: Target, key: _Key) -> None:
        self.targets.append((target, key))
        self.hooks.add(target, key)

    def look_for_operators(self) -> None:
        """For those that were made while the guards were off."""
        if _hooks.backend().is_native and self._by_operator:
            _ops.catch_up()
            self.catch_up()

    def catch_up(self) -> None:
        """Take in the operators that have appeared."""
        while self._ops_added < len(_ops.found):
            route, self._ops_added = _ops.found[self._ops_added], self._ops_added + 1
            if self._concerns(route):
                self._add(route)
                if route.operator in self._by_operator:
                    self._add_kernels(route.operator)

    def _add_kernels(self, operator: str) -> None:
        members = [member for member in self._by_operator[operator] if member[1].is_precondition]
        for schema in schemas.schemas_of(operator) if self._with_kernels and members else ():
            is_checked = any(
                handlers.schemas_checked(guard, target, [schema])
                for _, guard in members
                for target in guard.targets
                if isinstance(target, Operator) and target.name == operator
            )
            if not is_checked or str(schema) in self._has_kernels:
                continue
            self._has_kernels.add(str(schema))  # first: making the kernel looks the operator up, which leads back here
            if kernel := _kernel(operator, schema.overload):
                self._add(kernel.route)
                self._kernels.append(kernel)
                if self is _active:
                    kernel.register()

    def kernels(self) -> list[dispatcher.Kernel]:
        if self._with_kernels and not self._has_kernels:
            for operator in self._by_operator.keys() - {EVERY_OPERATOR.name}:
                self._add_kernels(operator)
        return self._kernels

    def hook_for(self, key: _Key | None) -> Hook:
        if key is None:
            return Hook([Handler(ALWAYS, _notice_operator, Stage.AFTER)], sees_checks=True)
        found = {member: handlers.for_callable(*member) for member in key.by_path}
        hook = Hook([])
        if key.route is not None:
            hook = self._add_operator_handlers(key.route, found)
        ordered = [self._finished(member[1], found[member]) for member in sorted(found, key=self._members.__getitem__)]
        return hook._replace(handlers=[self._first, *ordered] if self._first and ordered else ordered)

    def _finished(self, guard: Guard, handler: Handler) -> Handler:
        if guard.lingers_while is None or (notice := self._after_lingering) is None:
            return handler

        def callback(*arguments: Any) -> Any:
            answer = handler.callback(*arguments)
            notice(guard)
            return answer

        return handler._replace(callback=dynamo.skipped_with_callees(callback))

    def _add_operator_handlers(self, route: Route, found: dict[Member, Handler]) -> Hook:
        members = self._by_operator.get(route.operator, [])
        if route.style is Style.KERNEL:
            members = [member for member in members if member[1].is_precondition]
        else:
            members = members + self._by_operator.get(EVERY_OPERATOR.name, [])
        try:
            binder = _binder(route)
            for rule, guard in members:
                if "/" in rule.name:
                    _tell_if_unfit(rule, guard, route.operator)
                if (handler := handlers.for_operator(rule, guard, binder)) is not None:
                    found[rule, guard] = handler
            return Hook([], binder.select((MUTATED,)))
        except Exception as error:  # a schema that we cannot read must not stop the call
            if is_interruption(error) or isinstance(error, RecursionError):
                raise
            containment.bugs.setdefault(route.path, repr(error))
            containment.afterwards(partial(logger.error, "%s cannot be guarded", route.path, exc_info=error))
            return Hook([])


def _tell_if_unfit(rule: Rule, guard: Guard, operator: str) -> None:
    """For a precondition that was registered before its operator."""
    try:
        for target in guard.targets:
            if isinstance(target, Operator) and target.name == operator:
                handlers.require_fit(guard, target, schemas.schemas_of(operator))
    except handlers.UnfitCheckError as error:
        if rule.name not in containment.bugs:
            containment.bugs[rule.name] = str(error)
            containment.afterwards(
                partial(logger.error, "a precondition of %s is not applied: %s", rule.name, str(error))
            )


@dynamo.skipped_with_callees
def _notice_operator(args: tuple[Any, ...], kwargs: dict[str, Any], made: Any) -> None:
    if made and callable(made[0]) and args:
        _ops.add(routes.ops_route(args[0], args[1] if len(args) > 1 else None, made[0]))
        if _active is not None:
            _active.catch_up()


def activate(plan: Plan | None) -> None:
    """Make exactly this plan's hooks and kernels active."""
    global _active
    _active = None
    kernels = plan.kernels() if plan else []
    _active = plan
    _hooks.activate(plan.hooks if plan else None)
    if plan is not None:
        plan.look_for_operators()
    dispatcher.activate(kernels)
