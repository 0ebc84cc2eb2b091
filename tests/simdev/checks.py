"""What must be true of a case, on whichever rig it runs."""

import inspect

from safetensorops._runtime import engine
from tests.simdev import rigs


def goes_wrong_unguarded(case, rig):
    ending = case.run(None, rig)
    assert ending.outcome in _bad_outcomes(rig), f"{case}: {ending.detail}"


def _bad_outcomes(rig):
    """Only the simulated device survives each write to freed memory."""
    return {"wrong"} if rig.startswith("sim") else {"wrong", "crash"}


def _options(case):
    (rule,) = case.rules
    # A snapshot of a borrowed source would keep the rules on its lifetime from being tested.
    rules = {"overwritten-in-flight": "off"} if rule in ("freed-in-flight", "moved-in-flight") else {}
    return {"strict": engine.RULES[rule].strict, "rules": rules}


def _names_the_case(finding, case):
    files = inspect.getfile(case.function), rigs.__file__
    return finding.file in files and finding.cause.startswith(files)


def is_repaired(case, rig):
    (rule,) = case.rules
    ending = case.run(_options(case), rig)
    assert (ending.outcome, ending.bugs) == ("ok", ()), f"{case}: {ending.detail}"
    is_reported = rule != "freed-in-flight" and not case.is_silent
    assert {finding.rule for finding in ending.findings} == ({rule} if is_reported else set()), str(case)
    assert all(finding.repaired and _names_the_case(finding, case) for finding in ending.findings), ending.findings


def is_noticed(case, rig):
    ending = case.run({}, rig)
    assert (ending.outcome, ending.bugs) == ("wrong", ()), f"{case}: {ending.detail}"
    assert {finding.rule for finding in ending.findings} == set(case.rules), str(case)
    assert all(_names_the_case(finding, case) for finding in ending.findings), ending.findings


def is_only_reported_without_repairs(case, rig):
    """It goes as wrong as on plain torch, and what `raise` refuses, `log` reports."""
    options = {**_options(case), "repair": False}
    refused = case.run(options, rig)
    assert (refused.refused_by, refused.bugs) == (case.rules[0], ()), f"{case}: {refused.detail}"
    logged = case.run({**options, "policy": "log"}, rig)
    assert logged.outcome in _bad_outcomes(rig), f"{case}: {logged.detail}"
    if logged.outcome != "crash":
        assert case.rules[0] in {finding.rule for finding in logged.findings}, str(case)
        assert not any(finding.repaired for finding in logged.findings) and not logged.bugs


def is_left_alone(case, rig, **options):
    ending = case.run(options, rig)
    if options.get("strict") and case.strict_waits:
        assert ending.outcome == "wrong" and not ending.bugs, f"{case}: {ending.detail}"
    else:
        assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), f"{case}: {ending.detail}"
