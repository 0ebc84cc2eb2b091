"""`per-file-ignores`: the rules that keep silent about calls from certain files. The patterns are Ruff's."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from safetensorops._findings import globs

ALL = "all"

_RESOLVERS = os.path.abspath, os.path.realpath

Source = tuple[str, str | None]
"""A file, and the package that it was imported into, if that is known."""


class _Names(NamedTuple):
    """What a pattern may know one file by."""

    base: str
    in_package: str
    paths: set[str]
    """From `/`, with links followed and not."""


class _Entry:
    def __init__(self, root: str, pattern: str, rules: Collection[str]) -> None:
        self.is_negated = pattern.startswith("!")
        self.rules = rules
        text = _normalised(globs.with_slashes(os.path.expanduser(pattern.removeprefix("!"))))
        glob = posixpath.normpath(text)
        self._is_anchored = text.startswith("./") or ".." in text.split("/") or os.path.isabs(text)
        self._is_anywhere = text.startswith("**/")
        while glob == ".." or glob.startswith("../"):
            root, glob = os.path.dirname(os.path.abspath(root)), glob[3:] or "."
        roots = {_normalised(os.path.join(resolve(root), "")) for resolve in _RESOLVERS}
        self._roots = {""} if os.path.isabs(text) else roots
        self._pattern = re.compile(f"{globs.translate('*' if glob == '.' else glob)}(?:/.*)?", re.DOTALL)  # or a folder

    def matches(self, file: _Names) -> bool:
        names = [path.removeprefix(root) for path in file.paths for root in self._roots if path.startswith(root)]
        if self._is_anywhere and not names:
            names += file.paths
        if not self._is_anchored:
            names += file.base, file.in_package
        return any(map(self._pattern.fullmatch, filter(None, names)))


class Ignores:
    def __init__(self, root: str, rules_by_pattern: Mapping[str, Collection[str]]) -> None:
        self._root = root
        self._entries = [_Entry(root, pattern, rules) for pattern, rules in rules_by_pattern.items()]
        self.rules = frozenset[str]().union(*rules_by_pattern.values())
        self._rules_for = lru_cache(maxsize=1024)(self._look_up)

    def mention(self, rule: str) -> bool:
        """Whether it is worth finding out where a call comes from."""
        return rule in self.rules or ALL in self.rules

    def cover(self, rule: str, *sources: Source) -> bool:
        """Whether the rule is ignored for a call that passed through these files."""
        return not self._rules_for(sources).isdisjoint((rule, ALL))

    def _look_up(self, sources: Sequence[Source]) -> frozenset[str]:
        files = [self._names_of(*source) for source in sources]
        applying = (entry for entry in self._entries if any(map(entry.matches, files)) != entry.is_negated)
        return frozenset(rule for entry in applying for rule in entry.rules)

    def _names_of(self, file: str, package: str | None) -> _Names:
        base = os.path.basename(file)
        in_package = os.path.join(*package.split("."), base) if package else ""
        paths = {_normalised(resolve(os.path.join(self._root, file))) for resolve in _RESOLVERS}
        return _Names(_normalised(base), _normalised(in_package), paths)


def _normalised(path: str) -> str:
    path = unicodedata.normalize("NFC", path)  # macOS may store an accent as a character of its own
    return path.lower().replace("\\", "/") if os.name == "nt" else path
