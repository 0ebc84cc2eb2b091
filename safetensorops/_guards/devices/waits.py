"""Making the host wait for copies on behalf of a rule."""

from __future__ import annotations

from safetensorops._checking.rule import Rule
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._guards.devices.ledger.records import Use

SYNCHRONISE = "synchronise the stream, or an event recorded after the copy, first"


def wait_for_copies(rule: Rule, copies: list[Use], fault: str) -> None:
    """Wait, if repairs are on, and make a finding if a copy is proven unfinished. `fault` may name its {bytes}."""
    if not copies:
        return
    if not rule.may_repair():
        for pending in LEDGER.unfinished(copies)[1][-1:]:
            rule.report(fault.format(bytes=pending.region.nbytes), cause=pending.place)
    elif (waited := LEDGER.wait_for(copies)) is not None:
        rule.repaired(f"{fault.format(bytes=waited.region.nbytes)}; the copy was waited for", cause=waited.place)
