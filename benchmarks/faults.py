"""The faults that the demo runs. An assert fails where torch goes wrong in silence."""

from contextlib import suppress

import numpy as np
import torch
from torch import nn

from tests.simdev import device


def best_weights_follow_training():
    """The best weights are kept without a copy, and restored after further steps"""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    best, best_weight = model.state_dict(), model.weight.clone()
    model(torch.ones(4)).backward()
    optimizer.step()
    model.load_state_dict(best)
    assert torch.equal(model.weight, best_weight), "the model still has its last weights, not its best"


def overlapping_write():
    """What is written overlaps what is read"""
    tokens = torch.arange(16).view(2, 8)
    tokens[:, 1:] = tokens[:, :-1]
    assert tokens[0].tolist() == [0, 0, 1, 2, 3, 4, 5, 6], f"the shifted tokens are {tokens[0].tolist()}"


def bad_token_id():
    """A token id is beyond the embedding table (on a simulated device)"""
    device.start()
    device.delay_asserts()
    embedding = nn.Embedding(100, 16).to("sim")
    ids = torch.tensor([5, 100, 7]).to("sim")
    embedding(ids).sum().item()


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


CRASH = """\
import ctypes
import torch

library = torch.library.Library("shop", "DEF")
library.define("gather(Tensor table, Tensor rows) -> Tensor")
library.impl("gather", lambda table, rows: ctypes.string_at(8), "CPU")  # a kernel with a bug

torch.ops.shop.gather(torch.ones(4, 3), torch.tensor([1, 9]))
"""
"""A crash that no rule knows of."""
