"""What an AOTInductor package was built for. Its library keeps that to itself, but its C++ source lies beside it."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

LOADER = "torch._C._aoti.AOTIModelPackageLoader"

_MOST_BYTES = 256 << 20
_CHECK = re.compile(r"ConstantHandle (\w+) = ConstantHandle\(input_handles\[(\d+)\]\);(.*?)^}", re.S | re.M)
_ASSERTION = re.compile(r"assert_size_stride\((\w+), \{(.*?)\}, \{(.*?)\}")
_HARMLESS_USE = re.compile(r"std::move\(inputs\[|\.reset\(\)|assert_size_stride\(|^\s*//")
_FOLLOWS_STRIDES = re.compile(r"aoti_torch_\w+?_(?:mm|bmm|addmm)_out\(|\.sizes\(\)")


class Input(NamedTuple):
    position: int
    dtype: str | None
    """As torch names it: "float32"."""
    device: str | None
    sizes: tuple[str | None, ...]
    """Each a number, an expression in symbols such as "4*s27", or None if the source does not say."""
    strides: tuple[str | None, ...]
    bounds: dict[int, range]


def inputs_of(path: str, model: str) -> list[Input]:
    """Those that the model uses. None at all if the package has no source."""
    source = _wrapper_source(Path(path), model)
    checks = list(_CHECK.finditer(source))
    body = source[checks[-1].end() :].partition("::run_impl(")[2] if checks else ""
    asserted = {name: (_listed(sizes), _listed(strides)) for name, sizes, strides in _ASSERTION.findall(body)}
    uses: dict[str, list[str]] = {found[1]: [] for found in checks}
    for line in body.splitlines():
        for word in () if _HARMLESS_USE.search(line) else uses.keys() & re.findall(r"\w+", line):
            uses[word].append(line)
    return [
        _input(int(position), name, text, asserted.get(name), all(map(_FOLLOWS_STRIDES.search, uses[name])))
        for name, position, text in (found.groups() for found in checks)
        if uses[name]
    ]


def value_of(expression: str | None, symbols: Mapping[str, int]) -> int | None:
    """None unless it is a sum of products of numbers and known symbols."""
    total = 0
    for term in (expression or "?").split(" + "):
        factors = term.split("*")
        if not all(each in symbols or re.fullmatch(r"-?\d+", each) for each in factors):
            return None
        total += math.prod(symbols[each] if each in symbols else int(each) for each in factors)
    return total


def _wrapper_source(path: Path, model: str) -> str:
    pattern = re.compile(rf"(^|/)aotinductor/{re.escape(model)}/[^/]*(?<!kernel)\.cpp$")
    if path.is_dir():
        files = (file for file in path.rglob("*.cpp") if pattern.search(file.as_posix()))
        return "".join(file.read_text("utf-8", "replace") for file in files if file.stat().st_size <= _MOST_BYTES)
    if not zipfile.is_zipfile(path):
        return ""
    with zipfile.ZipFile(path) as archive:
        members = (
            each for each in archive.infolist() if pattern.search(each.filename) and each.file_size <= _MOST_BYTES
        )
        return "".join(archive.read(each).decode("utf-8", "replace") for each in members)


def _listed(text: str) -> tuple[str | None, ...]:
    """The items of a list in C++, with "?" for whatever stood in parentheses and is more than one word."""
    while (flatter := re.sub(r"\(([^()]*)\)", _without_parentheses, text)) != text:
        text = flatter
    items = (re.sub(r"(?<=\d)L+\b", "", item).strip() for item in text.split(","))
    return tuple(item for item in items if item)


def _without_parentheses(found: re.Match[str]) -> str:
    return found[1] if re.fullmatch(r"-?\w+", found[1]) else "?"


def _input(
    position: int,
    name: str,
    check: str,
    asserted: tuple[tuple[str | None, ...], tuple[str | None, ...]] | None,
    takes_any_strides: bool,
) -> Input:
    def numbers(pattern: str) -> dict[int, str]:
        return {int(found["dim"]): found["number"] for found in re.finditer(pattern, check)}

    sizes, strides = (numbers(rf"(?P<number>\d+) != {name}_{kind}\[(?P<dim>\d+)\]") for kind in ("size", "stride"))
    lows, highs = (numbers(rf"{name}_size\[(?P<dim>\d+)\] {sign} (?P<number>\d+)\)") for sign in "<>")
    dims = range(1 + max([*sizes, *strides, *lows, *highs], default=-1))
    all_sizes, all_strides = asserted or (tuple(map(sizes.get, dims)), tuple(map(strides.get, dims)))
    dtype, device = (
        re.search(r"= aoti_torch_dtype_(\w+)\(", check),
        re.search(r'expected_device_type << "\d+\((\w+)\)', check),
    )
    return Input(
        position,
        dtype and dtype[1],
        device and device[1],
        all_sizes,
        (None,) * len(all_sizes) if takes_any_strides else all_strides,
        {dim: range(int(lows.get(dim, 0)), int(highs.get(dim, 1 << 63)) + 1) for dim in {*lows, *highs}},
    )
