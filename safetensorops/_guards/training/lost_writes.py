"""A statement that is meant to change a tensor changes only a temporary, or nothing at all."""

from __future__ import annotations

import sys
from functools import cache
from types import FrameType

import torch
from torch import Tensor

from safetensorops._checking.guards import EVERY_OPERATOR, aten
from safetensorops._checking.rule import Rule
from safetensorops._compat import loop, storages
from safetensorops._compat.switches import no_modes_with_grad
from safetensorops._compat.tensors import base_of, is_real
from safetensorops._findings import places
from safetensorops._hooks.training import ClearedPlaces, initialises_temporary, temporary_base, writes_temporary
from safetensorops._hooks.triggers import WRITTEN
from safetensorops._operators.call import Call
from safetensorops._operators.routes import Style
from safetensorops._operators.schemas import Schema
from safetensorops._system import bytecode, frames

LOST_WRITE = Rule(
    "lost-write",
    summary="A statement writes to a temporary copy of a tensor, and the copy is dropped.",
    explanation="Indexing with a mask or a list makes a copy, and so may reshape, contiguous and to. "
    "`x[mask][:, 0] = 1` and `x[mask].clamp_(0)` write to that copy, and leave `x` as it was.",
    remedy="assign with one index, as in x[mask, 0] = value or x[mask] = x[mask].clamp(0)",
    unsupported=storages.why_no_use_counts,
)

DROPPED_RESULT = Rule(
    "dropped-result",
    summary="masked_fill, clamp or a like method is called as a statement, without the underscore.",
    explanation="Such a method returns a new tensor and leaves its own as it was. If the result is dropped, the mask "
    "or the bound is never applied.",
    remedy="assign the result, or call the in-place method, whose name ends with an underscore",
)

_MAKE_NEW_TENSORS = "empty zeros ones full rand randn randint"
_MEANT_AS_SCRATCH = frozenset(
    f"{prefix}{name}{suffix}"
    for name in _MAKE_NEW_TENSORS.split()
    for prefix, suffix in (("", ""), ("", "_like"), ("new_", ""))
) | {"clone", "deepcopy", "tensor", "Tensor", "FloatTensor", "new", "arange", "eye", "linspace", "randperm"}
_MEANT_AS_SCRATCH |= {bytecode.PLAIN_CALL}
"""Nobody takes the result of these for an alias. A write to it warms a kernel up, or advances a generator."""

_harmless = ClearedPlaces()
_views_of_live_tensors = ClearedPlaces()
_results_kept = ClearedPlaces()


def _has_one_target(schema: Schema) -> bool:
    return schema.operator.startswith("aten::") and schema.having(WRITTEN) in (["self"], ["out"])


# These run after the call, so that one that was only made to see it raise is passed over.


@LOST_WRITE.after(*aten("__setitem__"), when=temporary_base("self", "value") & _harmless.elsewhere)
def check_augmented_assignment(call: Call, /) -> None:
    if (frame := frames.of_hooked_call()) is None:
        return
    if _is_bare_write(frame, call):
        _flag_lost_write(call)
    else:
        _harmless.add(frame)


@LOST_WRITE.after(
    EVERY_OPERATOR, when=writes_temporary(WRITTEN, _harmless, _views_of_live_tensors), overload_filter=_has_one_target
)
def check_temporary(call: Call, /) -> None:
    if (frame := frames.of_hooked_call()) is None:
        return
    may_be_bare = bytecode.assigns_item(frame) or bytecode.drops_result(frame)
    if may_be_bare and not _is_sole_owner(call.tensors(WRITTEN)[0]):
        _views_of_live_tensors.add(frame)
    elif may_be_bare and _is_bare_write(frame, call):
        _flag_lost_write(call)
    else:
        _harmless.add(frame)
        _views_of_live_tensors.add(frame)


@LOST_WRITE.after(*aten("zero_ fill_ normal_ uniform_"), when=initialises_temporary("self", loop.INIT_FILE))
def check_initialised_temporary(call: Call, /) -> None:
    frame, initialiser = frames.of_hooked_call(), None
    while frame is not None and frame.f_code.co_filename == loop.INIT_FILE:
        if frame.f_locals.get("tensor") is not call["self"]:
            return
        initialiser, frame = frame.f_code.co_name, frame.f_back
    if frame is None or not places.is_users(frame) or not bytecode.drops_result(frame):
        return
    is_direct = bytecode.names_called(frame)[:1] == [initialiser]
    if is_direct and _MEANT_AS_SCRATCH.isdisjoint(bytecode.names_in_arguments(frame)):
        _flag_lost_write(call)


def _is_sole_owner(temporary: Tensor) -> bool:
    """Whether no other tensor has its memory, but for a base that only it holds."""
    if (holders := _holders_of_base(temporary)) is not None:
        return holders == _holders_of_unheld_base()
    return storages.tensor_count(temporary.untyped_storage()) == 1


def _holders_of_base(view: Tensor) -> tuple[int, int] | None:
    base = base_of(view)
    return None if base is None else (sys.getrefcount(base), loop.use_count(base))


@cache
def _holders_of_unheld_base() -> tuple[int, int] | None:
    with no_modes_with_grad():
        return _holders_of_base(torch.zeros(1, device="cpu")[:])


def _is_bare_write(frame: FrameType, call: Call) -> bool:
    """Whether the user's own statement makes this call, keeps nothing of it, and may have meant another tensor."""
    if not places.is_users(frame):
        return False
    if bytecode.assigns_item(frame):
        return call.operator == "aten::__setitem__" and _MEANT_AS_SCRATCH.isdisjoint(bytecode.names_called(frame))
    if not _is_statement(frame, call):
        return False
    is_method = call.route.style is Style.METHOD
    return _MEANT_AS_SCRATCH.isdisjoint((bytecode.names_called if is_method else bytecode.names_in_arguments)(frame))


def _is_statement(frame: FrameType, call: Call) -> bool:
    """The name tells the user's own call from one that native code makes on the way."""
    return bytecode.drops_result(frame) and bytecode.names_called(frame)[:1] == [_name_of(call)]


def _name_of(call: Call) -> str:
    return call.route.path.rpartition(".")[2]


def _flag_lost_write(call: Call) -> None:
    target = call.tensors(WRITTEN)[0]
    if target.numel():
        LOST_WRITE.flag(f"it writes to a temporary copy of size {tuple(target.shape)}, which nothing reads afterwards")


_EASILY_TAKEN_FOR_IN_PLACE = """
    masked_fill masked_scatter index_fill index_add index_copy index_put scatter scatter_add
    clamp clamp_min clamp_max clip nan_to_num
"""
"""Arithmetic is left out, since benchmarks and warm-ups drop its results all the time."""


@DROPPED_RESULT.after(
    *aten(_EASILY_TAKEN_FOR_IN_PLACE),
    when=_results_kept.elsewhere,
    overload_filter=lambda each: not each.having(WRITTEN),
)
def check_result_is_kept(call: Call, /) -> None:
    if (frame := frames.of_hooked_call()) is None:
        return
    is_dropped = places.is_users(frame) and _is_statement(frame, call)
    if not is_dropped or bytecode.is_operand_idle(frame, of_argument=call.route.style is not Style.METHOD):
        _results_kept.add(frame)
    elif is_real(call["self"]):
        name, size = _name_of(call), tuple(call["self"].shape)
        DROPPED_RESULT.flag(
            f"the result is dropped, and the tensor of size {size} stays as it was",
            remedy=f"assign the result, or call {name}_",
        )
