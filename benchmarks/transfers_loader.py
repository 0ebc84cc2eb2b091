"""A training loop fed by a pinned loader, with and without the guards: `python -m benchmarks.transfers_loader`."""

import argparse
import time
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import safetensorops
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import installed
from benchmarks.timing import median_ratio, median_time, sample_times

BATCH, FEATURES, CLASSES = 256, 1024, 10


def epoch_timer(device, steps):
    data = TensorDataset(torch.randn(steps * BATCH, FEATURES), torch.randint(CLASSES, (steps * BATCH,)))
    loader = DataLoader(data, BATCH, pin_memory=True, num_workers=2, persistent_workers=True)
    model = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.ReLU(), nn.Linear(FEATURES, CLASSES)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def sample():
        losses, start = [], time.perf_counter()
        for batch in loader:
            inputs, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach().to("cpu", non_blocking=True))
        getattr(torch, device.type).synchronize()
        assert torch.stack(losses).isfinite().all()
        return (time.perf_counter() - start) / steps

    return sample


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--steps", type=int, default=200, help="steps in one sample")
    parser.add_argument("--seconds", type=float, default=60, help="how long to measure")
    options = parser.parse_args()
    backend = getattr(torch, options.device.type, None)
    if backend is None or not backend.is_available():
        parser.exit(message=f"Not measured: there is no {options.device.type} device.\n")
    setups = {"plain": nullcontext, "default tier": installed, "strict tier": partial(installed, strict=True)}
    times = sample_times(setups, {"step": epoch_timer(options.device, options.steps)}, seconds=options.seconds)["step"]
    rows = [(name, duration(median_time(own)), ratio(median_ratio(own, times["plain"]))) for name, own in times.items()]
    print(table(("Setup", "Step", "Ratio"), rows))
    print(f"Findings: {len(safetensorops.findings())}")


if __name__ == "__main__":
    main()
