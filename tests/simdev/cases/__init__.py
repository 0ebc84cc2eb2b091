"""The catalogue of asynchronous copies that go wrong on plain torch, and of correct ones that resemble them."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.isolation import isolated
from tests.simdev import build, rigs


class Case(NamedTuple):
    kind: str
    rules: tuple[str, ...]
    function: Callable[[], None]
    simulated_only: bool = False
    """It uses the controls of the simulated device, or what only some backends have."""
    strict_waits: bool = False
    """It is correct, but the strict rule makes it wait."""

    @property
    def family(self):
        return self.function.__module__.rpartition(".")[2]

    def __str__(self):
        return f"{self.family}.{self.function.__name__}"

    def run(self, options, device="sim"):
        """In a child process, after `install(**options)` unless options is None."""
        if device == "sim":
            build()
        return isolated(self.function, options, around=partial(rigs.using, device))


_cases = []


def _declare(kind, *rules, **options):
    def register(function):
        _cases.append(Case(kind, rules, function, **options))
        return function

    return register


repaired = partial(_declare, "repaired")
"""`@repaired(rule)`: it fails an assert on plain torch, and under the rule it runs to its end."""

lookalike = partial(_declare, "lookalike")
"""`@lookalike(*rules)`: a correct program, which must neither wait nor be reported."""


def all_cases():
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return sorted(_cases, key=str)
