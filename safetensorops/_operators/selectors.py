"""Where the arguments of a name or a role are found in a call."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from typing_extensions import Self

from safetensorops._operators.schemas import Role

ANY_ARGUMENT = "*"

Argument = str | Role


class Selector(NamedTuple):
    """Where some arguments are found in the calls of one callable. Self is at position 0."""

    positions: int = 0
    """A bit for each. The 64th stands for all later ones too."""
    keywords: tuple[str, ...] | None = ()
    """None for all."""

    @classmethod
    def of(cls, positions: set[int], keywords: set[str]) -> Self:
        bits = sum({1 << min(position, 63) for position in positions})
        return cls(bits, tuple(map(sys.intern, sorted(keywords))))

    def pick(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        named = [value for name, value in kwargs.items() if self.keywords is None or name in self.keywords]
        return [value for position, value in enumerate(args) if self.positions >> min(position, 63) & 1] + named


NOTHING, EVERYTHING = Selector(), Selector((1 << 64) - 1, None)
