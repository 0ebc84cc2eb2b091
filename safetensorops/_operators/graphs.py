"""What a graph that inductor has compiled does with its inputs.

Its kernels take bare pointers, but its wrapper first asserts the sizes of each input, singly or in a group. Those calls
are hooked, and the wrapper's source says the rest.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops._system import frames

INPUT = "inductor::graph_input"
ENTRIES = ("torch._C._dynamo.guards.assert_size_stride", "torch._C._dynamo.guards.assert_size_stride_grouped")

_ASSERTION = re.compile(r"\s*assert_size_stride(?:\((\w+),|_grouped\(\(([\w, ]+)\))")
_KERNEL_CALL = re.compile(r"\s*(cpp_fused\w*|\w+\.run)\(")
_REFILLS = re.compile(r"resize_storage_bytes_|\.set_\b")
_HOMES_OF_GRAPHS = ("torch._inductor.output_code", "torch._inductor.codecache")


class Use(NamedTuple):
    is_read: bool = False
    is_written: bool = False


def read_by_kernels(arguments: Mapping[str, Any]) -> list[Tensor]:
    return [tensor for tensor, use in _uses(arguments) if use.is_read]


def written_by_kernels(arguments: Mapping[str, Any]) -> list[Tensor]:
    return [tensor for tensor, use in _uses(arguments) if use.is_written]


def _uses(arguments: Mapping[str, Any]) -> list[tuple[Tensor, Use]]:
    asserted = arguments["self"]
    return list(zip([asserted] if isinstance(asserted, Tensor) else asserted, _asserted_uses(), strict=False))


def _asserted_uses() -> list[Use]:
    """For each input that the caller is asserting about. The operators that a graph calls are checked by themselves."""
    if (frame := frames.of_hooked_call()) is None:
        return []
    file = frame.f_code.co_filename
    if not (names := _asserted_names(file, frame.f_lineno)):
        return []
    operands, written = _kernel_operands(file), _mutated_inputs(frame)
    return [Use(name not in written, name in written) if name in operands else Use() for name in names]


def _mutated_inputs(frame: FrameType | None) -> Collection[str]:
    # Reading f_locals leaves a copy of them in the frame. In the wrapper's own, that would undo each `del` of an input.
    while frame is not None:
        if frame.f_code.co_name == "__call__" and frame.f_globals.get("__name__") in _HOMES_OF_GRAPHS:
            return getattr(frame.f_locals.get("self"), "mutated_inputs", ())
        frame = frame.f_back
    return ()


@lru_cache(maxsize=4096)
def _asserted_names(file: str, line: int) -> tuple[str, ...]:
    found = _ASSERTION.match(linecache.getline(file, line))
    return tuple(re.findall(r"\w+", found[1] or found[2])) if found else ()


@lru_cache(maxsize=64)
def _kernel_operands(file: str) -> frozenset[str]:
    lines = linecache.getlines(file)
    if any(map(_REFILLS.search, lines)):  # as sharded training does, after its inputs have been asserted
        return frozenset()
    return frozenset(word for line in lines if _KERNEL_CALL.match(line) for word in re.findall(r"\w+", line))
