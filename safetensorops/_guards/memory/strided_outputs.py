"""Kernels that take an output with gaps, or in another order, for a contiguous one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.containment import after_check
from safetensorops._checking.guards import EVERY_OPERATOR, Order, aten
from safetensorops._checking.rule import PASS_UNCACHED, Followup, Instead, Rule
from safetensorops._compat.switches import torch_function_disabled
from safetensorops._compat.tensors import is_channels_last
from safetensorops._guards.memory import sharing
from safetensorops._guards.memory.sharing import Operand
from safetensorops._hooks.triggers import OUT, READ, given, not_contiguous
from safetensorops._memory.geometry import is_in_memory
from safetensorops._operators import aliasing
from safetensorops._operators.call import Call

STRIDED_OUTPUT = Rule(
    "strided-output",
    summary="A kernel would ignore the strides of its output.",
    explanation="Some kernels write their result as if the output were contiguous. A transposed output then holds the "
    "values in the wrong order, and a column overwrites its neighbours. This rule has the kernel write to a "
    "contiguous tensor, and copies the result to where it belongs.",
    remedy="give the call a contiguous output, and copy_() it into the view",
)


@STRIDED_OUTPUT.before(
    EVERY_OPERATOR,
    overload_filter=aliasing.may_ignore_strides,
    when=not_contiguous(OUT),
    cache_by_signature=True,
    order=Order.LAST,
)
def write_contiguously(call: Call, /) -> object:
    written = sharing.operands(call, OUT)
    strided = [each for each in written if not each.tensor.is_contiguous() and not each.overlaps_itself]
    if not strided or aliasing.heeds_strides_this_time(call.operator, call.arguments):
        return None
    read = sharing.operands(call, READ)
    everyone = written + read
    if any(one.region.overlaps(other.region) for one, other in sharing.neighbours(everyone) if not other.is_written):
        return PASS_UNCACHED  # `overlapping-write` has left it to torch, which allows it or refuses it
    # A copy, since a kernel may leave some of its output as it is.
    staged = [(each, each.tensor.contiguous()) for each in strided]
    # Some kernels lay out their result as the input is.
    inputs = [(each, each.tensor.contiguous()) for each in read if is_channels_last(each.tensor)]

    def finish(result: object) -> Instead:
        after_check(partial(_copy_back, staged))
        if aliasing.ignores_strides(call.operator) and (first := strided[0]).tensor.is_cpu:
            STRIDED_OUTPUT.repaired(
                f"`{first}` has the shape {tuple(first.tensor.shape)} and the strides {first.tensor.stride()}, "
                "so the result was written elsewhere and copied there"
            )
        return Instead(_with_originals(result, {id(copy): each.tensor for each, copy in staged}))

    return Followup(*sharing.with_others(call, staged + inputs), after=finish)


@STRIDED_OUTPUT.before(*aten("fft_ihfft2 fft_ihfftn"), when=given("out"))
def fill_forgotten_output(self: Tensor, s: Any, dim: Any, norm: str | None, out: Tensor) -> Followup | None:
    """Along a single dimension these never write to `out`, whatever its strides."""
    if len(dim or s or self.shape) != 1 or not (is_in_memory(self) and is_in_memory(out)):
        return None

    def finish(_: object) -> None:
        target = Operand.of("out", None, out, is_written=True)
        after_check(partial(_copy_back, [(target, torch.fft.ihfftn(self, s, dim, norm))]))
        STRIDED_OUTPUT.repaired("`out` would have been left as it was, so the result was copied there")

    return Followup(after=finish)


def _copy_back(staged: list[tuple[Operand, Tensor]]) -> None:
    """This runs after the check, so that the other guards see it, above all if it resizes."""
    with torch_function_disabled():
        for operand, copy in staged:
            if operand.tensor.shape == copy.shape:
                operand.tensor.copy_(copy)
            else:
                torch.alias_copy(copy, out=operand.tensor)


def _with_originals(result: object, originals: dict[int, Tensor]) -> object:
    if isinstance(result, (tuple, list)):
        return type(result)([originals.get(id(each), each) for each in result])
    return originals.get(id(result), result)
