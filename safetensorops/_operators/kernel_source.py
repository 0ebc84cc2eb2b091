"""Finding, in the source that inductor has generated, a loop that stores to memory which it also loads from elsewhere.

The source is all that the compile cache keeps of how a graph was fused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_KERNEL = re.compile(r"""(?:extern "C"|@triton\.jit).*?(?:'''|\Z)""", re.S)
_ACCESS = re.compile(r"\b((?:in_)?out_ptr\d+)(?: \+ |\[)(?:static_cast<\w+>)?\(")
_STORE = re.compile(r"(?:\.store\(|atomic_add\w*(?:<.*>)?\(&?|^\s*)$")
_LOOP = re.compile(
    r"\s*for ?\(\w+ [a-z]\d+ ?="
)  # as opposed to those over a tile or a tail, which are part of one step


class _Access(NamedTuple):
    line: int
    pointer: str
    place: str
    is_store: bool


def reads_what_it_writes(source: str) -> bool:
    """Whether some kernel may load an element after it has overwritten it."""
    for kernel in _KERNEL.findall(source):
        lines = kernel.splitlines()
        accesses = list(_accesses(lines))
        is_cpp = kernel.startswith("extern")
        is_serial = is_cpp and "#pragma omp" not in kernel
        for store in (each for each in accesses if each.is_store):
            loads = [each for each in accesses if each.pointer == store.pointer and not each.is_store]
            loop = _loop_around(lines, store.line) if is_cpp and loads else range(len(lines))
            stored = {
                each.place for each in accesses if each.pointer == store.pointer and each.is_store and each.line in loop
            }
            others = (load.place for load in loads if load.line in loop and load.place not in stored)
            if any(not (is_serial and any(_is_ahead(index, each) for each in stored)) for index in others):
                return True
    return False


def _accesses(lines: list[str]) -> Iterator[_Access]:
    for number, line in enumerate(lines):
        for found in _ACCESS.finditer(line) if "out_ptr" in line else ():
            depth, end = 1, found.end()
            while depth and end < len(line):
                depth += (line[end] == "(") - (line[end] == ")")
                end += 1
            yield _Access(number, found[1], line[found.end() : end - 1], bool(_STORE.search(line[: found.start()])))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _loop_around(lines: list[str], number: int) -> range:
    indent = _indent(lines[number])
    for start in reversed(range(number)):
        if lines[start].strip() not in ("", "{") and _indent(lines[start]) < indent:
            indent = _indent(lines[start])
            if _LOOP.match(lines[start]):
                ends = (end for end in range(number, len(lines)) if _indent(lines[end]) <= indent)
                return range(start, next(ends, len(lines)))
    return range(0)


def _is_ahead(load: str, store: str) -> bool:
    """Whether the load runs a fixed distance in front of the store, so that one thread reads each element in time."""
    (load_offset, load_terms), (store_offset, store_terms) = _terms(load), _terms(store)
    distance = " ".join(load_terms - store_terms)
    is_fixed = store_terms <= load_terms and not re.search(r"\b(x\d|tmp)|-", distance)
    return is_fixed and load_offset >= store_offset and not re.search(r"tmp|[-%/]|div", store)


def _terms(index: str) -> tuple[int, set[str]]:
    terms = set(index.split(" + "))
    numbers = {term for term in terms if re.fullmatch(r"\d+L*", term)}
    return sum(int(term.rstrip("L")) for term in numbers), terms - numbers
