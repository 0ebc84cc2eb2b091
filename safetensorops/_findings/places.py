"""Finding the user's own lines on the stack."""

from __future__ import annotations

import os
import re
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from safetensorops._findings import Frame

STACK_DEPTH = 16

_NOT_THE_USER = {"safetensorops", "torch", "functorch", "numpy", "typing_extensions", "wrapt"}
_PASSING_ON = ("__torch_function__", "__torch_dispatch__")
_GENERATED = r"^<eval_with_key>|_autograd[/\\]\w+\.py:codegen\("  # the code of FX graphs, and of AOTAutograd's wrappers
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_CONSOLE_SCRIPTS = os.path.join(sys.prefix, "Scripts" if os.name == "nt" else "bin", "")
_INSTALLED = r"[/\\](?:site|dist)-packages[/\\]"


class Origin(NamedTuple):
    """The frames that answer for the present call."""

    place: FrameType
    """The innermost outside torch, NumPy and the standard library."""
    caller: FrameType | None
    """The innermost outside installed packages too, if that is another one."""


@lru_cache(maxsize=4096)
def _is_users_module(module: object, file: str) -> bool:
    if re.search(_GENERATED, file):
        return False
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's module may share a standard one's name
        return not file.startswith((_STANDARD_LIBRARY, "<frozen "))
    return package not in _NOT_THE_USER


def is_users(frame: FrameType) -> bool:
    code = frame.f_code
    # A mode or subclass that passes a call on is not where the call was made.
    return _is_users_module(frame.f_globals.get("__name__"), code.co_filename) and code.co_name not in _PASSING_ON


@lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    return re.search(_INSTALLED, file) is not None or file.startswith(_CONSOLE_SCRIPTS)


def _is_programs_own(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith("<"):  # typed in, or else generated, as by torch.fx and dataclasses
        return frame.f_globals.get("__name__") == "__main__"
    return not is_installed(file)


def _users_from(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame


def user_frame() -> FrameType | None:
    return _users_from(sys._getframe(1))


def origin() -> Origin | None:
    """None in a thread that runs no code of the user's, such as a device's autograd thread."""
    place = caller = user_frame()
    while caller is not None and not _is_programs_own(caller):
        caller = _users_from(caller.f_back)
    return place and Origin(place, None if caller is place else caller)


def stack_of(origin: Origin) -> tuple[Frame, ...]:
    """The user's innermost frames, the place last. The caller is among them however far out it lies."""
    frames: list[FrameType] = []
    frame: FrameType | None = origin.place
    while frame is not None and len(frames) < STACK_DEPTH:
        frames.append(frame)
        frame = _users_from(frame.f_back)
    if origin.caller is not None and origin.caller not in frames:
        frames[-1] = origin.caller
    return tuple(map(describe, reversed(frames)))


def describe(frame: FrameType) -> Frame:
    code = frame.f_code
    return Frame(name_of(code.co_filename), frame.f_lineno or code.co_firstlineno, code.co_name)


def is_in_graph(runners: tuple[str, ...]) -> bool:
    """Whether the present call comes from the code of a graph, or from a module whose name starts as a runner's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        module = str(frame.f_globals.get("__name__"))
        if re.search(_GENERATED, frame.f_code.co_filename) or module.startswith(runners):
            return True
        frame = frame.f_back
    return False


def format_location(code: CodeType | None, instruction: int) -> str | None:
    """The place of an instruction, as "file:line"."""
    if code is None:
        return None
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return f"{name_of(code.co_filename)}:{line or code.co_firstlineno}"


def name_of(file: str) -> str:
    """The file itself, or "Cell In[3]" for the made-up file of a notebook's cell."""
    if "IPython" not in sys.modules:
        return file
    shell: Any = getattr(sys.modules["IPython"], "get_ipython", lambda: None)()
    format_name = getattr(getattr(shell, "compile", None), "format_code_name", None)
    label = format_name and format_name(file)
    return " ".join(label) if label else file
