"""Which of a call's arguments a check asks for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from safetensorops._operators.call import TWINS
from safetensorops._operators.schemas import Schema

_FLOATS = ("float", "number", "complex", "List[float]", "List[number]", "Any")


class Parameters:
    """Those of an operator's check. One that has a default may be absent from a schema."""

    def __init__(self, check: Callable[..., Any]) -> None:
        parameters = inspect.signature(check).parameters.values()
        self.extras = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self.names = [each.name for each in named]
        self.required = [each.name for each in named if each.default is each.empty]
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def lacking_in(self, schema: Schema, names: list[str] | None = None) -> list[str]:
        present = {parameter.name for parameter in schema.parameters}.union(name for name, _ in schema.implied)
        wanted = self.required if names is None else names
        return [name for name in wanted if name not in present and TWINS.get(name) not in present]

    def may_see_floats(self, schema: Schema) -> bool:
        seen = (each for each in schema.parameters if self.takes_all or each.name in self.names)
        return any(each.type in _FLOATS for each in seen)

    def pick(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        picked = dict(arguments) if self.takes_all else {}
        for name in self.names:
            if name in arguments:
                picked[name] = arguments[name]
            elif (twin := TWINS.get(name, name)) in arguments:
                picked.pop(twin, None)
                picked[name] = arguments[twin]
        return picked
