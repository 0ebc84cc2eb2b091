"""Putting numbers and other people's text into a line for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

ITEMS_SHOWN = 8


def printable(text: str) -> str:
    """Other people's text, such as a module's name, must not move the cursor, recolour the terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def some(items: list[str]) -> str:
    return ",".join(items[:ITEMS_SHOWN]) + (",..." if len(items) > ITEMS_SHOWN else "")


def ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] as "0-2,5"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return some([f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs])


def named_ranks(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {ranges(ranks)}"
