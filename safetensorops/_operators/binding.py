"""Matching the arguments of a call to the parameters of one of its operator's schemas, as torch does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat.tensors import SYMBOLIC_TYPES
from safetensorops._operators import bindings, collectives
from safetensorops._operators.call import TWINS, Call, Slot
from safetensorops._operators.integers import as_integer
from safetensorops._operators.routes import Route, Style
from safetensorops._operators.schemas import REQUIRED, Parameter, Role, Schema
from safetensorops._operators.selectors import ANY_ARGUMENT, EVERYTHING, Argument, Selector

_NO, _CONVERTED, _EXACT = range(3)
_FACTORS = ("beta", "alpha", "value")
_SEQUENCES = (tuple, list)


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0


def _as_number(value: Any) -> int:
    if isinstance(value, (Number, *SYMBOLIC_TYPES)) or _is_numpy_scalar(value):
        return _EXACT
    return _CONVERTED if isinstance(value, Tensor) and value.dim() <= 1 else _NO


def _as_int(value: Any) -> int:
    if isinstance(value, (bool, Tensor, torch.dtype, torch.layout, torch.memory_format)):
        return _CONVERTED
    if isinstance(value, torch.SymInt):  # which has no __index__ in torch 2.0
        return _EXACT
    return _EXACT if hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0 else _NO


def _as_tensor(value: Any) -> int:
    return _EXACT if isinstance(value, Tensor) else _CONVERTED if value is None or _as_number(value) else _NO


def _as(*kinds: type) -> Callable[[Any], int]:
    """`torch.ops` also takes the number of a dtype, a layout or a memory format."""
    return lambda value: _EXACT if isinstance(value, kinds) else _CONVERTED if type(value) in (int, bool) else _NO


_FITS: dict[str, Callable[[Any], int]] = {
    "Tensor": _as_tensor,
    "Optional[Tensor]": lambda value: _EXACT if value is None else _as_tensor(value),
    "int": _as_int,
    **dict.fromkeys(("number", "float", "complex"), _as_number),
    "bool": lambda value: _EXACT if isinstance(value, bool) else min(_as_number(value), _CONVERTED),
    "str": lambda value: _EXACT if isinstance(value, str) else _CONVERTED if value is None or value is ... else _NO,
    "ScalarType": _as(torch.dtype, type),
    "Device": _as(torch.device, str, torch.SymInt),
    "Layout": _as(torch.layout),
    "MemoryFormat": _as(torch.memory_format),
    "Generator": _as(torch.Generator),
    "Storage": _as(torch.UntypedStorage, torch.TypedStorage),
}


def _fit(kind: str, value: Any) -> int:
    if not kind.startswith("List["):
        return _FITS[kind](value) if kind in _FITS else _EXACT
    if not isinstance(value, _SEQUENCES):
        return _NO
    return _fit(kind[len("List[") : -1], value[0]) if value else _EXACT


def _fit_parameter(parameter: Parameter, value: Any) -> int:
    if value is None and parameter.is_optional:
        return _EXACT
    if parameter.type in ("List[int]", "List[str]") and not isinstance(value, _SEQUENCES):  # one may stand for all
        return min(_fit(parameter.type[len("List[") : -1], value), _EXACT if parameter.length else _CONVERTED)
    return _fit(parameter.type, value)


class _Signature:
    """One schema, as one route spells it."""

    def __init__(self, schema: Schema, style: Style) -> None:
        self.schema, self.is_python = schema, style in (Style.FUNCTION, Style.METHOD)
        self.takes_anything = style is Style.COLLECTIVE
        self.start = int(style is Style.KERNEL)
        self.parameters = {parameter.name: parameter for parameter in schema.parameters}
        self.outs = schema.having(Role.OUT) if self.is_python else []
        self.positional = [parameter.name for parameter in schema.parameters if not parameter.is_keyword_only]
        if style is Style.METHOD and "self" in self.positional:  # which is not first in `where`
            self.positional.sort(key=lambda name: name != "self")
        after_self = [self.parameters[name].type for name in self.positional[style is Style.METHOD :]]
        self.has_varargs = self.is_python and after_self == ["List[int]"]
        self.factors = [
            name for name in _FACTORS if self.is_python and name in self.parameters.keys() - self.positional
        ]
        aliases = bindings.KEYWORDS if self.is_python else collectives.KEYWORDS if self.takes_anything else {}
        self.keywords = {alias: name for name in self.parameters for alias in aliases.get(name, ())}
        self.keywords |= {name: name for name in self.parameters if name not in self.outs}

    def places_of(self, name: str) -> tuple[Iterable[int], Iterable[str]]:
        first = self.start + self.positional.index(name) if name in self.positional else None
        is_spread = self.has_varargs and name == self.positional[-1]
        shift = len(self.factors) if Role.READ in self.parameters[name].roles else 0
        positions = () if first is None else range(first, 64 if is_spread else first + 1 + shift)
        keywords = ["out"] if name in self.outs else [alias for alias, to in self.keywords.items() if to == name]
        return positions, keywords

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, dict[str, Any], dict[str, Slot]]:
        """How well the call fits; and the arguments by name, and where each came from."""
        given, count = args[self.start :], len(self.positional)
        slots: dict[str, Slot] = dict(zip(self.positional, range(self.start, len(args)), strict=False))
        arguments = dict(zip(self.positional, given, strict=False))
        if self.has_varargs and len(given) >= count and not isinstance(given[count - 1], _SEQUENCES):
            arguments[self.positional[-1]], slots[self.positional[-1]] = given[count - 1 :], slice(count - 1, None)
        elif len(given) > count and not self.takes_anything:
            return _NO, arguments, slots
        fit = _EXACT
        for keyword, value in kwargs.items():
            if (name := self.keywords.get(keyword)) is not None and name not in arguments:
                arguments[name], slots[name] = value, keyword
            elif keyword == "out" and self.is_python and value is not None:
                if not self._spread_out(value, arguments, slots):
                    return _NO, arguments, slots
            elif self.takes_anything or (self.is_python and keyword in bindings.EXTRA_KEYWORDS):
                arguments.setdefault(keyword, value)
            else:
                return _NO, arguments, slots
        for name, parameter in self.parameters.items():
            if name in slots:
                fit = min(fit, _fit_parameter(parameter, arguments[name]))
            elif parameter.default is not REQUIRED:
                arguments[name] = parameter.default
            else:
                arguments[name], fit = None, min(fit, _CONVERTED if parameter.is_optional else _NO)
            if not fit:
                break
        return fit, arguments, slots

    def _spread_out(self, out: Any, arguments: dict[str, Any], slots: dict[str, Slot]) -> bool:
        if len(self.outs) == 1:
            arguments[self.outs[0]], slots[self.outs[0]] = out, "out"
            return True
        if not isinstance(out, _SEQUENCES) or len(out) != len(self.outs):
            return False
        arguments.update(zip(self.outs, out, strict=True))
        slots.update((name, ("out", index)) for index, name in enumerate(self.outs))
        return True

    def match_deprecated(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, dict[str, Any], Any]:
        """Python still takes `addmm(beta, input, alpha, mat1, mat2)` and its like."""
        numbers = [index for index, value in enumerate(args) if not isinstance(value, Tensor)]
        if not 0 < len(numbers) <= len(self.factors):
            return _NO, {}, {}
        others = [index for index in range(len(args)) if index not in numbers]
        named = {name: args[index] for name, index in zip(self.factors, numbers, strict=False)}
        fit, arguments, slots = self.match(tuple(args[index] for index in others), kwargs | named)
        slots = {name: others[slot] if isinstance(slot, int) else slot for name, slot in slots.items()}
        return fit, arguments, slots | dict(zip(self.factors, numbers, strict=False))


_MOST_SHORTCUTS = 64
_PLAIN = {Tensor, torch.nn.Parameter, int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format}


def _plain_spelling(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """The keywords and the types of the arguments, if those alone decide how the call is bound."""
    kinds: list[object] = [*kwargs]
    for value in (*args, *kwargs.values()):
        kind: object = type(value)
        if kind in _SEQUENCES or kind is torch.Size:
            kind = frozenset(map(type, value))
            if len(kind) > 1 or not kind <= _PLAIN:
                return None
        elif kind not in _PLAIN:
            return None
        kinds.append(kind)
    return tuple(kinds)


class _Shortcut:
    """Binds calls that are spelled as one that has been bound. A signature that is new each time pays for this."""

    def __init__(self, call: Call) -> None:
        self._route, self._overload, self._slots = call.route, call.schema, call.slots
        self._defaults = {name: None if name in call.slots else value for name, value in call.arguments.items()}
        lists = (each for each in call.schema.parameters if each.type == "List[int]" and each.name in call.slots)
        self._lengths = [(each.name, each.length or 1) for each in lists if call.arguments[each.name] is not None]

    @staticmethod
    def suits(call: Call) -> bool:
        takes_all = len(call.slots) == len(call.args) + len(call.kwargs) - (call.route.style is Style.KERNEL)
        is_simple = takes_all and all(type(slot) in (int, str) for slot in call.slots.values())
        return is_simple and call.is_described_by_metadata and call.has_plain_integers

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        arguments = self._defaults.copy()
        for name, slot in self._slots.items():
            arguments[name] = args[slot] if type(slot) is int else kwargs[slot]  # type: ignore[index]
        for name, length in self._lengths:
            value = arguments[name]
            arguments[name] = tuple(value) if isinstance(value, _SEQUENCES) else (value,) * length
        return Call(self._route, self._overload, arguments, self._slots, args, kwargs, True, True)


class Binder:
    """For one route."""

    def __init__(self, route: Route) -> None:
        self.route, self.schemas = route, route.schemas()
        self._signatures = [_Signature(schema, route.style) for schema in self.schemas]
        self._shortcuts: dict[object, _Shortcut] = {}

    def select(self, arguments: tuple[Argument, ...]) -> Selector:
        """Where these may be found in a call of any overload; or of one, for a name such as "Tensor.repeats"."""
        if ANY_ARGUMENT in arguments:
            return EVERYTHING
        positions, keywords = set[int](), set[str]()
        for signature in self._signatures:
            for name, parameter in signature.parameters.items():
                is_named = name in arguments or (
                    TWINS.get(name) in arguments and TWINS[name] not in signature.parameters
                )
                if (
                    is_named
                    or f"{signature.schema.overload}.{name}" in arguments
                    or not parameter.roles.isdisjoint(arguments)
                ):
                    its_positions, its_keywords = signature.places_of(name)
                    positions.update(its_positions)
                    keywords.update(its_keywords)
        return Selector.of(positions, keywords)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """None if the call fits no overload."""
        if (spelling := _plain_spelling(args[self.route.style is Style.KERNEL :], kwargs)) is None:
            return self._search(args, kwargs)
        if (shortcut := self._shortcuts.get(spelling)) is not None:
            return shortcut.bind(args, kwargs)
        call = self._search(args, kwargs)
        if call is not None and _Shortcut.suits(call) and len(self._shortcuts) < _MOST_SHORTCUTS:
            self._shortcuts[spelling] = _Shortcut(call)
        return call

    def _search(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        best: Any = None
        for match in (_Signature.match, _Signature.match_deprecated):
            for signature in self._signatures:
                fit, arguments, slots = match(signature, args, kwargs)
                if fit == _EXACT:
                    return self._call(signature, arguments, slots, args, kwargs)
                if fit and best is None:
                    best = signature, arguments, slots
        return None if best is None else self._call(best[0], best[1], best[2], args, kwargs)

    def _call(
        self,
        signature: _Signature,
        given: dict[str, Any],
        slots: dict[str, Slot],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Call:
        arguments, is_described = {}, True
        for name, parameter in signature.parameters.items():
            value = arguments[name] = given.pop(name)
            if parameter.type == "List[int]" and name in slots and value is not None:
                items = value if isinstance(value, _SEQUENCES) else [value] * (parameter.length or 1)
                arguments[name] = tuple(map(_normalised, items))
                is_described = is_described and not any(isinstance(item, Tensor) for item in items)
            elif parameter.type in ("int", "number", "float", "bool") and value is not None:
                arguments[name] = _normalised(value) if parameter.type == "int" else _plain_number(value)
                is_described = is_described and not isinstance(value, Tensor)
        arguments.update(signature.schema.implied)
        if self.route.style is Style.COLLECTIVE:
            collectives.translate_method_call(self.route.operator, arguments, (*args, *kwargs.values()))
        if "process_group" in arguments and self.route.operator.startswith("c10d::"):
            collectives.unbox(arguments)
        integers = (arguments[each.name] for each in signature.parameters.values() if each.type in ("int", "List[int]"))
        numbers = (item for value in integers for item in (value if isinstance(value, tuple) else [value]))
        is_plain = all(type(item) is int or item is None for item in numbers)
        return Call(self.route, signature.schema, arguments | given, slots, args, kwargs, is_described, is_plain)


def _normalised(value: Any) -> Any:
    """A symbol, or a tensor that cannot be read, stays as it is."""
    return value if type(value) is int or (number := as_integer(value)) is None else number


def _plain_number(value: Any) -> Any:
    return value.item() if _is_numpy_scalar(value) else value
