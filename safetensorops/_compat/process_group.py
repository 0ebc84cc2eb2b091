"""Hearing when this process joins torch.distributed, which may be the only moment at which its rank is known."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safetensorops._compat import dynamo, private

_MODULE = "torch.distributed.distributed_c10d"


class _Listener:
    def __init__(self, original: Callable[..., object], callback: Callable[[], None]) -> None:
        self.original = original
        self._callback = dynamo.skipped_with_callees(callback)

    @dynamo.skipped
    def __call__(self, *args: Any, **kwargs: Any) -> object:
        result = self.original(*args, **kwargs)
        self._callback()
        return result


def on_change(callback: Callable[[], None] | None) -> None:
    """Call back whenever the default group is made or destroyed. None puts torch back as it was."""
    module, present = private.find(_MODULE), private.optional(f"{_MODULE}._update_default_pg")
    if isinstance(present, _Listener):
        if callback is None:
            module._update_default_pg = present.original
    elif present is not None and callback is not None:
        module._update_default_pg = _Listener(present, callback)
