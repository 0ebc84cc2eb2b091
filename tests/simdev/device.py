"""Starts the device `sim`, and controls it."""

import ctypes
import types
from contextlib import contextmanager

import torch

from tests.simdev import build

_SWITCHES = """
    pins_results stages_pageable_uploads blocks_pageable_downloads gathers_on_host casts_blocking_on_host
    casts_non_blocking_on_host can_query_streams
""".split()
_COUNTERS = """
    dangling events records queries waits stream_waits illegal_calls kernels faults readbacks shares contexts
    device_bytes reserved_bytes
""".split()

# The switches that are on for each, as torch's source has it. They are not taken from the package, which they test.
_BACKENDS = {
    "cuda": "pins_results stages_pageable_uploads blocks_pageable_downloads gathers_on_host casts_blocking_on_host "
    "can_query_streams",
    "xpu": "pins_results stages_pageable_uploads gathers_on_host casts_blocking_on_host casts_non_blocking_on_host "
    "can_query_streams",
    "mps": "gathers_on_host casts_blocking_on_host casts_non_blocking_on_host",
}


class State(ctypes.Structure):
    """Switches and counters; native/streams.h explains them."""

    _fields_ = tuple((name, ctypes.c_int64) for name in (*_SWITCHES, *_COUNTERS))


def _device_module():
    module = types.ModuleType("torch.sim")
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda seed: None
    module.device_count = lambda: 2
    module.current_device = torch.accelerator.current_device_index
    module.device = lambda device: torch.accelerator.device_index(getattr(device, "index", device))
    return module


_library = state = None


def start():
    """Make `sim` this process's accelerator, which cannot be undone."""
    global _library, state
    if _library is None:
        _library = ctypes.PyDLL(str(build()))
        _library.sim_start.restype = ctypes.POINTER(State)
        torch.utils.rename_privateuse1_backend("sim")
        state = _library.sim_start().contents
        torch._register_device_module("sim", _device_module())
        torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def imitate(kind):
    """Behave as a real backend does, and have the guards take the device for one. Call it before any copy."""
    from safetensorops._compat.backends import TRAITS

    for switch in _SWITCHES:
        setattr(state, switch, switch in _BACKENDS[kind].split())
    TRAITS["sim"] = TRAITS[kind]
    if kind != "mps":
        torch.sim.current_stream, torch.sim.Event = torch.accelerator.current_stream, _OwnEvent


class _OwnEvent(getattr(torch, "Event", object)):  # the module is imported on releases where it cannot start
    """Like torch.cuda.Event, it does not touch the thread's current device."""

    def record(self, stream):
        with torch.accelerator.device_index(stream.device_index):
            super().record(stream)


def stall():
    """Queue a task that does nothing on the current stream."""
    stream = torch.accelerator.current_stream()
    order_from_cpp(stream, stream)


def run():
    """Let every stream catch up, without the host knowing of it."""
    _library.sim_run()


def step(count, stream=None):
    """Let one stream, by default the current one, run so many of its tasks."""
    stream = stream or torch.accelerator.current_stream()
    _library.sim_step(stream.device_index, stream.stream_id, count)


def order_from_cpp(waiter, other):
    """`waiter.wait_stream(other)` without torch's Python API, as a collective or an extension does it."""
    _library.sim_order(waiter.device_index, waiter.stream_id, other.stream_id)


def delay_asserts():
    """From now on a kernel that meets a bad value returns garbage and leaves the device unusable, as on CUDA."""
    _library.sim_delay_asserts()


def pending():
    return _library.sim_pending()


def register(tensor):
    """Pin a tensor's memory where it lies, as cudaHostRegister does."""
    _library.sim_register(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes))
    return tensor


def unregister(address):
    _library.sim_unregister(ctypes.c_void_p(address))


@contextmanager
def capture_from_cpp():
    """Capture the current stream without torch's Python API, as an extension might."""
    _library.sim_set_capturing(True)
    try:
        yield
    finally:
        _library.sim_set_capturing(False)
