"""The OpenMP runtime that torch has loaded. Torch makes its symbols global."""

from __future__ import annotations

from functools import cache

from safetensorops._system import raw_memory

_SETTINGS = ("max_threads", "num_threads"), ("dynamic", "dynamic"), ("max_active_levels", "max_active_levels")


def is_gnu() -> bool:
    """LLVM's and Intel's runtimes offer GNU's entry points beside their own."""
    has = raw_memory.integer_function
    return has("GOMP_barrier") is not None and has("__kmpc_barrier") is None


@cache
def thread_state() -> raw_memory.ThreadLocals | None:
    """Where GNU's runtime keeps each thread's pool of workers."""
    return raw_memory.thread_locals_beside("GOMP_barrier")


def forget_workers() -> None:
    """Make this thread new to the runtime, but for its settings. Its next parallel region starts a pool."""
    state = thread_state()
    if state is None or _call("omp_get_level") > 0:  # a region that is under way needs its team
        return
    block = state.of_this_thread()
    if block and block != state.initial:
        settings = {setter: _call(f"omp_get_{getter}") for getter, setter in _SETTINGS}
        block[:] = state.initial
        for setter, value in settings.items():
            _call(f"omp_set_{setter}", value)


def _call(name: str, *arguments: int) -> int:
    function = raw_memory.integer_function(name)
    assert function is not None, f"{name} is part of OpenMP 3"
    return function(*arguments)
