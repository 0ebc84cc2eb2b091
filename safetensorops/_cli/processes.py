"""Standing between a shell and a program without either noticing."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType

from safetensorops._cli.errors import UsageError
from safetensorops._findings.settings import VARIABLE

NO_HOOK = "safetensorops.pth is not in this Python's site-packages; install the package there with pip"

_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", *_FROM_KEYBOARD)
_HOOK_PROBE = "import sys; sys.exit(not any(hasattr(finder, 'starts_safetensorops') for finder in sys.meta_path))"


def has_startup_hook() -> bool:
    """Whether a fresh process of this Python obeys the variable."""
    probe = subprocess.run(
        [sys.executable, "-c", _HOOK_PROBE],
        env={**os.environ, VARIABLE: "off"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    return probe.returncode == 0


def supervise(command: list[str], environment: Mapping[str, str]) -> int:
    """Run a program to its end, passing signals on. The status is negative if a signal killed it."""
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None

    def pass_on(number: int, _: FrameType | None) -> None:
        if signal_name(number) not in _FROM_KEYBOARD or not _is_in_foreground():  # else the child has had it too
            child.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in signal.Signals if number.name in _PASSED_ON}
    try:
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def end_like(status: int) -> int:
    """Return an exit status, or die of the signal that the program died of."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file could replace the program's
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return 128 - status if status < 0 else status


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _is_in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
