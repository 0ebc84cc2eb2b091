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
    on: str = "sim cuda xpu mps"
    """The kinds of device on which it is what it claims to be. On "sim" alone it may use that device's controls."""
    devices: int = 1
    is_silent: bool = False
    """It is repaired without a finding, as by holding memory or sending a snapshot."""
    needs_core: bool = False
    """Its rule runs without the native core, but cannot see this."""
    strict_waits: bool = False
    """It is correct, but the strict rule makes it wait."""

    @property
    def family(self):
        return self.function.__module__.rpartition(".")[2]

    def __str__(self):
        return f"{self.family}.{self.function.__name__}"

    def is_for(self, rig):
        return rig.removeprefix("sim-as-") in self.on.split()

    def run(self, options, rig=None):
        """In a child process, after `install(**options)` unless options is None."""
        return run_on(rig or self.simulation, self.function, options)

    @property
    def simulation(self):
        return "sim" if self.is_for("sim") else f"sim-as-{self.on.split()[0]}"


def run_on(rig, function, options=None):
    if rig not in rigs.REAL:
        build()
    # A driver maps far more than it uses.
    return isolated(function, options, around=partial(rigs.using, rig), caps_memory=rig not in rigs.REAL)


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
