"""All rules: the package's own, and those that are registered later."""

from __future__ import annotations

import importlib
import pkgutil

from safetensorops import _guards
from safetensorops._checking import preconditions, scanning
from safetensorops._checking.rule import Rule

RULES: dict[str, Rule] = {}
TIERS: dict[str, bool] = {}
"""Whether each rule is strict."""


def register(rule: Rule) -> None:
    RULES[rule.name], TIERS[rule.name] = rule, rule.strict


def _own_rules() -> set[Rule]:
    names = [module.name for module in pkgutil.walk_packages(_guards.__path__, f"{_guards.__name__}.")]
    modules = [preconditions, scanning, *map(importlib.import_module, names)]
    return {value for module in modules for value in vars(module).values() if isinstance(value, Rule)}


for _rule in sorted(_own_rules(), key=lambda rule: rule.name):
    register(_rule)
