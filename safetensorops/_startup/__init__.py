"""Switching the guards on because the variable says so."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from safetensorops._findings import settings
from safetensorops._findings.reporting import logger
from safetensorops._findings.settings import VARIABLE, Options
from safetensorops._runtime import activation


def start() -> None:
    """Called when torch has been imported. Only a mistake in the variable stops the program."""
    text = os.environ.get(VARIABLE, "")
    try:
        _read_or_exit(text)
        if not _is_killed(text):
            activation.reinstall()
    except Exception:
        logger.exception("safetensorops could not start, and the program runs unguarded; please report this")


def read(text: str) -> Options:
    """Parse and check settings. This imports torch if they name a rule."""
    options = settings.parse(text)
    activation.checked_options(None, None, {name: "off" for name, _ in options.rules})
    return options


def spell(options: Options) -> str:
    """The value of the variable that switches the guards on with these options."""
    words = [options.policy or "on"]
    if options.strict is not None:
        words.append("strict" if options.strict else "strict=off")
    return ",".join([*words, *(f"{name}={word}" for name, word in options.rules)])


def _read_or_exit(text: str) -> Options:
    try:
        if not _is_killed(text):
            settings.max_held_bytes()
    except ValueError as error:
        _exit(str(error))
    try:
        return read(text)
    except ValueError as error:
        _exit(f"{VARIABLE}: {error}")


def _is_killed(text: str) -> bool:
    try:
        options = settings.parse(text)
    except ValueError:
        return False
    return options == Options() or (options.policy == "off" and not options.rules)


def _exit(complaint: str) -> NoReturn:
    # Not an ordinary exception, which a `try` around the import would take for "torch is not installed".
    print(complaint, file=sys.stderr)
    raise SystemExit(2) from None
