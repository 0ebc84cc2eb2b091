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
    needs_kernels: bool = False
    """Its values come from kernels, which the stand-in does not run."""
    needs_numpy: bool = False
    is_only_prevented: bool = False
    """Its repair is a precaution, and without repairs the fault cannot be told from a correct program."""

    @property
    def family(self):
        return self.function.__module__.rpartition(".")[2]

    def __str__(self):
        return f"{self.family}.{self.function.__name__}"

    def is_for(self, rig):
        if rig == "standin":
            return self.is_for("cuda") and not self.needs_kernels
        return rig.removeprefix("sim-as-") in self.on.split() and not (rig == "sim-as-cuda" and self.is_for("standin"))

    def run(self, options, rig):
        """In a child process, after `install(**options)` unless options is None."""
        return run_on(rig, self.function, options)

    @property
    def simulations(self):
        """The stand-in where it can run the case. The simulated device takes the rest, and whatever is held only on a
        backend that, unlike CUDA, protects nothing."""
        rigs = ["standin"] if self.is_for("standin") else []
        if self.is_for("sim") and (not rigs or self.rules[0] in ("freed-in-flight", "moved-in-flight")):
            rigs.append("sim")
        return rigs or [f"sim-as-{self.on.split()[0]}"]


def run_on(rig, function, options=None):
    if rig.startswith("sim"):
        build()
    # A driver maps far more than it uses.
    return isolated(function, options, around=partial(rigs.using, rig), caps_memory=rig.startswith("sim"))


_cases = []


def _declare(kind, *rules, **options):
    def register(function):
        _cases.append(Case(kind, rules, function, **options))
        return function

    return register


repaired = partial(_declare, "repaired")
"""`@repaired(rule)`: it fails an assert on plain torch, and under the rule it runs to its end."""

noticed = partial(_declare, "noticed")
"""`@noticed(rule)`: it fails an assert with the guards too, but the rule makes a finding."""

lookalike = partial(_declare, "lookalike")
"""`@lookalike(*rules)`: a correct program, which must neither wait nor be reported."""


def all_cases():
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return sorted(_cases, key=str)
