"""Getting data into torch, where the time goes to many small tensors that borrow their memory."""

import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SAMPLES = np.ones((512, 128), "float32")


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.from_numpy(self.rows[index])


def epoch_over(rows):
    loader = torch.utils.data.DataLoader(Rows(rows), batch_size=64)
    return lambda: sum(map(len, loader))


def mapped_samples():
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, SAMPLES)
        return np.load(file.name, mmap_mode="r")


def acting():
    policy = nn.Sequential(nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 4)).requires_grad_(False)
    return lambda: [policy(torch.from_numpy(row)).numpy() for row in SAMPLES[:20]]


def serving():
    message, x = bytearray(4 * 128 * 128), torch.ones(1, 128)

    def serve():
        weights = torch.frombuffer(message, dtype=torch.float32).view(128, 128)
        return [F.linear(x, weights) for _ in range(50)]

    return serve


def all_pipelines():
    return {
        "DataLoader over NumPy rows": epoch_over(SAMPLES),
        "DataLoader over a read-only map": epoch_over(mapped_samples()),
        "`from_numpy`, a small policy, `numpy()`": acting(),
        "A layer on `frombuffer` weights": serving(),
    }
