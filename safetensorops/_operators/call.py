"""One call of an operator, by whichever route it came."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real
from safetensorops._findings.interruptions import is_interruption
from safetensorops._operators import collectives, corrections
from safetensorops._operators.routes import Route, Style
from safetensorops._operators.schemas import Role, Schema

Slot = int | slice | str | tuple[str, int]
"""Where an argument was given: at a position, as all positions from one on, by keyword, or as an item of a keyword."""

TWINS = {"self": "input", "input": "self"}
"""Either names the other in a schema that has only one."""


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among some arguments, those inside lists and tuples included."""
    found = []
    for value in values:
        if value is None:  # isinstance is slow to say that something is no tensor
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif (
            isinstance(value, (list, tuple)) and value and not (type(value) is list and type(value[0]) in (int, float))
        ):
            found += tensors_in(value)
    return found


@dataclass(slots=True, eq=False)
class Call:
    route: Route
    schema: Schema
    arguments: dict[str, Any]
    """By the schema's names and in its order, with defaults filled in. Integers are ints, and lists of them tuples."""
    slots: dict[str, Slot]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_described_by_metadata: bool
    """False if a tensor stood for a number."""
    has_plain_integers: bool
    """False if one is symbolic, or is a tensor that could not be read."""

    @property
    def operator(self) -> str:
        return self.schema.operator

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name if name in self.arguments else TWINS.get(name, name)]

    def tensors(self, *roles: Role) -> list[Tensor]:
        """The tensors that the schema gives one of these roles, whatever this call does with them; or else all."""
        if not roles:
            return tensors_in(map(self.arguments.__getitem__, self.schema.operands))
        parameters = self.schema.parameters
        return tensors_in(self.arguments[each.name] for each in parameters if not each.roles.isdisjoint(roles))

    @property
    def outs(self) -> list[Tensor]:
        return self.tensors(Role.OUT)

    @property
    def inputs(self) -> list[Tensor]:
        """All tensors but those given as `out`."""
        return tensors_in(self.arguments[each.name] for each in self.schema.parameters if Role.OUT not in each.roles)

    @property
    def reads(self) -> list[Tensor]:
        """The tensors whose data the call is sure to read, if only in part. In doubt, one is left out."""
        condition = corrections.READS_IF.get(self.operator)
        if self._is_idle():
            return []
        if self.operator in corrections.READS_ONLY:
            return corrections.READS_ONLY[self.operator](self.arguments)
        if condition is not None and not condition(self.arguments):
            return tensors_in([self.arguments.get("index")])
        is_updated = self.operator not in corrections.OVERWRITES or not self._writes_in_place()
        return self.tensors(Role.READ) + (self._in_place_operands() if is_updated else [])

    @property
    def writes(self) -> list[Tensor]:
        """Those that it is sure to write. For a basic index, it is the view that the index selects."""
        if self._is_idle() or not self._writes_in_place():
            return self.outs
        if self.operator == "aten::__setitem__" and not self.is_selective:
            return _selected(self["self"], self["index"])
        if self.operator in corrections.WRITES_ONLY:
            return corrections.WRITES_ONLY[self.operator](self.arguments)
        return self.outs + self._in_place_operands()

    @property
    def is_selective(self) -> bool:
        """Whether an index or a mask picks the elements that it touches, so that which they are is not known."""
        if self.operator in ("aten::__getitem__", "aten::__setitem__"):
            return not (corrections.is_basic(self["index"]) and corrections.is_plain_index(self["index"]))
        return not self.arguments.keys().isdisjoint(("index", "indices", "mask", "condition"))

    def replacing(self, /, **replacements: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of the same call with other values for some names."""
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in replacements.items():
            name = name if name in self.arguments else TWINS.get(name, name)
            slot = self.slots.get(name, name)
            if self.route.style is Style.COLLECTIVE:
                given = args[slot] if isinstance(slot, int) else kwargs.get(str(slot))
                value = collectives.as_the_method_took(self.operator, name, given, value)
            if isinstance(slot, tuple):
                kwargs[slot[0]] = (*kwargs[slot[0]][: slot[1]], value, *kwargs[slot[0]][slot[1] + 1 :])
            elif isinstance(slot, str):
                kwargs[slot] = value
            elif isinstance(slot, slice):
                args[slot] = [value]
            else:
                args[slot] = value
        return tuple(args), kwargs

    def _in_place_operands(self) -> list[Tensor]:
        written = (each for each in self.schema.parameters if Role.WRITTEN in each.roles and Role.OUT not in each.roles)
        return tensors_in(self.arguments[each.name] for each in written)

    def _writes_in_place(self) -> bool:
        condition = corrections.WRITES_IF.get(self.operator)
        return condition is None or condition(self.arguments)

    def _is_idle(self) -> bool:
        """With a fake or meta operand no kernel runs, and with an empty one there may be nothing to do."""
        single = [
            self.arguments[each.name] for each in self.schema.parameters if each.roles and Role.OUT not in each.roles
        ]
        if not all(map(is_real, tensors_in(single))):
            return True
        indices = self.arguments.get("index")
        single += indices if isinstance(indices, tuple) else ()  # the members of any other list are treated one by one
        is_aten = self.operator.startswith("aten::")
        return is_aten and any(isinstance(value, Tensor) and not value.numel() for value in single)


def _selected(tensor: Tensor, index: Any) -> list[Tensor]:
    try:
        with no_modes_no_grad():
            return [tensor[index]]
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        if is_interruption(error):
            raise
        # Either its storage cannot hold the view, or torch is about to raise the same.
        return [tensor] if isinstance(error, RuntimeError) else []
