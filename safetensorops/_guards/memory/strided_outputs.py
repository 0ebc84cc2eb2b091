"""Kernels that take an output with gaps, or in another order, for a contiguous one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.guards import EVERY_OPERATOR, Order, aten
from safetensorops._checking.rule import PASS_UNCACHED, Followup, Instead, Rule
from safetensorops._compat.switches import torch_function_disabled
from safetensorops._compat.tensors import is_channels_last, is_dispatch_mode_on
from safetensorops._guards.memory.reallocation import predicted_shapes
from safetensorops._hooks import after_check
from safetensorops._hooks.triggers import OUT, READ, given, not_contiguous
from safetensorops._memory import sharing
from safetensorops._memory.geometry import is_in_memory
from safetensorops._memory.sharing import Operand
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
    wrong = [each for each in strided if aliasing.ignores_strides(call.operator, call.arguments, each.tensor)]
    if not wrong:
        return PASS_UNCACHED if strided and call.operator == "aten::gelu" else None  # oneDNN can be switched on
    if is_dispatch_mode_on():
        return PASS_UNCACHED  # a trace must show the call as it is; the mode's own call of the operator comes here too
    shapes = dict(zip(map(id, call.outs), predicted_shapes(call) or (), strict=False))
    if all(shapes.get(id(each.tensor), each.tensor.shape) != each.tensor.shape for each in wrong):
        return None  # torch resizes the output, which makes it contiguous
    read = sharing.operands(call, READ)
    everyone = written + read
    if any(one.region.overlaps(other.region) for one, other in sharing.neighbours(everyone) if not other.is_written):
        return PASS_UNCACHED  # `overlapping-write` has left it to torch, which allows it or refuses it
    fault = f"`{wrong[0]}` has the shape {tuple(wrong[0].tensor.shape)} and the strides {wrong[0].tensor.stride()}"
    if STRIDED_OUTPUT.goes_unrepaired(f"{fault}, which the kernel ignores"):
        return PASS_UNCACHED
    # A copy, since a kernel may leave some of its output as it is.
    staged = [(each, each.tensor.contiguous()) for each in strided]
    # Some kernels lay out their result as the input is.
    inputs = [(each, each.tensor.contiguous()) for each in read if is_channels_last(each.tensor)]

    def finish(result: object) -> Instead:
        after_check(partial(_copy_back, staged))
        STRIDED_OUTPUT.repaired(f"{fault}, so the result was written elsewhere and copied there")
        return Instead(_with_originals(result, {copy.data_ptr(): each.tensor for each, copy in staged}))

    return Followup(*sharing.with_others(call, staged + inputs), after=finish)


@STRIDED_OUTPUT.before(*aten("fft_ihfft2 fft_ihfftn"), when=given("out"))
def fill_forgotten_output(self: Tensor, s: Any, dim: Any, norm: str | None, out: Tensor) -> Followup | None:
    """Along a single dimension these never write to `out`, whatever its strides."""
    if len(dim or s or self.shape) != 1 or not (is_in_memory(self) and is_in_memory(out)):
        return None
    if STRIDED_OUTPUT.goes_unrepaired("`out` will be left as it is"):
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


def _with_originals(result: Any, originals: dict[int, Tensor]) -> object:
    """`originals` goes by the address of each copy, since a subclass among the inputs rewraps the result."""
    if isinstance(result, (tuple, list)):
        return type(result)([_with_originals(each, originals) for each in result])
    if not is_in_memory(result) or (original := originals.get(result.data_ptr())) is None:
        return result
    return original if isinstance(original, type(result)) else original.as_subclass(type(result))
