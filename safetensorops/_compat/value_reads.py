"""Noticing that a function looks at more of a tensor than its metadata."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from safetensorops._compat import private, switches
from safetensorops._compat.tensors import is_real

_FUNCTIONS_ON = private.optional("torch._C._EnableTorchFunction")
_modes = private.needed("torch.overrides._get_current_function_mode_stack")
_leaves = private.needed("torch.utils._pytree.tree_flatten")
_METADATA = frozenset(
    "__get__ __len__ __hash__ data_ptr dim element_size get_device is_complex is_conj is_contiguous is_floating_point "
    "is_neg is_same_size is_signed ndimension nelement numel result_type size stride".split()
)


class UnreadableError(Exception):
    """The function was about to read memory that is gone, or has yet to arrive."""


class ValueReads(TorchFunctionMode):
    """A mode that hides the function's calls from all other modes, as a check's own switch does."""

    def __init__(self, can_read: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.has_seen_one, self._can_read = _FUNCTIONS_ON is None, can_read
        self._belongs_on_stack = True

    def __enter__(self) -> None:
        if self._belongs_on_stack:
            super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        """The core also leaves and enters it round a signal handler or a collection, when torch may have popped it."""
        self._belongs_on_stack = any(mode is self for mode in _modes()[-1:])
        if self._belongs_on_stack:
            super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def during(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with switches.Switches(*filter(None, [lambda: self, _FUNCTIONS_ON])):
            return function(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with switches.torch_function_disabled():
            if getattr(function, "__name__", None) not in _METADATA:
                tensors = [value for value in _leaves((args, kwargs))[0] if is_real(value)]
                self.has_seen_one |= bool(tensors)
                if not all(map(self._can_read, tensors)):
                    raise UnreadableError
            return function(*args, **(kwargs or {}))
