"""Operators' schemas, with what they say of reads and writes, as corrected by `corrections`."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any, NamedTuple

from safetensorops._compat import private
from safetensorops._operators import corrections

_schemas_for = private.needed("torch._C._jit_get_schemas_for_operator")
_parse = private.needed("torch._C.parse_schema")
_is_in_dispatcher = private.optional("torch._C._dispatch_has_kernel", lambda name: True)

REQUIRED: Any = object()


class Role(Enum):
    """What an operator may do with an argument."""

    READ = auto()
    """Read its data, and not write it."""
    WRITTEN = auto()
    """Write its data."""
    OUT = auto()
    """Write a result to it, resizing it if need be. It is WRITTEN too."""
    MUTATED = auto()
    """Change its data or its geometry."""

    # Enum's own is Python, and a set on 3.14 replaces a TypeError that a signal handler raises in it.
    __hash__ = object.__hash__


class Parameter(NamedTuple):
    name: str
    type: str
    """As torch spells it, less any Optional[] round it: "Tensor", "List[int]", "number", "ScalarType"."""
    is_optional: bool
    length: int | None
    """The 2 of `int[2]`."""
    default: Any
    is_keyword_only: bool
    roles: frozenset[Role]


class Schema(NamedTuple):
    operator: str
    """Such as "aten::add"."""
    overload: str
    parameters: tuple[Parameter, ...]
    operands: tuple[str, ...]
    """The names of those that may hold tensors."""
    implied: tuple[tuple[str, Any], ...] = ()
    """Arguments that a binding supplies itself, as `float()` does the dtype."""

    def __str__(self) -> str:
        return f"{self.operator}.{self.overload}" if self.overload else self.operator

    def having(self, role: Role) -> list[str]:
        return [parameter.name for parameter in self.parameters if role in parameter.roles]


def why_no_schemas() -> str | None:
    return private.lacking("torch._C._jit_get_schemas_for_operator", "torch._C.parse_schema")


_ALSO_METHODS = ("aten::size", "aten::stride")  # whose overloads without a dimension only TorchScript declares


def schemas_of(operator: str, overload: str | None = None) -> list[Schema]:
    """Those that are defined by now. TorchScript's own overloads, which are for numbers and lists, are left out."""
    return [
        _convert(found)
        for found in _schemas_for(operator)
        if overload in (None, found.overload_name)
        and (
            operator in _ALSO_METHODS
            or _is_in_dispatcher(f"{operator}.{found.overload_name}" if found.overload_name else operator)
        )
    ]


def is_defined(operator: str) -> bool:
    return bool(_schemas_for(operator))


def parse(text: str, **implied: Any) -> Schema:
    return _convert(_parse(text))._replace(implied=tuple(implied.items()))


def _convert(schema: Any) -> Schema:
    arguments, returns = schema.arguments, schema.returns
    is_sized_only = _reads_no_data(schema.name, arguments, returns)
    parameters = []
    for argument in arguments:
        kind = str(getattr(argument, "real_type", argument.type)).replace("SymInt", "int")
        is_optional = kind.startswith("Optional[")
        default = argument.default_value if argument.has_default_value() else REQUIRED
        parameters.append(
            Parameter(
                argument.name,
                kind[len("Optional[") : -1] if is_optional else kind,
                is_optional,
                argument.N,
                tuple(default) if isinstance(default, list) else default,
                argument.kwarg_only,
                _roles(schema.name, argument, is_sized_only) if "Tensor" in kind or kind == "Any" else frozenset(),
            )
        )
    operands = tuple(each.name for each in parameters if "Tensor" in each.type or each.type == "Any")
    return Schema(schema.name, schema.overload_name, tuple(parameters), operands)


def _is_mutated(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _reads_no_data(operator: str, arguments: list[Any], returns: list[Any]) -> bool:
    """Views, factories that take a tensor as their model, and questions about metadata."""
    if operator in corrections.READS_IF or operator in corrections.READS_AFTER_ALL:
        return False
    if operator in corrections.READS_NOTHING or operator.startswith("prim::"):
        return True
    is_view = any(each.alias_info is not None and not _is_mutated(each) for each in (*arguments, *returns))
    if not operator.startswith("aten::") or (is_view and any(map(_is_mutated, arguments))):
        return is_view and not any(map(_is_mutated, arguments))
    is_factory = re.search(r"::_?new_|_like$", operator) is not None
    is_question = bool(returns) and not any("Tensor" in str(each.type) for each in returns)
    return is_view or is_factory or is_question


def _roles(operator: str, argument: Any, is_sized_only: bool) -> frozenset[Role]:
    if _is_mutated(argument) and argument.kwarg_only and operator.startswith("aten::"):
        return frozenset((Role.OUT, Role.WRITTEN, Role.MUTATED))
    if _is_mutated(argument):
        return frozenset((Role.MUTATED,) if is_sized_only else (Role.WRITTEN, Role.MUTATED))
    if argument.name in corrections.ALSO_WRITTEN.get(operator, ()):
        return frozenset((Role.WRITTEN,))
    is_model = argument.name in corrections.MODELS.get(operator, ())
    return frozenset(() if is_sized_only or is_model else (Role.READ,))
