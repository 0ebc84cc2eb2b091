"""Training steps of models so small that the time goes to calls, not arithmetic."""

import torch
import torch.nn.functional as F
from torch import nn


def one_convolution():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 2))
    return model, torch.randn(1, 2, 8, 8), torch.randint(2, (1,))


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)),
    )
    return model, torch.randn(8, 3, 16, 16), torch.randint(10, (8,))


def transformer():
    layers = [nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(100, 32), *layers, nn.Flatten(0, 1), nn.Linear(32, 100))
    return model, torch.randint(100, (4, 16)), torch.randint(100, (64,))


def sharded_transformer():
    """As one rank of two. The other is torch's stand-in, so that no time goes to communication."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    (model, inputs, labels), mesh = transformer(), init_device_mesh("cpu", (2,))
    for part in (*model[1:3], model):
        fully_shard(part, mesh=mesh)
    return model, inputs, labels


def compiled_transformer():
    model, inputs, labels = transformer()
    return torch.compile(model), inputs, labels


def step_of(make_model, make_optimizer=torch.optim.SGD, **options):
    """A function that takes one step and returns the loss."""
    torch.manual_seed(0)
    model, inputs, labels = make_model()
    optimizer = make_optimizer(model.parameters(), **options)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.to("cpu", non_blocking=True)), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def all_steps():
    rate = 1e-6  # so that thousands of steps on one batch never reach denormal numbers, which are slow
    return {
        "Step of one convolution on one image": step_of(one_convolution, torch.optim.AdamW, lr=rate),
        "Step of a tiny CNN": step_of(cnn, lr=rate, momentum=0.9),
        "Step of a small transformer": step_of(transformer, torch.optim.AdamW, lr=rate),
        "Step under FSDP2": step_of(sharded_transformer, lr=rate),
        "Step with fused Adam": step_of(transformer, torch.optim.Adam, lr=rate, fused=True),
        "Step compiled by inductor": step_of(compiled_transformer, lr=rate),
    }
