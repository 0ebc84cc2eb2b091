"""What a case needs of a device, so that the same program runs on the simulated one and on real ones."""

import weakref
from contextlib import contextmanager

import torch

from tests.simdev import device as sim

N = 256


class Simulated:
    def __init__(self):
        sim.start()
        self.device = torch.device("sim", 0)

    def host(self, value=7.0):
        """Host memory that is copied asynchronously and that torch does not protect."""
        return torch.full((N,), value)

    def on_device(self, value=7.0):
        return torch.full((N,), value).to(self.device)

    def is_behind(self):
        return sim.pending() > 0

    def catch_up(self):
        sim.run()
        assert sim.state.dangling == 0, "a copy ran against freed memory"


class Real:
    """Making a tensor also holds the stream back with a long kernel, so that the next copy stays in flight."""

    def __init__(self, kind):
        self.device = torch.device(kind, 0)
        self._stall_ended = None

    def host(self, value=7.0):
        tensor = torch.full((N,), value)
        if self.device.type == "cuda":  # whose driver stages pageable memory
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
            weakref.finalize(tensor, runtime.cudaHostUnregister, tensor.data_ptr())
        return self._stalled(tensor)

    def on_device(self, value=7.0):
        return self._stalled(torch.full((N,), value, device=self.device))

    def is_behind(self):
        return not self._stall_ended.query()

    def catch_up(self):
        torch.accelerator.synchronize()

    def _stalled(self, result):
        if self._stall_ended is None or not self.is_behind():
            if self.device.type == "cuda":
                torch.cuda._sleep(2_000_000_000)  # clock cycles
            else:
                square = torch.eye(4096, device=self.device)
                for _ in range(50):
                    square = square @ square
            self._stall_ended = torch.accelerator.current_stream().record_event()
        return result


current = None


@contextmanager
def using(kind):
    global current
    current = Simulated() if kind == "sim" else Real(kind)
    yield


def device():
    return current.device


def host(value=7.0):
    return current.host(value)


def pinned(*shape):
    current.host()
    return torch.full(shape or (N,), 7.0, pin_memory=current.device.type != "mps")


def on_device(value=7.0):
    return current.on_device(value)


def send(tensor):
    return tensor.to(current.device, non_blocking=True)


def fetch(tensor):
    return tensor.to("cpu", non_blocking=True)


def did_not_wait():
    assert current.is_behind(), "the host waited for the device"


def settle(*tensors, value=7.0):
    """Let the device catch up, then check that these tensors hold the value."""
    current.catch_up()
    for tensor in tensors:
        assert (tensor.cpu() == value).all(), f"the values begin {tensor.cpu().flatten()[:2].tolist()}"
