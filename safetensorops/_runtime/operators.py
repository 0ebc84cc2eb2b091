"""The routes to operators that this process has so far."""

from __future__ import annotations

from functools import cache
from typing import Any

from safetensorops._operators import routes, schemas
from safetensorops._operators.routes import Route

ops_routes: list[Route] = []
"""Those through `torch.ops`. They appear as the program asks for operators, so the list only grows."""

_known: dict[int, Route] = {}
_objects = routes.OperatorObjects()


@cache
def python_routes() -> list[Route]:
    found = () if schemas.why_no_schemas() else routes.python_routes()
    return list({id(route.native): route for route in found}.values())


def look_for_ops() -> None:
    """For those that were made while the guards were off."""
    for route in _objects.routes_if_changed():
        _add(route)


def note_made(args: tuple[Any, ...], made: Any) -> None:
    """Given the arguments and the result of one of the functions that make them."""
    if not (made and routes.is_hookable(made[0]) and args):
        return
    if isinstance(args[0], str):
        _add(routes.ops_route(args[0], args[1] if len(args) > 1 else None, made[0]))
    elif replaced := next(filter(None, (_known.get(id(each)) for each in args)), None):
        _add(replaced._replace(native=made[0]))


def _add(route: Route) -> None:
    if id(route.native) not in _known:
        ops_routes.append(route)
        _known[id(route.native)] = route
