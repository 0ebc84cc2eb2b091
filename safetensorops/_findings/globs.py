"""Glob patterns as Ruff reads them, translated into regular expressions. `*` and `?` match a slash too."""

from __future__ import annotations

import re

_TOKEN = re.compile(
    r"""(?P<folders>(?<![^/{,])\*\*/)
      | (?P<stars>\*+)
      | \[(?P<negation>[!^]|(?![!^]))(?P<members>.[^\]]*)\]
      | \\(?P<escaped>[\[\]{},!])
      | .""",
    re.VERBOSE | re.DOTALL,
)


def with_slashes(pattern: str) -> str:
    """The pattern with a slash for each backslash that separates folders, as on Windows."""
    return re.sub(r"\\(?![\[\]{},!])", "/", pattern)


def translate(pattern: str) -> str:
    """The regular expression for a pattern. One with unmatched brackets or braces raises ValueError."""
    parts, depth = [], 0
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        if token["folders"]:
            parts.append("(?:.*/)?")
        elif token["stars"]:
            parts.append(".*")
        elif token["members"]:
            parts.append(_class(pattern, token["members"], is_negated=bool(token["negation"])))
        elif text == "[" or (text == "}" and not depth):
            raise _invalid(pattern, f"an unmatched {text}")
        elif text in ("{", "}", "?") or (text == "," and depth):
            if text in ",}" and parts[-1] in ("(?:", "|") and (parts[-1], text) != ("(?:", "}"):
                parts.append("(?!)")  # an empty alternative matches nothing
            depth += (text == "{") - (text == "}")
            parts.append({"{": "(?:", ",": "|", "}": ")", "?": "."}[text])
        else:
            parts.append(re.escape(token["escaped"] or text))
    if depth:
        raise _invalid(pattern, "an unmatched {")
    return "".join(parts)


def _class(pattern: str, members: str, *, is_negated: bool) -> str:
    ranges = [(first, last or first) for first, last in re.findall(r"(.)(?:-(.))?", members, re.DOTALL)]
    if any(first > last for first, last in ranges):
        raise _invalid(pattern, "a range that runs backwards")
    return f"[{'^' * is_negated}{''.join(f'{re.escape(first)}-{re.escape(last)}' for first, last in ranges)}]"


def _invalid(pattern: str, fault: str) -> ValueError:
    return ValueError(f"the pattern {pattern!r} has {fault}; a backslash makes a bracket or a brace stand for itself")
