"""The tracker that every rule needs: it keeps signal handlers and finalizers clear of a check's switches."""

from __future__ import annotations

from safetensorops._checking.rule import Tracker
from safetensorops._hooks import interlopers

INTERLOPERS = Tracker("interlopers", on_switch=interlopers.switch)


@INTERLOPERS.before("_signal.signal")
def shield_handler(_signal_number: object, handler: object, /) -> None:
    interlopers.shield(handler)
