"""Fused SGD leaves its momentum unwritten if GradScaler skips its first step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.guards import Operator
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real, storage_of
from safetensorops._hooks.triggers import given, is_true, watched
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.call import Call

SKIPPED_FIRST_STEP = Rule(
    "skipped-first-step",
    summary="GradScaler skips the first step of fused SGD, and the second reads a momentum that nothing has written.",
    explanation="The first step makes the momentum with torch.empty_like, and leaves it to the kernel to fill. If the "
    "gradients have overflowed, as they often do at the first scale, the kernel does nothing. The next step then adds "
    "whatever lay in that memory to the weights.",
    remedy="pass fused=False to SGD, or set each parameter's momentum_buffer to zeros before the first step",
)

_FUSED_SGD = Operator("aten::_fused_sgd_")

_awaiting_first_step: Watchlist[None] = Watchlist()


@SKIPPED_FIRST_STEP.before(_FUSED_SGD, when=is_true("is_first_step") & given("found_inf"))
def zero_momentum(momentum_buffer_list: list[Tensor], is_first_step: bool, found_inf: Any) -> None:
    buffers = [each for each in momentum_buffer_list if storage_of(each) is not None]
    if not (is_first_step and buffers and is_real(found_inf) and found_inf.numel() == 1):
        return
    with no_modes_no_grad():
        # A device is not waited for. If the step is made after all, it overwrites the zeros.
        is_skipped = found_inf.is_cpu and found_inf.item() == 1
        if SKIPPED_FIRST_STEP.may_repair() and (is_skipped or not found_inf.is_cpu):
            for buffer in buffers:
                buffer.zero_()
    if not is_skipped:
        return
    message = f"the first step is skipped, which leaves {len(buffers)} momentum buffers without values"
    if not SKIPPED_FIRST_STEP.may_repair():
        SKIPPED_FIRST_STEP.report(message)
        return
    for buffer in buffers:
        _awaiting_first_step.put(buffer.untyped_storage(), None)
    SKIPPED_FIRST_STEP.repaired(message)


@SKIPPED_FIRST_STEP.before(_FUSED_SGD, when=watched(_awaiting_first_step.addresses, "momentum_buffer_list"))
def make_first_step(
    call: Call, /, momentum_buffer_list: list[Tensor], dampening: float, found_inf: Any
) -> Followup | None:
    """A first step is not dampened. Without dampening, it is the same as a step from a momentum of zero."""
    with no_modes_no_grad():
        if call["is_first_step"] or (is_real(found_inf) and found_inf.is_cpu and found_inf.eq(1).all()):
            return None
        storages = [storage for each in momentum_buffer_list if (storage := storage_of(each)) is not None]
        are_all_waiting = all(each in _awaiting_first_step for each in storages)
        for storage in storages:
            _awaiting_first_step.discard(storage)
        if dampening and are_all_waiting and not any(map(torch.any, momentum_buffer_list)):
            return Followup(*call.replacing(is_first_step=True))
    return None
