"""Findings, their bounded log, and the exceptions that carry them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from safetensorops._findings.wording import printable


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place} in {self.function}"


@dataclass(frozen=True)
class Finding:
    """One unsafe operation at one place in the user's code. It holds no tensor."""

    rule: str
    operation: str
    message: str
    remedy: str
    file: str
    line: int
    cause: str | None = None
    """Where the trouble began, as "file:line", if that is not the place of the operation."""
    repaired: bool = False
    count: int = 1
    caller: str | None = None
    """If the place is in an installed package, the innermost line outside of those, as "file:line"."""
    stack: tuple[Frame, ...] = field(default=(), repr=False, compare=False)
    """The innermost frames outside torch, NumPy and the standard library. The place comes last."""

    def __str__(self) -> str:
        lines = [f"[{self.rule}] {self.operation}: {self.message}", f"  at: {self.file}:{self.line}"]
        if self.caller:
            lines.append(f"  called from: {self.caller}")
        if self.cause:
            lines.append(f"  cause: {self.cause}")
        lines.append(f"  remedy: {self.remedy}")
        return "\n".join(map(printable, lines))


class Verdict(NamedTuple):
    """What the settings made of one occurrence of a finding."""

    policy: str
    refused: bool


Key = tuple[str, str, int, bool, str]


def key_of(finding: Finding) -> Key:
    """Findings with the same key count as one. A repair must not hide a refusal on the same line."""
    return finding.rule, finding.file, finding.line, finding.repaired, finding.caller or ""


class FindingLog:
    """Findings, one per rule, place and caller, in order of first appearance."""

    PLACES_PER_RULE = 100  # per rule, so that a noisy rule cannot crowd out the others
    OTHER_PLACES = "<other places>"

    def __init__(self) -> None:
        self.entries: list[Finding] = []
        self._positions: dict[str, dict[Key, int]] = {}

    def __contains__(self, finding: Finding) -> bool:
        return key_of(finding) in self._positions.get(finding.rule, ())

    def add(self, finding: Finding) -> Finding:
        """Count `finding` and return its entry. Places for which there is no room share one."""
        positions = self._positions.setdefault(finding.rule, {})
        if key_of(finding) not in positions and len(positions) >= self.PLACES_PER_RULE:
            message = f"{finding.message} (the first of these, at {finding.file}:{finding.line})"
            finding = replace(finding, message=message, file=self.OTHER_PLACES, line=0, caller=None, stack=())
        position = positions.get(key_of(finding))
        if position is None:
            self.entries.append(finding)
            positions[key_of(finding)] = len(self.entries) - 1
            return finding
        first = self.entries[position]
        self.entries[position] = replace(first, count=first.count + 1)
        return self.entries[position]


class UnsafeOperationError(RuntimeError):
    """A call was refused because it would crash or corrupt data.

    `finding` is None only in a copy that was rebuilt from the text, as DataLoader does.
    """

    finding: Finding | None = None


class UnsafeOperationWarning(RuntimeWarning):
    """An unsafe call was found under the `warn` policy."""


# Where torch can reject the same call with another type, the refusal is of that type too.
# These are plain module-level classes because DataLoader pickles an error's class by name.


class UnsafeValueError(UnsafeOperationError, ValueError):
    pass


class UnsafeTypeError(UnsafeOperationError, TypeError):
    pass


class UnsafeIndexError(UnsafeOperationError, IndexError):
    pass


class UnsafeZeroDivisionError(UnsafeOperationError, ZeroDivisionError):
    pass
