"""What must be true of a case, on whichever rig it runs."""

import inspect

from safetensorops._runtime import engine
from tests.simdev import rigs


def goes_wrong_unguarded(case, rig=None):
    ending = case.run(None, rig)
    # A real device that writes to freed memory may also take the process down.
    assert ending.outcome in ({"wrong", "crash"} if rig in rigs.REAL else {"wrong"}), f"{case}: {ending.detail}"


def is_repaired(case, rig=None):
    (rule,) = case.rules
    ending = case.run({"strict": engine.RULES[rule].strict}, rig)
    assert (ending.outcome, ending.bugs) == ("ok", ()), f"{case}: {ending.detail}"
    is_reported = rule != "freed-in-flight" and not case.is_silent
    assert {finding.rule for finding in ending.findings} == ({rule} if is_reported else set()), str(case)
    for finding in ending.findings:
        assert finding.repaired and finding.file in (inspect.getfile(case.function), rigs.__file__)
        assert finding.cause.startswith((inspect.getfile(case.function), rigs.__file__))


def is_left_alone(case, rig=None, *, strict=False):
    ending = case.run({"strict": strict}, rig)
    if strict and case.strict_waits:
        assert [finding.rule for finding in ending.findings] == ["exported-in-flight"], f"{case}: {ending.detail}"
    else:
        assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), f"{case}: {ending.detail}"
