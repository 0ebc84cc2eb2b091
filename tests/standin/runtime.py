"""The switches and counters of the stand-in, in a process that runs on it."""

import ctypes
from contextlib import contextmanager
from functools import cache

import pytest
import torch

from tests import standin

needed = pytest.mark.skipif(not standin.IS_LOADED, reason="it runs on the stand-in for CUDA: ./dev cuda")

_SWITCHES = "is_eager blocks_pageable_downloads".split()
_COUNTERS = """
    kernels uploads downloads device_copies replays host_waits stream_waits event_records queries illegal_calls contexts
    kernel_digest
""".split()


class State(ctypes.Structure):
    """Switches and counters; native/runtime.h explains them."""

    _fields_ = tuple((name, ctypes.c_int64) for name in (*_SWITCHES, *_COUNTERS))


@cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    library.standin_state.restype = ctypes.POINTER(State)
    return library


def state():
    return _library().standin_state().contents


def start(*, is_eager=False):
    torch.backends.cudnn.enabled = False
    state().is_eager = is_eager


def catch_up():
    """Let every stream finish, without the host knowing of it."""
    _library().standin_catch_up()


@contextmanager
def making(**counts):
    """Assert that a block makes exactly so many calls of some kinds. On a real device they cannot be counted."""
    before = {name: getattr(state(), name) for name in counts if standin.IS_LOADED}
    yield
    made = {name: getattr(state(), name) - count for name, count in before.items()}
    assert made == counts or not standin.IS_LOADED, f"it made {made}"
