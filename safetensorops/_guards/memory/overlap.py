"""What a call writes overlaps what it reads, or something else that it writes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.guards import EVERY_OPERATOR, Order, aten
from safetensorops._checking.rule import PASS_UNCACHED, Followup, Rule
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_dispatch_mode_on
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.memory import indexing
from safetensorops._hooks.triggers import OUT, READ, WRITTEN, may_overlap, selection_may_overlap
from safetensorops._memory import sharing
from safetensorops._memory.geometry import is_in_memory
from safetensorops._memory.sharing import Operand
from safetensorops._operators import aliasing
from safetensorops._operators.call import Call
from safetensorops._operators.schemas import Schema

OVERLAPPING_WRITE = Rule(
    "overlapping-write",
    summary="A call writes to memory that it has yet to read.",
    explanation="Torch looks for overlap only between dense tensors of one storage, and only in some operators. "
    "Elsewhere a kernel reads what it has just overwritten, so `x -= x[:, :1]` changes only the first column. This "
    "rule copies the operand first, which gives the result of separate tensors, as NumPy does.",
    remedy="clone() the operand, or assign the result instead of writing it in place; "
    "under torch.compile, see self-reading-kernel",
)

OVERLAPPING_RESULTS = Rule(
    "overlapping-results",
    summary="out= names the same memory for two results.",
    explanation="One result overwrites the other, and both names then hold the later one or a mixture. No order of "
    "writing can keep both.",
    remedy="give each result a tensor of its own",
)


class _Harm(IntEnum):
    """What an overlap would do to the result."""

    IF_CHANGED = 1
    """Which elements are touched depends on an index, or on strides that are too intricate."""
    SURE = 2


# overlapping-write


def _is_elementwise(schema: Schema) -> bool:
    return aliasing.may_misread(schema) and aliasing.is_elementwise(schema)


def _is_any_other(schema: Schema) -> bool:
    return aliasing.may_misread(schema) and not aliasing.is_elementwise(schema) and schema.operator != indexing.SETITEM


_OPTIONS: dict[str, Any] = {"cache_by_signature": True, "order": Order.LAST}


@OVERLAPPING_WRITE.before(
    EVERY_OPERATOR, overload_filter=_is_elementwise, when=may_overlap(WRITTEN, READ, unless_same=True), **_OPTIONS
)
@OVERLAPPING_WRITE.before(EVERY_OPERATOR, overload_filter=_is_any_other, when=may_overlap(WRITTEN, READ), **_OPTIONS)
def separate_operands(call: Call, /) -> object:
    sure = set(map(id, call.writes))
    # What is written only in some calls, such as a running statistic, is read in the others.
    written = [each._replace(is_written=id(each.tensor) in sure) for each in sharing.operands(call, WRITTEN)]
    return _separate(call, aliasing.kernel_of(call.schema), written + sharing.operands(call, READ))


@OVERLAPPING_WRITE.before(*aten("__setitem__"), when=selection_may_overlap("self", "index", "value"), **_OPTIONS)
def separate_assigned_value(call: Call, /, self: Tensor, index: Any) -> object:
    if not is_in_memory(self) or (target := indexing.reach(self, index)) is None:
        return PASS_UNCACHED
    read = [each for each in sharing.operands(call, READ) if each.name == "value" or each.tensor.dim() > 0]
    operator = "aten::copy_" if indexing.makes_view(index) else "aten::index_put_"
    answer = _separate(call, operator, [Operand.of("self[index]", None, target, is_written=True), *read])
    return PASS_UNCACHED if answer is None and indexing.depends_on_values(index) else answer


def _separate(call: Call, operator: str, operands: list[Operand]) -> object:
    """`operator` is the one whose kernel will run."""
    clashes: dict[str, tuple[_Harm, Operand, Operand]] = {}
    for written, read in sharing.neighbours(operands):
        if read.is_written or (overlap := written.region.overlaps_if_known(read.region)) is False:
            continue
        if None not in (written.position, read.position) and written.position != read.position:
            _notice_race(written, read)
            continue
        is_aligned = sharing.are_aligned(written, read)
        if _is_refused_by_torch(call, operator, written, read, is_aligned):
            return PASS_UNCACHED
        if not _is_harmless(call, operator, written, read, is_aligned):
            is_picked = aliasing.is_indexed(operator) or aliasing.picks_from(operator, read.name)
            harm = _Harm.IF_CHANGED if overlap is None or is_picked else _Harm.SURE
            if str(read) not in clashes or harm > clashes[str(read)][0]:
                clashes[str(read)] = harm, written, read
    return _with_copies(call, operator, clashes.values()) if clashes else None


def _notice_race(written: Operand, read: Operand) -> None:
    """The host takes the members of lists in order, so that a chain is sound there. A device takes them at once."""
    if not written.tensor.is_cpu and written.region.overlaps(read.region):
        OVERLAPPING_WRITE.notice(f"`{read}` overlaps `{written}`, and a device keeps no order among them")


def _is_refused_by_torch(call: Call, operator: str, written: Operand, read: Operand, is_aligned: bool) -> bool:
    """A copy would take that error away."""
    if aliasing.is_for_lists(operator) and not written.tensor.is_cpu:  # only the host calls the plain operator for each
        return False
    is_broadcast = read.tensor.numel() < written.tensor.numel() and not aliasing.is_indexed(operator)
    if is_broadcast and aliasing.expands_first(call.operator):
        return False
    refuses = aliasing.refuses_overlap(operator, read.name, is_aligned=is_aligned)
    return refuses and sharing.is_visible_to_torch(written, read)


def _is_harmless(call: Call, operator: str, written: Operand, read: Operand, is_aligned: bool) -> bool:
    if aliasing.reads_first(operator, read.name, read.tensor):
        return True
    if call.operator == indexing.SETITEM and read.name == "value" and _is_one_element_of(read, written):
        return True  # wherever it is written, it keeps its value
    if operator == "aten::copy_" and sharing.is_own_slice(written, read):
        return True
    return is_aligned and not aliasing.spoils_own_output(operator, read.name)


def _is_one_element_of(read: Operand, written: Operand) -> bool:
    return read.tensor.numel() == 1 and read.tensor.dtype == written.tensor.dtype


def _with_copies(call: Call, operator: str, clashes: Iterable[tuple[_Harm, Operand, Operand]]) -> Followup:
    harm, written, read = max(clashes := list(clashes), key=lambda clash: clash[0])
    fault = f"`{read}` overlaps `{written}`, which is written"
    if harm is _Harm.SURE and OVERLAPPING_WRITE.goes_unrepaired(fault):
        return Followup()
    if harm is _Harm.IF_CHANGED and is_dispatch_mode_on():
        return Followup()  # a trace must show the call as it is; the mode's own call of the operator comes here too
    # Autograd sees the copies, so gradients and tangents are those of separate tensors too.
    with nullcontext() if (is_repaired := OVERLAPPING_WRITE.may_repair()) else no_modes_no_grad():
        copies = [(read, sharing.copy_of(read.tensor)) for *_, read in clashes]

    def tell(_: object) -> None:
        is_fault = harm is _Harm.SURE or any(_has_mattered(call, operator, written, *each) for each in copies)
        if is_fault and not OVERLAPPING_WRITE.goes_unrepaired(fault):
            OVERLAPPING_WRITE.repaired(f"{fault}, so it was copied first")

    args, kwargs = sharing.with_others(call, copies) if is_repaired else (None, None)
    return Followup(args, kwargs, after=tell)


def _has_mattered(call: Call, operator: str, written: Operand, read: Operand, copy: Tensor) -> bool:
    """Whether the call has changed elements that it read. False on a device, where finding out would mean a wait."""
    with tolerating(RuntimeError, IndexError), no_modes_no_grad():  # not every dtype can be compared
        before, after = copy, read.tensor
        if read.tensor.is_cpu and aliasing.picks_from(operator, read.name):
            before, after = (_picked_from(source, call, written, read) for source in (before, after))
        return read.tensor.is_cpu and not torch.allclose(before, after, rtol=0, atol=0, equal_nan=True)
    return False


def _picked_from(source: Tensor, call: Call, written: Operand, read: Operand) -> Tensor:
    args, kwargs = sharing.with_others(call, [(read, source), (written, picked := written.tensor.new_empty(0))])
    call.route.native(*args, **kwargs)
    return picked


# overlapping-results


def _has_several_results(schema: Schema) -> bool:
    outs = [each for each in schema.parameters if OUT in each.roles]
    return len(outs) > 1 or any(each.type.startswith("List") for each in outs)


@OVERLAPPING_RESULTS.before(
    EVERY_OPERATOR, overload_filter=_has_several_results, when=may_overlap(OUT), cache_by_signature=True
)
def keep_results_apart(call: Call, /) -> object:
    outs = sharing.operands(call, OUT)
    if _report_overlap(outs, ""):
        return PASS_UNCACHED
    if len(set(map(id, call.outs))) == len(call.outs):
        return None

    def look_again(_: object) -> None:
        _report_overlap(sharing.operands(call, OUT), "; the write has happened")

    # One empty tensor may stand for all the results that were not asked for, and then it stays empty.
    return Followup(after=look_again)


def _report_overlap(outs: list[Operand], remark: str) -> bool:
    for first, second in sharing.neighbours(outs):
        if first.region.overlaps(second.region):
            OVERLAPPING_RESULTS.report(f"the results `{first}` and `{second}` share memory{remark}")
            return True
    return False
