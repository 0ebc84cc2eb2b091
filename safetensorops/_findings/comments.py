"""`# safetensorops: ignore[rule, ...]`: the comments that silence single lines. Source is read only at a finding."""

from __future__ import annotations

import linecache
import os
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from io import StringIO
from types import CodeType, FrameType
from typing import Any

from safetensorops._findings.ignores import ALL
from safetensorops._findings.interruptions import tolerating

Silenced = Mapping[int, set[str]]
"""The rules that are silenced on each line."""

_DIRECTIVE = r"(?i)#\s*safetensorops\s*:\s*ignore(?![\w-])\s*(?:[:=]?\s*[\[(]([^\])#]*)|([^#]*))"
_LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)
_MOST_CODE_OBJECTS = 4096

_by_code: dict[int, tuple[CodeType, Silenced]] = {}
"""By identity, so that a module which is edited and reloaded is read again."""


def silence(rule: str, frame: FrameType) -> bool:
    """Whether a comment silences the rule on the line that this frame is running."""
    code = frame.f_code
    entry = _by_code.get(id(code))
    if entry is None:
        if len(_by_code) >= _MOST_CODE_OBJECTS:
            _by_code.clear()
        entry = _by_code[id(code)] = code, _in_file(code.co_filename, frame.f_globals)
    return bool(entry[1]) and _covers(entry[1], rule, frame.f_lineno)


def silence_at(rule: str, file: str, line: int) -> bool:
    """The same for a place whose frame has gone."""
    return _covers(_in_file(file, None), rule, line)


def _covers(silenced: Silenced, rule: str, line: int) -> bool:
    return not {rule.replace("_", "-"), ALL}.isdisjoint(silenced.get(line, ()))


def _in_file(file: str, namespace: dict[str, Any] | None) -> Silenced:
    source = ""
    with tolerating(OSError, SyntaxError, ValueError):
        if os.path.isfile(file):  # linecache may be stale, and would swallow a signal's TimeoutError
            with tokenize.open(file) as text:
                source = text.read()
        else:  # a notebook's cell, or a module in an archive
            source = "".join(linecache.getlines(file, namespace))
    return in_source(source) if "safetensorops" in source.lower() and re.search(_DIRECTIVE, source) else {}


@lru_cache(maxsize=32)
def in_source(source: str) -> Silenced:
    silenced: defaultdict[int, set[str]] = defaultdict(set)
    with tolerating(tokenize.TokenError, SyntaxError):  # the file may have been edited since it was imported
        for statement in _statements(source):
            for lines, rules in _directives_in(statement):
                for line in lines:
                    silenced[line] |= rules
    return silenced


def _statements(source: str) -> Iterator[list[tokenize.TokenInfo]]:
    """The tokens of each logical line, with the comments above it."""
    tokens: list[tokenize.TokenInfo] = []
    for token in tokenize.generate_tokens(StringIO(source).readline):
        if token.type == tokenize.NEWLINE:
            yield tokens
            tokens = []
        elif token.type not in _LAYOUT:
            tokens.append(token)


def _directives_in(statement: list[tokenize.TokenInfo]) -> Iterator[tuple[Sequence[int], set[str]]]:
    """For each comment, the lines and the rules that it silences. A finding names the line on which its call begins."""
    code = [token for token in statement if token.type != tokenize.COMMENT]
    if len(code) in (0, len(statement)):
        return
    first, last = code[0].start[0], code[-1].end[0]
    opened: list[int] = []
    enclosing: dict[int, list[int]] = {}  # for each line of code, the lines that have left a bracket open
    for token in code:
        enclosing.setdefault(token.end[0], opened.copy())
        if token.type == tokenize.OP and token.string in "([{":
            opened.append(token.start[0])
        elif token.type == tokenize.OP and token.string in ")]}":
            del opened[-1:]
    for token in statement:
        if token.type == tokenize.COMMENT and (rules := _rules_in(token.string)):
            line = min((line for line in enclosing if line >= token.start[0]), default=last)
            yield range(first, last + 1) if line in (first, last) else [line, *enclosing[line]], rules


def _rules_in(comment: str) -> set[str]:
    rules: set[str] = set()
    for directive in re.finditer(_DIRECTIVE, comment):
        listed, rest = directive.groups()
        names = set(re.findall(r"[\w./-]+", (listed or rest or "").lower().replace("_", "-")))
        if listed is not None:
            rules |= names
        elif rest[:1] in ("", "-") or names == {ALL}:  # nothing follows, or only a reason
            rules.add(ALL)
        else:  # names without brackets, or prose
            rules |= names - {ALL}
    return rules
