"""A notation for the shapes that an operator's tensors must have.

    "N C H W"     four dimensions; a name stands for the same size wherever it appears
    "*B _ 2"      any leading dimensions, named as one; then any size; then 2
    "... 3*E"     any leading dimensions; then a product of sizes that are known by then
    "#N*C"        that many elements, in any shape

A name in lower case is that of an integer argument or, with a star, of a list of integers.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

Sizes = dict[str, Any]


class Pattern:
    def __init__(self, text: str) -> None:
        self.counts_elements = text.startswith("#")
        self.terms = text.removeprefix("#").split()
        self.arguments = re.findall(r"\b[a-z]\w*", text)
        self.is_relational = not (self.counts_elements or self.arguments or re.search(r"\d|\w\*", text))
        """Whether it asks only that sizes be equal to one another."""

    def match(self, shape: Sequence[int], sizes: Sizes) -> bool:
        """If the shape fits, `sizes` gains the names that were new."""
        parts = self._split((math.prod(shape),) if self.counts_elements else tuple(shape))
        if parts is None:
            return False
        found = dict(sizes)
        for term, part in zip(self.terms, parts, strict=True):
            if (name := term.removeprefix("*")).isidentifier() and name != "_":
                found.setdefault(name, part)
            if _value(term, found) not in (None, part):
                return False
        sizes.update(found)
        return True

    def spelled(self, sizes: Sizes) -> str:
        """What it asks for, as far as the sizes are known: "have shape (2, *, 5)"."""
        words: list[str] = []
        for term in self.terms:
            value = _value(term, sizes)
            unknown = "..." if _is_variadic(term) else "*" if term == "_" else term
            words += map(str, value if isinstance(value, tuple) else [unknown if value is None else value])
        if self.counts_elements:
            return f"have {words[0]} elements"
        return f"have shape ({', '.join(words)}{',' * (len(words) == 1)})"

    def _split(self, shape: tuple[int, ...]) -> Sequence[Any] | None:
        """The size, or the sizes, that each term stands for."""
        start = next((index for index, term in enumerate(self.terms) if _is_variadic(term)), None)
        if start is None:
            return shape if len(shape) == len(self.terms) else None
        end = len(shape) - len(self.terms[start + 1 :])
        return (*shape[:start], shape[start:end], *shape[end:]) if end >= start else None


def _is_variadic(term: str) -> bool:
    return term == "..." or term.startswith("*")


def _value(term: str, sizes: Sizes) -> Any:
    if _is_variadic(term):
        return sizes.get(term[1:])
    factors: list[Any] = [int(factor) if factor.isdigit() else sizes.get(factor) for factor in term.split("*")]
    return None if None in factors else math.prod(factors)
