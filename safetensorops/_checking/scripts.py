"""The rules on every operator, inside TorchScript.

A kernel for every operator would slow all calls. Instead, a script that is given a tensor of interest to a rule runs
under a dispatch mode, which sends each of its operators through `torch.ops`.
"""

from __future__ import annotations

from typing import Any

from safetensorops import _hooks
from safetensorops._checking.preconditions import CPP_CALLERS, SEEING_CPP
from safetensorops._checking.rule import Rule
from safetensorops._hooks.triggers import Trigger
from safetensorops._operators import dispatcher


def follow_into_scripts(rule: Rule, when: Trigger) -> None:
    """`when` is tried on the arguments of the script, and so should name ANY_ARGUMENT."""
    rule.before(*dispatcher.SCRIPT_CALLS, when=SEEING_CPP.when_set & when)(_show_operators)


def _show_operators(*_: Any, **__: Any) -> None:
    if CPP_CALLERS.is_on():
        dispatcher.pass_through_python(_hooks.on_call_exit)
