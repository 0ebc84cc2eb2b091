"""Correct, deterministic training programs. Each takes a scratch folder and returns all that it computed."""

import hashlib

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 3
CLASSES = 50


def fingerprint(value):
    """A hash of the exact bits of nested tensors and plain values."""
    return hashlib.sha256(b"".join(_parts(value))).hexdigest()


def _parts(value):
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype} {value.layout} {tuple(value.shape)}".encode()
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        if not dense.is_meta:
            # Not numpy() on the original: that would change its storage for good.
            copy = dense.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
            yield copy.view(torch.uint8).numpy().tobytes() if copy.numel() else b""
    elif isinstance(value, dict):
        yield from _parts(list(value.items()))
    elif isinstance(value, (list, tuple)):
        yield b"["
        for item in value:
            yield from _parts(item)
        yield b"]"
    elif isinstance(value, (bool, int, float, complex, str, torch.dtype, type(None))):
        yield repr(value).encode()


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2, padding=1, dilation=2, ceil_mode=True)),
        *(nn.Conv2d(6, 6, 1), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d((None, 5)), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(6, CLASSES)),
    )


def encoder():
    layers = [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(CLASSES, 16), *layers, nn.Flatten(0, 1), nn.Linear(16, CLASSES))


def images(count=4):
    return torch.randn(count, 3, 14, 14), torch.randint(CLASSES, (count,))


def tokens():
    return torch.randint(CLASSES, (2, 8)), torch.randint(CLASSES, (16,))


def classifying(model, make_batch):
    def compute_loss():
        inputs, labels = make_batch()
        return F.cross_entropy(model(inputs.to("cpu", non_blocking=True)).float(), labels)

    return compute_loss


def train(model, compute_loss, *, lr=1e-2, **options):
    """Take a few steps of AdamW, and return the losses."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, **options)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(compute_loss())
        assert losses[-1].isfinite(), "equal bits would prove little"
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]
