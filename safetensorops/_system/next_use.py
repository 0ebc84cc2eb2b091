"""What a program is about to do with the array that a call returns, as far as its next instructions show."""

from __future__ import annotations

import dis
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

_NAMES = ("FAST", "NAME", "GLOBAL", "DEREF", "ATTR")
_STORES = tuple(f"STORE_{kind}" for kind in _NAMES)
_LOADS = tuple(f"LOAD_{kind}" for kind in _NAMES)
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_SUBSCRIPTS = {"BINARY_SUBSCR": 1, "STORE_SUBSCR": 1, "BINARY_SLICE": 2, "STORE_SLICE": 2}
"""With the number of values that make up the subscript."""
_WRITING_METHODS = ("fill", "put", "sort")
_COLLECTING_METHODS = ("append", "appendleft", "put", "put_nowait")
_WAITS = ("synchronize", "query")


class NextUse(NamedTuple):
    follows_wait: bool = False
    """The array is put aside, and not looked at before something has been synchronised."""
    is_put_aside: bool = False
    """It goes into a container or an attribute, so that whether a wait comes before its use cannot be told."""
    is_written: bool = False
    is_part: bool = False
    """It is subscripted."""
    is_prefix: bool = False
    """The subscript is a slice from the beginning."""


@lru_cache(maxsize=1024)
def next_use(code: CodeType, offset: int) -> NextUse:
    """The use of the result of the call at an offset. All fields are false where nothing can be told."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    at = max((index for index, step in enumerate(steps) if step.offset <= offset), default=0)
    at += 2 if steps[at].opname == "PRECALL" else 1
    if _is_collected(steps, at):
        return NextUse(is_put_aside=True)
    if (stored := _store(steps, at)) is None:
        return _use(steps[at:], 0, code)
    name = _names(steps[stored])[0]
    for index, step in enumerate(steps[stored:], stored):
        loaded = _names(step)[1:] if index == stored else _names(step) if step.opname.startswith(_LOADS) else ()
        if name in loaded:
            return _use(steps[index + 1 :], len(loaded) - 1 - loaded.index(name), code)
        if step.opname in _ATTRIBUTES and step.argval in _WAITS:
            return NextUse(follows_wait=True)
    return NextUse(is_put_aside=True)


def _is_collected(steps: list[dis.Instruction], at: int) -> bool:
    """As in a comprehension, or in `arrays.append(...)`."""
    if steps[at].opname in ("LIST_APPEND", "MAP_ADD"):
        return True
    call = [step for step in steps[at : at + 4] if step.opname != "PRECALL"]
    if not (call[0].opname in ("CALL", "CALL_METHOD") and call[0].arg == 1 and call[1].opname == "POP_TOP"):
        return False
    statement = takewhile(lambda step: not step.opname.startswith(("POP_", "STORE_")), reversed(steps[:at]))
    return any(step.opname in _ATTRIBUTES and step.argval in _COLLECTING_METHODS for step in statement)


def _store(steps: list[dis.Instruction], at: int) -> int | None:
    """The index of the instruction that gives the result a name, as in `array = ...` or `self.array = ...`."""
    if steps[at].opname.startswith(_STORES) and steps[at].opname != "STORE_ATTR":
        return at
    return at + 1 if [step.opname for step in steps[at + 1 : at + 2]] == ["STORE_ATTR"] else None


def _names(step: dis.Instruction) -> tuple[object, ...]:
    """From Python 3.13 on, one instruction may name two variables."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _use(steps: list[dis.Instruction], above: int, code: CodeType) -> NextUse:
    """Follow the stack, on which `above` values lie over the array, to the instruction that takes it."""
    first = steps[0].argval if steps[0].opname == "LOAD_CONST" else 0
    is_prefix = not above and (first.start if isinstance(first, slice) else first) is None
    for step in steps:
        name = "BINARY_SUBSCR" if step.opname == "BINARY_OP" and step.argrepr == "[]" else step.opname
        if name in _ATTRIBUTES and not above:
            return NextUse(is_written=step.argval in _WRITING_METHODS)
        if name in _SUBSCRIPTS and above == _SUBSCRIPTS[name]:
            return NextUse(is_written=name.startswith("STORE"), is_part=True, is_prefix=is_prefix)
        if name == "STORE_SUBSCR" and above == 2:  # it is the value, as in `arrays[key] = ...`
            return NextUse(is_put_aside=True)
        above += dis.stack_effect(step.opcode, step.arg)
        if above <= 0:
            break
    return NextUse(is_written="copyto" in code.co_names)
