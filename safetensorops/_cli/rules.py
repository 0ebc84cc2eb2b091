"""List the rules, or explain one."""

from __future__ import annotations

import argparse
import difflib
import textwrap
from typing import TYPE_CHECKING

from safetensorops._cli.errors import UsageError
from safetensorops._findings.wording import aligned
from safetensorops._runtime import activation

if TYPE_CHECKING:
    from safetensorops._checking.rule import Rule

_WIDTH = 100
_TARGETS_SHOWN = 12


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the rule to explain")


def execute(arguments: argparse.Namespace) -> int:
    activation.load_project()
    from safetensorops._runtime.engine import RULES

    if arguments.name is None:
        rows = [(rule.name, tier(rule), rule.summary) for rule in RULES.values()]
        print("\n".join(aligned([("RULE", "TIER", "WHAT GOES WRONG"), *rows])))
        return 0
    name = arguments.name.strip().lower()
    if name not in RULES:
        guesses = difflib.get_close_matches(name, RULES, n=1)
        hint = f"did you mean {guesses[0]}?" if guesses else f"the rules are {', '.join(RULES)}"
        raise UsageError(f"unknown rule {arguments.name!r}; {hint}")
    print(_explained(RULES[name]))
    return 0


def tier(rule: Rule) -> str:
    return "strict" if rule.strict else "default"


def _explained(rule: Rule) -> str:
    targets = list(dict.fromkeys(str(target) for guard in rule.guards for target in guard.targets))
    more = f" and {len(targets) - _TARGETS_SHOWN} more" if len(targets) > _TARGETS_SHOWN else ""
    paragraphs = [
        f"{rule.name} ({tier(rule)} tier): {rule.summary}",
        rule.explanation,
        f"Remedy: {rule.remedy}.",
        f"Hooks: {', '.join(targets[:_TARGETS_SHOWN]) or 'those of the rules that it widens'}{more}.",
        f"To turn it off: SAFETENSOROPS={rule.name}=off",
    ]
    return "\n\n".join(
        textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False) for paragraph in paragraphs if paragraph
    )
