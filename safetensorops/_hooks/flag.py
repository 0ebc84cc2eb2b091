"""A boolean that Python sets and triggers read."""

from __future__ import annotations

from safetensorops._hooks.core import AddressSet
from safetensorops._hooks.triggers import nonempty


class Flag:
    def __init__(self) -> None:
        self._members = AddressSet()
        self.when_set = nonempty(self._members)

    def __bool__(self) -> bool:
        return bool(self._members)

    def set(self, is_set: bool) -> None:
        (self._members.add if is_set else self._members.discard)(id(self))
