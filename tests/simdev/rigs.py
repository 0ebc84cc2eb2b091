"""What a case needs of a device, so that the same program runs on the simulated one and on real ones.

A rig is named after a kind of device. "standin" is the rig for CUDA on the stand-in for its runtime, and
"sim-as-xpu" and its like rehearse a real rig on the simulated device.
"""

import ctypes
import importlib
import mmap
import weakref
from contextlib import contextmanager

import torch

from tests import standin
from tests.simdev import device as sim
from tests.standin import runtime

N = 256
REAL = ("cuda", "xpu", "mps")
REHEARSALS = tuple(f"sim-as-{kind}" for kind in REAL)

_FREED = -1.0
_SLOTS = 256


def is_present(kind):
    return hasattr(torch, "accelerator") and not standin.IS_LOADED and getattr(torch, kind).is_available()


class Simulated:
    kind, can_pin = "sim", True

    def __init__(self):
        sim.start()
        self.device = torch.device("sim", 0)

    def hold_back(self):
        """Make the current stream late. Here every stream is, until it is told to run."""

    def host(self, value):
        return torch.full((N,), value)

    resizable = host

    def filled(self, value):
        return resident(value)

    def is_behind(self):
        return sim.pending() > 0

    def catch_up(self):
        sim.run()
        assert sim.state.dangling == 0, "a copy ran against freed memory"

    def reserved_bytes(self):
        return sim.state.reserved_bytes


class Real:
    """A long kernel holds a stream back. Whatever might wait for the device is done before the first."""

    def __init__(self, kind, device=None):
        self.kind, self.can_pin, self.device = kind, kind != "mps", device or torch.device(kind, 0)
        self._stalls, self._freed = {}, []
        self._slots = list(torch.empty(_SLOTS, N, pin_memory=self.can_pin))
        self._registered, self._neighbours = self._register_some() if kind == "cuda" else ([], [])
        cached = [torch.empty(N, pin_memory=self.can_pin) for _ in range(2 * _SLOTS)]
        cached += [torch.zeros(N, device=self.device) for _ in range(2 * _SLOTS)]
        self._filled = {value: torch.full((N,), value).to(self.device) for value in (0.0, 1.0, 7.0)}
        self._load_kernels()
        torch.accelerator.synchronize()

    def filled(self, value):
        """A tensor that the current stream has yet to fill."""
        return self._filled[value].clone()

    def hold_back(self):
        stream = torch.accelerator.current_stream()
        key = stream.device_index, stream.stream_id
        if key not in self._stalls or self._stalls[key].query():
            self._launch_long_kernel()
            self._stalls[key] = stream.record_event()

    def host(self, value):
        """A slot of an arena that stays mapped, so that a copy which comes too late shows and does no harm."""
        slot = self._slots.pop().fill_(value)
        loan, poison = (ctypes.c_float * N).from_address(slot.data_ptr()), (ctypes.c_float * N)(*[_FREED] * N)
        weakref.finalize(loan, lambda: (ctypes.memmove(slot.data_ptr(), poison, 4 * N), self._freed.append(slot)))
        return torch.frombuffer(loan, dtype=torch.float32)

    def resizable(self, value):
        return self._registered.pop().fill_(value) if self._registered else torch.full((N,), value)

    def is_behind(self):
        return not all(stall.query() for stall in self._stalls.values())

    def catch_up(self):
        for index in {self.device.index, *(index for index, _ in self._stalls)}:
            torch.accelerator.synchronize(index)
        assert all((slot == _FREED).all() for slot in self._freed), "a copy wrote to freed memory"

    def reserved_bytes(self):
        return torch.mps.driver_allocated_memory() if self.kind == "mps" else torch.accelerator.max_memory_reserved()

    def _load_kernels(self):
        """CUDA loads a kernel at its first use, which may wait for the others."""
        ones = self._filled[1.0]
        _ = ones * 1, ones + 1, torch.cat([ones[:8], ones]), ones.int(), ones[::2].clone(), ones.nonzero()
        if self.kind == "cuda" and self.device.type == "cuda":
            torch.cuda._sleep(1)

    def _launch_long_kernel(self):
        if self.kind == "cuda":
            torch.cuda._sleep(2_000_000_000)  # clock cycles
        else:
            square = torch.eye(4096, device=torch.accelerator.current_stream().device)
            for _ in range(50):
                square = square @ square

    def _register_some(self):
        """They are never unregistered, since that waits for the device. No two share a page."""
        tensors = sorted((torch.empty(N) for _ in range(_SLOTS)), key=torch.Tensor.data_ptr)
        step = 3 * mmap.PAGESIZE // tensors[0].nbytes
        chosen = tensors[::step]
        del tensors[::step]
        for tensor in chosen:
            self._register(tensor)
        return chosen, tensors

    def _register(self, tensor):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))


class StandIn(Real):
    def __init__(self):
        runtime.start()
        super().__init__("cuda")

    def catch_up(self):
        runtime.catch_up()
        super().catch_up()
        assert runtime.state().illegal_calls == 0, "a call of the runtime was illegal"


class Rehearsal(Real):
    def __init__(self, kind):
        sim.start()
        sim.imitate(kind)
        super().__init__(kind, torch.device("sim", 0))

    def catch_up(self):
        super().catch_up()
        assert sim.state.dangling == 0, "a copy ran against freed memory"

    reserved_bytes = Simulated.reserved_bytes

    def _launch_long_kernel(self):
        sim.stall()

    def _register(self, tensor):
        sim.register(tensor)


current = None


@contextmanager
def using(name):
    global current
    kind = name.removeprefix("sim-as-")
    simulations = {"sim": Simulated, "standin": StandIn}
    current = simulations[name]() if name in simulations else Real(kind) if name == kind else Rehearsal(kind)
    yield


def numpy():
    """A machine that is lent for its GPU may lack NumPy, so the cases import it only as they run."""
    return importlib.import_module("numpy")


def device():
    return current.device


def stream():
    return torch.accelerator.current_stream()


def new_stream():
    return torch.Stream(current.device)


def hold_back():
    current.hold_back()


def resident(value=7.0):
    """A tensor on the device that has all its values. The makers below also hold the current stream back."""
    return torch.full((N,), value).to(current.device)


def on_device(value=7.0):
    tensor = current.filled(value)
    hold_back()
    return tensor


def host(value=7.0):
    """Host memory that is copied asynchronously and that torch does not protect."""
    hold_back()
    return current.host(value)


def resizable(value=7.0):
    """The same, from torch's own allocator. XPU has none such that it uploads asynchronously."""
    hold_back()
    return current.resizable(value)


def pinned(*shape):
    hold_back()
    return torch.full(shape or (N,), 7.0, pin_memory=current.can_pin)


def send(tensor):
    return tensor.to(current.device, non_blocking=True)


def fetch(tensor):
    return tensor.to("cpu", non_blocking=True)


def did_not_wait():
    assert current.is_behind(), "the host waited for the device"


def settle(*tensors, value=7.0):
    """Let the device catch up, then check that these tensors hold the value."""
    torch.empty(0)  # a free in flight is reported at the program's next operation
    current.catch_up()
    for tensor in tensors:
        assert (tensor.cpu() == value).all(), f"the values begin {tensor.cpu().flatten()[:2].tolist()}"
