"""The four founding kinds of fault, as the demo runs them. An assert fails where torch goes wrong in silence."""

from contextlib import suppress

import numpy as np
import torch
from torch import nn

from tests.simdev import device


def failed_resize():
    """A resize that fails keeps its new shape"""
    t = torch.from_numpy(np.ones(4))
    with suppress(RuntimeError):
        t.resize_(10_000_000)
    t.zero_()


def borrowed_data():
    """`.data =` aliases memory that its owner then frees"""
    weight, message = nn.Parameter(torch.zeros(4096)), bytearray(np.ones(4096, "float32"))
    weight.data = torch.frombuffer(message, dtype=torch.float32)
    with suppress(BufferError):
        message.clear()
    assert weight.tolist() == [1.0] * 4096, "the weights come from freed memory"


def dropped_transfer():
    """The result of an asynchronous copy is dropped (on a simulated device)"""
    device.start()
    device.state.pins_results = False
    torch.ones(4096, device="sim").to(torch.tensor(0.0), non_blocking=True)
    device.run()
    assert not device.state.dangling, "the device wrote to freed memory"


def impossible_pool():
    """A pooling layer is built with impossible arguments"""
    nn.AdaptiveAvgPool2d((-5, 7))
    raise AssertionError("the layer was accepted, and the mistake waits for its first batch")
