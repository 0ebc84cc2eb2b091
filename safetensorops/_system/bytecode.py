"""What the statement does that a frame is running. In doubt, each function answers as for a correct program."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

_CALLS = frozenset(("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW"))
_FILLERS = frozenset(("CACHE", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "PUSH_NULL", "NOP"))
_ATTRIBUTES = frozenset(("LOAD_METHOD", "LOAD_ATTR"))
_VARIABLES = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_FAST_HALF = r"(LOAD|STORE)_FAST"
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE")
_ITEM_OPCODES = [dis.opmap[name] for name in _ITEM_STORES if name in dis.opmap]

PLAIN_CALL = "()"
"""It ends a list of names whose last one is called itself, as in `make().fill_(1)`."""


def _running_offset(frame: FrameType) -> int:
    """A frame that has called Python stands at the end of its instruction's inline cache."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    while offset > 0 and dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return offset


def _running_opcodes(frame: FrameType) -> Iterator[str]:
    """The running instruction and those after it. This is far quicker than `dis`."""
    code = frame.f_code.co_code
    names = (dis.opname[code[offset]] for offset in range(_running_offset(frame), len(code), 2))
    return (name for name in names if name not in _FILLERS)


def drops_result(frame: FrameType) -> bool:
    """Whether it is making a call that is a statement of its own, with the arguments spelt out."""
    opcodes = _running_opcodes(frame)
    return next(opcodes, None) in _CALLS and next(opcodes, None) == "POP_TOP"


def assigns_item(frame: FrameType) -> bool:
    """Whether it is running `a[i] = b`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _ITEM_STORES


class _Step(NamedTuple):
    opname: str
    offset: int
    argument: object
    depth: int
    """Of the stack after it. Depths compare only within a stretch that has no branch."""
    is_jump_target: bool


@lru_cache(maxsize=16)
def _steps(code: CodeType) -> list[_Step]:
    steps, depth, is_target = [], 0, False
    for each in dis.get_instructions(code):
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        is_target |= each.is_jump_target
        if len(halves := re.findall(_FAST_HALF, each.opname)) == 2:  # from 3.13 on, two may be fused into one
            between = depth - (1 if halves[1] == "LOAD" else -1)
            steps.append(_Step(f"{halves[0]}_FAST", each.offset, each.argval[0], between, is_target))
            steps.append(_Step(f"{halves[1]}_FAST", each.offset, each.argval[1], depth, False))
            is_target = False
        elif each.opname not in _FILLERS:
            steps.append(_Step(each.opname, each.offset, each.argval, depth, is_target))
            is_target = False
    return steps


def _position(frame: FrameType) -> tuple[list[_Step], int]:
    steps, offset = _steps(frame.f_code), _running_offset(frame)
    return steps, next(index for index, step in enumerate(steps) if step.offset >= offset)


def _producer(steps: list[_Step], consumer: int, depth: int) -> int | None:
    """The last step before another that leaves the stack no deeper than this."""
    for index in reversed(range(consumer)):
        if steps[index + 1].is_jump_target:
            return None
        if steps[index].depth <= depth:
            return index
    return None


def _callee(steps: list[_Step], call: int) -> int | None:
    takes_one_slot = steps[call].opname.startswith("CALL_FUNCTION")
    return _producer(steps, call, steps[call].depth + (not takes_one_slot))


def _names_along(steps: list[_Step], index: int | None) -> list[object]:
    """For `a.b(x).c(y)`, they are c, b and a. The list ends at anything but a call, an attribute or a variable."""
    names, consumer = list[object](), ""
    while index is not None:
        step = steps[index]
        if step.opname in _CALLS:
            index = _callee(steps, index)
        elif step.opname in _ATTRIBUTES:
            names.append(step.argument)
            index -= 1
        else:
            is_called = consumer in _CALLS
            return [*names, step.argument, *[PLAIN_CALL] * is_called] if step.opname.startswith(_VARIABLES) else names
        consumer = step.opname
    return names


def names_called(frame: FrameType) -> list[object]:
    """The names that lead to the running call, or to the container of the running assignment, the last one first."""
    steps, index = _position(frame)
    if steps[index].opname in _ITEM_STORES:
        return _names_along(steps, _producer(steps, index, steps[index].depth + 2))
    return _names_along(steps, index)


def names_in_arguments(frame: FrameType) -> list[object]:
    """The attributes and variables that the arguments of the running call mention."""
    steps, index = _position(frame)
    start = _callee(steps, index) or index
    return [step.argument for step in steps[start + 1 : index] if step.opname.startswith((*_ATTRIBUTES, *_VARIABLES))]


def is_operand_idle(frame: FrameType, *, of_argument: bool) -> bool:
    """Whether the running call's receiver, or first argument, is a variable whose value cannot matter any more.

    It is neither read further down, nor an argument of the function, nor the variable of a loop. Or else a loop merely
    repeats the call, for its time.
    """
    steps, index = _position(frame)
    if (callee := _callee(steps, index)) is None:
        return True
    operand = steps[callee + 1 if of_argument else callee - 1]
    if not operand.opname.startswith(_VARIABLES) or (of_argument and steps[callee + 2].opname in _ATTRIBUTES):
        return operand.opname in _CALLS
    name, code = operand.argument, frame.f_code
    if _is_only_repeated(steps, index, name):
        return True
    is_read_later = any(step.opname.startswith(_VARIABLES) and name == step.argument for step in steps[index:])
    is_given = name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return not (is_read_later or is_given or name in _loop_variables(steps))


def _is_only_repeated(steps: list[_Step], call: int, name: object) -> bool:
    """Whether the call is inside a `for _ in ...` that has not set this variable."""
    for index in reversed(range(call)):
        step = steps[index]
        if step.opname.startswith("STORE_") and name == step.argument:
            return False
        if step.opname == "FOR_ITER" and isinstance(step.argument, int) and step.argument > steps[call].offset:
            return steps[index + 1].argument == "_"
    return False


def _loop_variables(steps: list[_Step]) -> Iterator[object]:
    is_binding = False
    for step in steps:
        is_binding = step.opname == "FOR_ITER" or (is_binding and step.opname.startswith(("STORE_", "UNPACK_")))
        if is_binding:
            yield step.argument


class Exchange(NamedTuple):
    """Assignments to items, of which the later ones store what was looked up before the first."""

    offsets: tuple[int, ...]
    is_one_statement: bool
    """If not, it is `kept = a[i]; a[i] = a[j]; a[j] = kept`."""


def exchange_in_progress(frame: FrameType) -> Exchange | None:
    """The one that the running assignment belongs to."""
    code = frame.f_code
    if not assigns_item(frame) or sum(map(code.co_code[::2].count, _ITEM_OPCODES)) < 2:
        return None
    return next((each for each in _exchanges(code) if frame.f_lasti in each.offsets), None)


@lru_cache(maxsize=16)
def _exchanges(code: CodeType) -> list[Exchange]:
    steps, found = _steps(code), list[Exchange]()
    for index, step in enumerate(steps):
        value = _producer(steps, index, step.depth + 1) if step.opname in _ITEM_STORES else None
        if value is None:
            continue
        if steps[value].opname in _ITEM_STORES and steps[value].depth > step.depth:
            continues = bool(found) and found[-1].offsets[-1] == steps[value].offset
            earlier = found.pop().offsets if continues else (steps[value].offset,)
            found.append(Exchange((*earlier, step.offset), True))
        elif (first := _store_since_kept(steps, index)) is not None:
            found.append(Exchange((steps[first].offset, step.offset), False))
    return found


def _store_since_kept(steps: list[_Step], store: int) -> int | None:
    """The assignment just before this one, if the statement before that has set the variable that this one stores."""
    depth = steps[store].depth
    first = _producer(steps, store, depth)
    if first is None or steps[first].opname not in _ITEM_STORES or not steps[first + 1].opname.startswith(_VARIABLES):
        return None
    kept = _producer(steps, first, depth)
    return first if kept is not None and steps[kept].argument == steps[first + 1].argument else None
