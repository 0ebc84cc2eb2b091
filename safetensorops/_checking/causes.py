"""Noting the user's present line, to be named later as the cause of a finding. Safe calls do this, so it is quick."""

from __future__ import annotations

import weakref
from types import CodeType

from safetensorops._findings import places
from safetensorops._hooks import AddressSet, frame_outside

Moment = tuple[CodeType | None, int]
"""Code and an instruction in it, which cost far less to note than a line does."""

_library_code, _user_code = AddressSet(), set[int]()
_watchers: dict[int, weakref.ref[CodeType]] = {}


def now() -> Moment:
    while (frame := frame_outside(_library_code)) is not None:
        code = frame.f_code
        if id(code) in _user_code:
            return code, frame.f_lasti
        _remember(code, places.is_users(frame))
        del frame  # it may be this function's own, which would make a cycle
    return None, 0


def here() -> str | None:
    """The same as "file:line"."""
    return places.spell(*now())


def _remember(code: CodeType, is_users: bool) -> None:
    address, known = id(code), _user_code if is_users else _library_code

    def forget(_: object) -> None:
        known.discard(address)
        _watchers.pop(address, None)

    _watchers[address] = weakref.ref(code, forget)
    known.add(address)
