"""What a graph that inductor has compiled does with an input.

Its kernels take bare pointers, but its wrapper first passes each input to `assert_size_stride`. That call is hooked,
and the wrapper's source says the rest.
"""

from __future__ import annotations

import linecache
import re
from functools import lru_cache
from typing import NamedTuple

from safetensorops._system import frames

INPUT = "inductor::graph_input"
ENTRY = "torch._C._dynamo.guards.assert_size_stride"

_KERNEL_CALL = re.compile(r"\s*(cpp_fused\w*|\w+\.run)\(")
_REFILLS = re.compile(r"resize_storage_bytes_|\.set_\b")


class Use(NamedTuple):
    is_read: bool = False
    is_written: bool = False


def use_of_input() -> Use:
    """For the input that the caller is asserting about. The operators that a graph calls are checked by themselves."""
    frame = frames.of_hooked_call()
    name = frame and _passed_to_kernel(frame.f_code.co_filename, frame.f_lineno)
    if not name:
        return Use()
    while frame is not None and type(frame.f_locals.get("self")).__name__ != "CompiledFxGraph":
        frame = frame.f_back
    is_written = frame is not None and name in getattr(frame.f_locals["self"], "mutated_inputs", ())
    return Use(not is_written, is_written)


@lru_cache(maxsize=4096)
def _passed_to_kernel(file: str, line: int) -> str | None:
    asserted = re.match(r"\s*assert_size_stride\((\w+),", linecache.getline(file, line))
    return asserted[1] if asserted and asserted[1] in _kernel_operands(file) else None


@lru_cache(maxsize=64)
def _kernel_operands(file: str) -> frozenset[str]:
    lines = linecache.getlines(file)
    if any(map(_REFILLS.search, lines)):  # as sharded training does, after its inputs have been asserted
        return frozenset()
    return frozenset(word for line in lines if _KERNEL_CALL.match(line) for word in re.findall(r"\w+", line))
