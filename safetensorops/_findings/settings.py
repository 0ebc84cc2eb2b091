"""What the user asked for, in code, in a variable or in a file, and what that means for each rule."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from safetensorops._findings.interruptions import is_interruption
from safetensorops._findings.wording import printable

VARIABLE = "SAFETENSOROPS"
CAP_VARIABLE = "SAFETENSOROPS_MAX_HELD_BYTES"

Policy = Literal["raise", "warn", "log", "off"]
POLICIES = ("raise", "warn", "log", "off")
"""From the hardest to the softest."""

_SWITCHES = ("strict", "repair")

_ON = "on"  # switched on, under whatever policy applies otherwise
_WORDS = {
    **{policy: policy for policy in POLICIES},
    **dict.fromkeys(("1", "true", "on", "yes"), _ON),
    **dict.fromkeys(("0", "false", "no"), "off"),
}

_THIRD_PARTY_NAME = r"[a-z0-9][a-z0-9_.-]*/[a-z0-9][a-z0-9_.-]*"  # in lower case, as the variable is read

_DEFAULT_CAP = 1 << 30
_SIZE = r"(?P<number>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(?:(?P<prefix>[kmgtp])i?)?(?:b|bytes?)?"
_UNITS = {prefix: 1024**power for power, prefix in enumerate((None, *"kmgtp"))}


class SettingsError(ValueError):
    """A mistake in a variable or in the project's file. The message says where it is."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Options(NamedTuple):
    """One layer of settings. None leaves the choice to the layer beneath."""

    policy: str | None = None
    strict: bool | None = None
    rules: tuple[tuple[str, str], ...] = ()
    repair: bool | None = None

    @property
    def is_kill_switch(self) -> bool:
        return self.policy == "off" and not self.rules


class Policies(dict[str, str]):
    """The policy of each rule that is on."""

    repair = True
    """Whether guards may rewrite, move, hold or wait."""
    strict = False
    """Whether the strict tier is on."""


def from_arguments(policy: object, strict: object, rules: object, repair: object = None) -> Options:
    if policy is not None and policy not in POLICIES:
        raise ValueError(f"unknown policy {policy!r}; choose from {', '.join(POLICIES)}")
    if strict is not None and not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r}")
    if repair is not None and not isinstance(repair, bool):
        raise TypeError(f"repair must be True or False, not {repair!r}")
    if rules is None:
        rules = {}
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must map rule names to policies, as in {{'pool-arguments': 'off'}}, not {rules!r}")
    for name, choice in rules.items():
        if choice not in POLICIES:
            raise ValueError(f"unknown policy {choice!r} for rule {name!r}; choose from {', '.join(POLICIES)}")
    return Options(policy, strict, tuple(rules.items()), repair)


def parse(text: str) -> Options:
    """Read settings as the variable spells them: `warn,strict,repair=off,pool-arguments=off`."""
    policy: str | None = None
    switches: dict[str, bool] = {}
    rules: dict[str, str] = {}
    for item in filter(None, (item.strip() for item in text.lower().split(","))):
        name, equals, value = (part.strip() for part in item.partition("="))
        word = _WORDS.get(value if equals else name)
        if name in _SWITCHES and (not equals or word in (_ON, "off")):
            switches[name] = word != "off"
        elif word is None or name in _SWITCHES:
            raise ValueError(
                f"unknown setting {item!r} in {text!r}; separate any of these with commas: "
                f"{', '.join(_WORDS)}, strict, repair=off, RULE=POLICY"
            )
        elif equals:
            rules[name] = word
        elif word != _ON or policy is None:
            policy = word
    return Options(policy, switches.get("strict"), tuple(rules.items()), switches.get("repair"))


def from_variable(text: str) -> Options:
    try:
        return parse(text)
    except ValueError as error:
        if is_interruption(error):
            raise
        raise SettingsError(f"{VARIABLE}: {error}") from None


def max_held_bytes() -> int:
    """The cap on the memory that is held for copies in flight. Every prefix is a power of 1,024."""
    text = os.environ.get(CAP_VARIABLE, "").strip()
    if not text:
        return _DEFAULT_CAP
    if match := re.fullmatch(_SIZE, text.lower()):
        size = float(match["number"]) * _UNITS[match["prefix"]]
        if size < 2**64 and (match["prefix"] or size.is_integer()):  # a bare 1.5 has lost its unit
            return int(size)
    raise SettingsError(
        f"{CAP_VARIABLE}: {text!r} is not a size; give a whole number of bytes, or one such as 512M or 1.5G"
    )


def is_third_party(name: object) -> bool:
    """Whether a rule's name has the form `vendor/rule`. Settings may name such a rule before it is registered."""
    return isinstance(name, str) and re.fullmatch(_THIRD_PARTY_NAME, name) is not None


def check_rule_names(names: Iterable[str], known: Collection[str], source: object = None) -> None:
    for name in names:
        if name not in known and not is_third_party(name):
            complaint = unknown("rule", name, sorted(known))
            raise SettingsError(f"{source}: {complaint}") if source else ValueError(complaint)


def unknown(kind: str, name: object, valid: Sequence[str]) -> str:
    import difflib  # here, to keep it out of start-up

    hint = "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(str(name), valid, 1))
    return f"unknown {kind} {name!r}{hint}; the {kind}s are {', '.join(valid)}"


def overlay(lower: Options, upper: Options) -> Options:
    """Apply `upper` over `lower`. A rule that is off stays off unless `upper` names it."""
    rules = dict(lower.rules)
    policy = upper.policy or lower.policy
    if upper.policy == _ON:
        policy = None if lower.policy == "off" else lower.policy
    elif upper.policy == "off":
        rules = {name: word for name, word in rules.items() if word == "off"}
    elif upper.policy is not None:
        followers = {"off": "off", "warn": upper.policy, "log": upper.policy}  # these still count as softened by name
        rules = {name: followers.get(word, _ON) for name, word in rules.items()}
    rules.update((name, word) for name, word in upper.rules if word != _ON or rules.get(name, "off") == "off")
    strict = lower.strict if upper.strict is None else upper.strict
    return Options(policy, strict, tuple(rules.items()), lower.repair if upper.repair is None else upper.repair)


def overrule(lower: Options, variable: Options) -> Options:
    """Apply the variable's words. Its policy softens any rule, but hardens none that `lower` has softened by name."""
    options = overlay(lower, variable)
    if variable.policy not in ("raise", "warn"):
        return options
    named = dict(variable.rules)
    softer = POLICIES[POLICIES.index(variable.policy) + 1 :]
    kept = {name: word for name, word in lower.rules if word in softer and name not in named}
    return options._replace(rules=tuple({**dict(options.rules), **kept}.items()))


def resolve(installed: Options, scoped: Options, variable: Options, tiers: Mapping[str, bool]) -> Policies:
    """The policy of each rule that is on. `tiers` says of every registered rule whether it is strict."""
    options = overlay(installed, scoped)
    if scoped.policy == "off":  # a local suppression of every rule, which the variable's policy leaves alone
        options = options._replace(rules=(*((name, "off") for name in tiers), *options.rules))
    options = overrule(options, variable)
    general = options.policy or "raise"
    words = {name: general for name, strict in tiers.items() if options.strict or not strict}
    words.update((name, word) for name, word in options.rules if name in tiers)
    when_on = "raise" if general == "off" else general
    policies = Policies({name: when_on if word == _ON else word for name, word in words.items() if word != "off"})
    policies.repair, policies.strict = options.repair is not False, bool(options.strict)
    return policies
