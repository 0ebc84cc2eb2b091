"""The catalogue on each real device that is present. The slow tests rehearse the same without one."""

from importlib.util import find_spec

import pytest
import torch

from tests import simdev, standin
from tests.simdev import checks, rigs
from tests.simdev.cases import all_cases
from tests.standin import runtime


def marks(rig):
    if rig == "standin":
        return [runtime.needed, pytest.mark.slow]
    if rig in rigs.REAL:
        return [pytest.mark.skipif(not rigs.is_present(rig), reason=f"there is no {rig} device")]
    return [simdev.needed, pytest.mark.slow]


def is_at_hand(rig):
    return standin.IS_LOADED if rig == "standin" else rig in rigs.REHEARSALS or rigs.is_present(rig)


def on_every_rig(kind):
    """A machine without a device gets one skip for it, not one for each case."""
    parameters = []
    for rig in (*rigs.REAL, *rigs.REHEARSALS, "standin"):
        cases = [case for case in all_cases() if case.kind == kind and case.is_for(rig)]
        for case in cases[: None if is_at_hand(rig) else 1]:
            parameters.append(pytest.param(case, rig, id=f"{rig}-{case}", marks=marks(rig)))
    return pytest.mark.parametrize(("case", "rig"), parameters)


def skip_unless_it_can_run(case, rig):
    if rig in rigs.REAL and getattr(torch, rig).device_count() < case.devices:
        pytest.skip(f"it needs {case.devices} devices")
    if case.needs_numpy and find_spec("numpy") is None:
        pytest.skip("it needs NumPy")


@on_every_rig("repaired")
def test_hazard_goes_wrong_and_is_repaired_on_hardware(case, rig):
    skip_unless_it_can_run(case, rig)
    checks.goes_wrong_unguarded(case, rig)
    checks.is_repaired(case, rig)


@on_every_rig("lookalike")
def test_lookalike_is_left_alone_on_hardware(case, rig):
    skip_unless_it_can_run(case, rig)
    checks.is_left_alone(case, rig)


@on_every_rig("noticed")
def test_hazard_is_noticed_on_hardware(case, rig):
    skip_unless_it_can_run(case, rig)
    checks.is_noticed(case, rig)
