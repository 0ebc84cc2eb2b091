"""The catalogue on each real device that is present. The slow tests rehearse the same on the simulated one."""

import pytest
import torch

import safetensorops
from tests import simdev
from tests.simdev import checks, rigs
from tests.simdev.cases import all_cases, run_on


def marks(rig):
    if rig in rigs.REAL:
        return [pytest.mark.skipif(not rigs.is_present(rig), reason=f"there is no {rig} device")]
    return [simdev.needed, pytest.mark.slow]


def on_every_rig(kind):
    """A machine without a device gets one skip for it, not one for each case."""
    parameters = []
    for rig in (*rigs.REAL, *rigs.REHEARSALS):
        cases = [case for case in all_cases() if case.kind == kind and case.is_for(rig)]
        for case in cases[: None if rig in rigs.REHEARSALS or rigs.is_present(rig) else 1]:
            parameters.append(pytest.param(case, rig, id=f"{rig}-{case}", marks=marks(rig)))
    return pytest.mark.parametrize(("case", "rig"), parameters)


def skip_without_enough_devices(case, rig):
    if rig in rigs.REAL and getattr(torch, rig).device_count() < case.devices:
        pytest.skip(f"it needs {case.devices} devices")


@on_every_rig("repaired")
def test_hazard_goes_wrong_and_is_repaired_on_hardware(case, rig):
    skip_without_enough_devices(case, rig)
    checks.goes_wrong_unguarded(case, rig)
    checks.is_repaired(case, rig)


@on_every_rig("lookalike")
def test_lookalike_is_left_alone_on_hardware(case, rig):
    skip_without_enough_devices(case, rig)
    checks.is_left_alone(case, rig)


def prefetch_into_reused_memory(side, source):
    """As FSDP2 does, it orders the reuse of memory by itself, so that one block serves every step."""
    rigs.hold_back()
    for _ in range(16):
        side.wait_stream(rigs.stream())
        with side:
            batch = rigs.send(source)
            batch.copy_(source, non_blocking=True)
        rigs.stream().wait_stream(side)
        batch.mul_(2)
        del batch
    rigs.settle()
    return rigs.current.reserved_bytes()


def peak_memory_is_the_same():
    side, source = rigs.new_stream(), rigs.pinned(8 << 20)
    unguarded = prefetch_into_reused_memory(side, source)
    with safetensorops.guard():
        assert prefetch_into_reused_memory(side, source) == unguarded
    with safetensorops.guard(strict=True):  # which calls record_stream, and so shows that this test can tell
        assert prefetch_into_reused_memory(side, source) > unguarded


@pytest.mark.parametrize("rig", [pytest.param(rig, marks=marks(rig)) for rig in ("cuda", "xpu", "sim-as-cuda")])
def test_peak_memory_is_unchanged_on_hardware(rig):
    ending = run_on(rig, peak_memory_is_the_same)
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), ending.detail
