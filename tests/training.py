"""What the tests of the rules on training share."""

import inspect

import pytest

import safetensorops
from safetensorops._runtime import engine


def found_in(program, *rules, **options):
    """The findings of a program under the guards. The test is skipped if one of these rules is off on this torch."""
    for rule in rules:
        if reason := engine.why_inactive(rule):
            pytest.skip(reason)
    safetensorops.install(**options)
    program()
    return safetensorops.findings()


def rules_of(findings):
    return [finding.rule for finding in findings]


def line_with(program, text):
    """The place of the first line of a function that has this text, as a finding would give it."""
    lines, start = inspect.getsourcelines(program)
    number = next(at for at, line in enumerate(lines, start) if text in line and not line.startswith("@"))
    return f"{program.__code__.co_filename}:{number}"


def collector():
    """A list of programs, and a decorator that adds to it."""
    programs = []
    return programs, lambda program: programs.append(program) or program
