"""`per-file-ignores`: the rules that keep silent about calls from certain files. The patterns are Ruff's."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

ALL = "all"

Source = tuple[str, str | None]
"""A file, and the package that it was imported into, if that is known."""


class _Entry(NamedTuple):
    pattern: re.Pattern[str]
    is_negated: bool
    rules: Collection[str]


class Ignores:
    def __init__(self, root: str, rules_by_pattern: Mapping[str, Collection[str]]) -> None:
        self._root = root
        self._entries = [
            _Entry(_compiled(pattern.removeprefix("!")), pattern.startswith("!"), rules)
            for pattern, rules in rules_by_pattern.items()
        ]
        self.rules = frozenset[str]().union(*rules_by_pattern.values())
        self._rules_for = lru_cache(maxsize=1024)(self._look_up)

    def mention(self, rule: str) -> bool:
        """Whether it is worth finding out where a call comes from."""
        return rule in self.rules or ALL in self.rules

    def cover(self, rule: str, *sources: Source) -> bool:
        """Whether the rule is ignored for a call that passed through these files."""
        return not self._rules_for(sources).isdisjoint((rule, ALL))

    def _look_up(self, sources: Sequence[Source]) -> frozenset[str]:
        names = [_normalised(name) for source in sources for name in self._names_of(*source)]
        applying = (entry for entry in self._entries if any(map(entry.pattern.match, names)) != entry.is_negated)
        return frozenset(rule for entry in applying for rule in entry.rules)

    def _names_of(self, file: str, package: str | None) -> Iterator[str]:
        """A file goes by its own name, by its path in its package, and by its path from the root or from `/`."""
        name = os.path.basename(file)
        yield name
        if package:
            yield os.path.join(*package.split("."), name)
        for resolve in (os.path.abspath, os.path.realpath):
            path = resolve(os.path.join(self._root, file))
            yield path.removeprefix(os.path.join(resolve(self._root), ""))
            yield path


def _normalised(path: str) -> str:
    return os.path.normcase(path).replace("\\", "/")


def _compiled(pattern: str) -> re.Pattern[str]:
    stem = _normalised(os.path.expanduser(pattern)).removeprefix("./").rstrip("/")
    globs = [glob + beneath for glob in _expanded(stem) for beneath in ("", "/*")]  # it may name a folder
    return re.compile("|".join(map(fnmatch.translate, globs)))


def _expanded(pattern: str) -> Iterator[str]:
    """Spell out what fnmatch lacks: `{a,b}`, and `**/`, which may stand for no folder at all."""
    found = re.search(r"\{([^{}]*)\}|\*\*/", pattern)
    if found is None:
        yield pattern
        return
    for choice in ("", "*/") if found[1] is None else found[1].split(","):
        yield from _expanded(pattern[: found.start()] + choice + pattern[found.end() :])
