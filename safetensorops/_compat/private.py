"""Looking up torch's private APIs, so that one that is missing costs only the rules that need it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

USED: set[str] = set()
"""The path of each, for the tests to take away one by one."""

OPTIONAL_TARGETS: set[str] = set()
"""The operators and callables that the tested release of torch may lack. Any other absent target fails a test."""


class MissingApiError(Exception):
    """A check has met one. Its rule is then turned off."""


def find(path: str) -> Any:
    """What a dotted path names among the modules that are already imported; None if there is no such thing."""
    module, _, names = path.partition(":" if ":" in path else ".")
    found: Any = sys.modules.get(module)
    for name in filter(None, names.split(".")):
        found = getattr(found, name, None)
    return found


def optional(path: str, otherwise: Any = None) -> Any:
    """For one that can be done without."""
    USED.add(path)
    found = find(path)
    return otherwise if found is None else found


def optional_targets(*names: str) -> tuple[str, ...]:
    """Mark the names of operators or callables that only some releases, builds or backends of torch have."""
    OPTIONAL_TARGETS.update(names)
    return names


def needed(path: str) -> Callable[..., Any]:
    """For a function that cannot. Nothing is raised until it is called."""

    def call_if_present(*args: Any, **kwargs: Any) -> Any:
        if (function := find(path)) is None:
            raise MissingApiError(f"this torch has no {path}")
        return function(*args, **kwargs)

    function: Callable[..., Any] = optional(path, call_if_present)
    return function


def lacking(*paths: str) -> str | None:
    """For a rule's `unsupported`."""
    USED.update(paths)
    return next((f"this torch has no {path}" for path in paths if find(path) is None), None)


def is_native_class(kind: type) -> bool:
    return kind.__module__ == "torch._C"


def native_function(name: str) -> Any:
    """What `torch.<name>` was when torch was imported, if that is written in C++."""
    return find(f"torch._C._VariableFunctions.{name}")
