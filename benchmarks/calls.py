"""Single calls on tensors so small that torch does almost no work, which is where a hook shows most."""

import itertools
import timeit
from typing import NamedTuple

import numpy as np
import torch

OPERANDS = "a, b, c = torch.ones(16), torch.ones(16), torch.ones(16)"
SAMPLE_SECONDS = 2e-4  # short enough to fall between interruptions


class Call(NamedTuple):
    statement: str
    setup: str = ""
    note: str = ""

    @property
    def label(self):
        return f"`{self.statement}`{self.note and f', {self.note}'}"

    def timer(self):
        """Operands are made afresh for each sample, so that no call's marks on a tensor slow down another."""
        namespace = {"torch": torch, "F": torch.nn.functional, "nn": torch.nn, "np": np, "aten": torch.ops.aten}
        namespace["numbers"] = itertools.count(3)
        timer = timeit.Timer(self.statement, f"{OPERANDS}\n{self.setup}\n{self.statement}", globals=namespace)
        number = max(5, int(SAMPLE_SECONDS / min(timer.repeat(5, 20)) * 20))
        return lambda: min(timer.repeat(5, number)) / number


IMAGE = "x = torch.ones(1, 2, 8, 8)"

COMPARED = [Call("a + b"), Call("a.to(torch.float64)"), Call("torch.from_numpy(array)", "array = np.ones(16)")]
"""These are also timed under the other ways to watch torch."""

OTHERS = [
    Call("torch.add(a, b)"),
    Call("aten.add.Tensor(a, b)"),
    Call("a.copy_(b)"),
    Call("a.add_(b)"),
    Call("left.mul_(right)", "left, right = torch.ones(4, 4).chunk(2, 1)", "halves of one storage"),
    Call("a[3]"),
    Call("a[3] = 1.0"),
    Call("F.embedding(ids, table)", "ids, table = torch.arange(16), torch.ones(100, 4)"),
    Call("F.cross_entropy(x, y)", "x, y = torch.ones(4, 4), torch.arange(4)"),
    Call("F.max_pool2d(x, 2)", IMAGE),
    Call("F.max_pool2d(x, 2, next(numbers))", IMAGE, "a new signature each time"),
    Call('torch.div(i, i, rounding_mode="trunc")', "i = torch.arange(1, 17)"),
    Call('a.to("cpu", non_blocking=True)'),
    Call("torch.add(a, b, out=c)"),
    Call("torch.add(a, b, out=torch.empty(0))", note="growing"),
    Call("a.resize_(16)"),
    Call("torch.empty(0).resize_(16)", note="growing"),
    Call("a.set_(b)"),
    Call("a.data = b"),
    Call("a.numpy()"),
    Call("nn.MaxPool2d(2)"),
]
