"""Switching the guards on because the variable says so."""

from __future__ import annotations

import os
import sys

from safetensorops._findings import settings
from safetensorops._findings.interruptions import is_interruption
from safetensorops._findings.reporting import logger
from safetensorops._findings.settings import VARIABLE, Options, SettingsError
from safetensorops._runtime import activation


def start() -> None:
    """Called when torch has been imported. Only a mistake in the settings stops the program."""
    try:
        options = settings.from_variable(os.environ.get(VARIABLE, ""))
        if options != Options() and not options.is_kill_switch:
            activation.reinstall()
    except SettingsError as error:
        print(error, file=sys.stderr)
        # Not an ordinary exception, which a `try` around the import would take for "torch is not installed".
        raise SystemExit(2) from None
    except Exception as error:
        if is_interruption(error):
            raise
        logger.exception("safetensorops could not start, and the program runs unguarded; please report this")


def read(text: str) -> Options:
    """Parse and check settings. This imports torch if they name a rule."""
    options = settings.parse(text)
    activation.checked_options(None, None, {name: "off" for name, _ in options.rules}, None)
    return options


def spell(options: Options) -> str:
    """The value of the variable that switches the guards on with these options."""
    words = [options.policy or "on"]
    if options.strict is not None:
        words.append("strict" if options.strict else "strict=off")
    if options.repair is not None:
        words.append("repair=on" if options.repair else "repair=off")
    return ",".join([*words, *(f"{name}={word}" for name, word in options.rules)])
