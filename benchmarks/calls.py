"""Single calls on tensors so small that torch does almost no work, which is where a hook shows most."""

import timeit
from typing import NamedTuple

import numpy as np
import torch

OPERANDS = "a, b, c = torch.ones(16), torch.ones(16), torch.ones(16)"
SAMPLE_SECONDS = 2e-4  # short enough to fall between interruptions


class Call(NamedTuple):
    statement: str
    target: float | None = None
    """The most that the default tier may cost, as a ratio to plain torch."""
    setup: str = ""
    note: str = ""

    @property
    def label(self):
        return f"`{self.statement}`{self.note and f', {self.note}'}"

    def timer(self):
        """Operands are made afresh for each sample, so that no call's marks on a tensor slow down another."""
        namespace = {"torch": torch, "F": torch.nn.functional, "nn": torch.nn, "np": np}
        timer = timeit.Timer(self.statement, f"{OPERANDS}\n{self.setup}\n{self.statement}", globals=namespace)
        number = max(5, int(SAMPLE_SECONDS / min(timer.repeat(5, 20)) * 20))
        return lambda: min(timer.repeat(5, number)) / number


BUDGETED = [
    Call("a + b", 1.03),
    Call("torch.add(a, b)", 1.05),
    Call("a.to(torch.float32)", 1.05, note="no copy"),
    Call("a.to(torch.float64)", 1.05),
    Call("a.copy_(b)", 1.05),
    Call("F.max_pool2d(x, 2)", 1.10, "x = torch.ones(1, 2, 8, 8)"),
    Call('a.to("cpu", non_blocking=True)', 1.25),
    Call("torch.add(a, b, out=c)", 1.5),
    Call("a.resize_(16)", 1.6),
    Call("a.data = b", 2.0),
]

OTHERS = [
    Call("a[3]"),
    Call("a[3] = 1.0"),
    Call("a.add_(b)"),
    Call("torch.from_numpy(array)", setup="array = np.ones(16)"),
    Call("a.numpy()"),
    Call("a.set_(b)"),
    Call("torch.empty(0).resize_(16)", note="growing"),
    Call("torch.add(a, b, out=torch.empty(0))", note="growing"),
    Call("a.data = b", setup="a.requires_grad_(); loss = a * a", note="held by a graph"),
    Call('torch.div(i, i, rounding_mode="trunc")', setup="i = torch.arange(1, 17)"),
    Call("F.cross_entropy(x, y)", setup="x, y = torch.ones(4, 4), torch.arange(4)"),
    Call("nn.MaxPool2d(2)"),
]
