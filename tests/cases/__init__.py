"""The catalogue of programs that go wrong on plain torch, and of correct ones that resemble them.

test_cases.py runs each in a child process. A module is one family of hazards.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import torch

BIG = 1 << 22  # elements: an overrun this long leaves the heap
SOME = 2000  # elements: too many for glibc's thread cache, so that a freed block is scribbled over


class Case(NamedTuple):
    kind: str
    rules: tuple[str, ...]
    function: Callable[[], None]
    needs: bool = True
    """False where this torch lacks something that the program uses."""
    hangs: bool = False
    """It spins on plain torch, so that run gets little time."""
    latent: bool = False
    """Plain torch ends it without a sign: the harm comes later, or depends on what lies in memory."""
    strict_refuses: bool = False
    """It is correct, or works by luck, but a strict rule objects."""
    slow: bool = False
    """It compiles for long, and so runs only with --slow."""

    @property
    def family(self):
        return self.function.__module__.rpartition(".")[2]

    def __str__(self):
        return f"{self.family}.{self.function.__name__}"


_cases = []


def _declare(kind):
    def with_rules(*rules, **options):
        def register(function):
            _cases.append(Case(kind, rules, function, **options))
            return function

        return register

    return with_rules


refused = _declare("refused")
"""`@refused(rule)`: it crashes, hangs or fails an assert on plain torch, and the rule raises."""

repaired = _declare("repaired")
"""`@repaired(rule)`: the same, but under the rule it runs to its end."""

noticed = _declare("noticed")
"""`@noticed(rule)`: the same, but the rule only makes a finding."""

lookalike = _declare("lookalike")
"""`@lookalike(*rules)`: a correct program that these rules could mistake. No rule may notice it."""


def all_cases():
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return sorted(_cases, key=str)


def rejected(call):
    """Make a call that cannot succeed and carry on, as a caller with a fallback would."""
    try:
        call()
    except (RuntimeError, ValueError, MemoryError):
        return
    raise AssertionError("the call should have failed")


def holds(tensor, values):
    expected = torch.as_tensor(values, dtype=tensor.dtype)
    assert tensor.shape == expected.shape, f"the shape is {tuple(tensor.shape)}"
    assert torch.equal(tensor, expected), f"the values begin {tensor.flatten()[:4].tolist()}"


def all_ones(values):
    """Compare without making a tensor, which could land in the freed block and refill it."""
    assert values.tolist() == [1] * SOME, "the values come from freed memory"


def free(tensor):
    tensor.untyped_storage().resize_(0)
