"""The context variables of the thread that called backward, as autograd's device threads can see them."""

from __future__ import annotations

from contextvars import Context, ContextVar
from typing import TypeVar

from safetensorops._compat import private

Value = TypeVar("Value")

_KEY = "context"  # under which torch leaves a copy in the state that it hands to those threads
_is_stashed = private.optional("torch._C._is_key_in_tls", lambda key: False)
_stashed = private.optional("torch._C._get_obj_in_tls", lambda key: None)


def value_of(variable: ContextVar[Value]) -> Value | None:
    """None outside backward, and where torch keeps no such copy."""
    context = _stashed(_KEY) if _is_stashed(_KEY) else None
    return context.get(variable) if isinstance(context, Context) else None
