"""A write through a view in which several elements lie in one place."""

from __future__ import annotations

import torch
from torch import Tensor

from safetensorops._checking.guards import EVERY_OPERATOR, Order
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.memory import indexing
from safetensorops._hooks.triggers import WRITTEN, overlaps_itself
from safetensorops._memory import sharing
from safetensorops._memory.sharing import Operand
from safetensorops._operators import aliasing
from safetensorops._operators.call import Call

_MOST_ELEMENTS = 1 << 26  # an expanded view costs nothing, so it may be far larger than memory

EXPANDED_WRITE = Rule(
    "expanded-write",
    summary="A call writes differing values to elements that share their memory.",
    explanation="The rows of an expanded tensor are one row, and the windows of `unfold` share their ends. Torch "
    "refuses most writes to the former, but lets masks and indices through, so that masking one row masks all. This "
    "rule tries the call on two copies, one with the sharing and one without, and objects if they end up different.",
    remedy="clone() the view before writing to it, or use repeat() in place of expand()",
    strict=True,
)


@EXPANDED_WRITE.before(
    EVERY_OPERATOR, overload_filter=aliasing.may_vary, when=overlaps_itself(WRITTEN), order=Order.LAST
)
def compare_with_separate_elements(call: Call, /) -> None:
    written = sharing.operands(call, WRITTEN)
    shared = [each for each in written if each.overlaps_itself]
    if not shared or not call.writes or not all(map(can_scan, call.tensors())):
        return
    if call.operator == indexing.SETITEM and not call.is_selective:
        selected = Operand.of("self[index]", None, call.writes[0], is_written=True)
        if not selected.overlaps_itself:  # each place is given one value, as through a view of that selection
            return
    if any(each.tensor.numel() > _MOST_ELEMENTS for each in shared):
        return
    if aliasing.draws_numbers(call.schema) or _sharing_matters(call, written):  # a trial must not draw numbers
        view = shared[0].tensor
        EXPANDED_WRITE.report(
            f"`{shared[0]}` has the shape {tuple(view.shape)} and the strides {view.stride()}, so elements that would "
            "get different values share their memory"
        )


def _sharing_matters(call: Call, written: list[Operand]) -> bool:
    with tolerating(Exception), no_modes_no_grad():  # if a trial fails, the call itself will
        together = _try_on(call, written, [sharing.twin(each.tensor) for each in written])
        apart = _try_on(call, written, [each.tensor.contiguous().clone() for each in written])
        return not all(map(_agree, together, apart))
    return False


def _try_on(call: Call, written: list[Operand], copies: list[Tensor]) -> list[Tensor]:
    args, kwargs = sharing.with_others(call, zip(written, copies, strict=True))
    call.route.native(*args, **kwargs)
    return copies


def _agree(one: Tensor, other: Tensor) -> bool:
    """A kernel may round otherwise for other strides."""
    rtol = 8 * torch.finfo(one.dtype).eps if one.is_floating_point() or one.is_complex() else 0
    return one.shape == other.shape and torch.allclose(one, other, rtol=rtol, atol=0, equal_nan=True)
