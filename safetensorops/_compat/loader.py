"""The inside of a DataLoader's worker."""

from __future__ import annotations

from collections.abc import Callable

from safetensorops._compat import private

_MODULE = "torch.utils.data._utils.signal_handling"

Setup = Callable[[], object]


def wrap_signal_setup(wrap: Callable[[Setup], Setup]) -> None:
    """Replace the function with which a worker installs its handlers of fatal signals, if this torch has it."""
    if (original := private.optional(f"{_MODULE}._set_worker_signal_handlers")) is not None:
        private.find(_MODULE)._set_worker_signal_handlers = wrap(original)
