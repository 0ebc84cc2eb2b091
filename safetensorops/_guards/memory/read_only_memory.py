"""A tensor borrows memory that was never ours to write."""

from __future__ import annotations

import mmap

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.rule import Rule
from safetensorops._checking.scripts import follow_into_scripts
from safetensorops._compat import layout
from safetensorops._guards.memory import lenders
from safetensorops._hooks.triggers import Trigger, borrowed_read_only, read_only, watched
from safetensorops._memory.access import Access, Kind
from safetensorops._operators.selectors import ANY_ARGUMENT, Argument

_REMEDY = "write to a clone(), or use the out-of-place form of the operation"

READ_ONLY_MAPPING = Rule(
    "read-only-mapping",
    summary="A tensor that lies in a read-only memory map is written.",
    explanation="Torch has no read-only tensors. An in-place op on a data set that was opened with "
    "mmap_mode='r' hits a protected page and crashes the process.",
    remedy=_REMEDY,
    needs=(lenders.LOANS,),
    unsupported=layout.why_no_lenders,
)

READ_ONLY_BUFFER = Rule(
    "read-only-buffer",
    summary="A tensor that borrows from bytes, or from a read-only array, is written.",
    explanation="The write succeeds and changes an object that the rest of the program takes to be immutable. "
    "Many programs get away with it, so this is a strict rule.",
    remedy=_REMEDY,
    needs=(lenders.LOANS,),
    unsupported=layout.why_no_lenders,
    strict=True,
)


def _declare(rule: Rule, *, protected: bool) -> None:
    """Both rules work alike. They differ in whether the pages themselves are protected."""
    owner = mmap.mmap if protected else None

    def may_be_read_only(*arguments: Argument) -> Trigger:
        return borrowed_read_only(*arguments, owner=owner) | watched(lenders.noted.addresses, *arguments)

    follow_into_scripts(rule, may_be_read_only(ANY_ARGUMENT))
    rule.notes(
        *lenders.BUFFER_BORROWERS,
        *lenders.ARRAY_BORROWERS,
        by=causes.note_origin,
        when=read_only(ANY_ARGUMENT, owner=owner),
    )

    @on_access(rule, Kind.WRITE, may_be_read_only)
    def check_writes(writes: list[Access]) -> None:
        for write in writes:
            loan = lenders.loan_of(write.storage)
            if loan is None or not loan.is_read_only or not write.region.nbytes:
                continue
            if protected == (isinstance(loan.owner, mmap.mmap) and lenders.is_read_only(loan.owner)):
                rule.report(f"{write} lies in a read-only {loan.lender_type}", cause=loan.place)
                return


_declare(READ_ONLY_MAPPING, protected=True)
_declare(READ_ONLY_BUFFER, protected=False)
