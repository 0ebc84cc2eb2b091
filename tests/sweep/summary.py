"""Comparing the saved passes."""

import re
from collections import Counter, defaultdict

from tests.sweep.children import DEATHS
from tests.sweep.passes import load
from tests.sweep.settled import FAULTS_OF_TORCH, SETTLED

FALSE_REFUSAL = "works plain, but not guarded"
LOST_TYPE = "the error's type is no longer caught"
BUG = "a check failed"
COLUMNS = ("calls", "ok", "raised", "refused", "crash", "hang", "stray")


def complaint(name, plain, guarded, operator=None):
    """What is wrong with the guarded ending of a call, if anything."""
    if "bugs" in guarded:
        return BUG
    if guarded["end"] not in ("raised", "refused"):
        return None
    if any("MemoryError" in ending.get("types", ()) for ending in (plain, guarded)):
        return None  # the sweep's own cap, which an earlier call in the same child may have used up
    if plain["end"] == "ok":
        is_sound = re.fullmatch(r"recorded \d+", name) and operator not in FAULTS_OF_TORCH
        return FALSE_REFUSAL if is_sound or guarded.get("rule") not in SETTLED else None
    # With several faults, torch and the guards may each name another.
    has_one_fault = "guess" not in name and " and " not in name
    if plain["end"] == "raised" and has_one_fault and plain["types"][0] not in guarded["types"]:
        return LOST_TYPE
    return None


class Tally:
    """Of one pass."""

    def __init__(self):
        self.counts, self.settled, self.listed = Counter(), Counter(), defaultdict(lambda: defaultdict(list))

    def add(self, operator, name, ending, plain=None):
        self.counts.update(["calls", ending["end"], *(["stray"] if "stray" in ending else [])])
        heading = ending["end"] if ending["end"] in DEATHS else plain and complaint(name, plain, ending, operator)
        if heading:
            argument = name.partition(": ")[2].partition(" ")[0]
            self.listed[heading][operator, argument].append((name, ending))
        elif plain and (plain["end"], ending["end"]) == ("ok", "refused"):
            self.settled[ending["rule"]] += 1
        if plain and plain["end"] in DEATHS:
            self.counts.update(["plain deaths", *([] if ending["end"] in DEATHS else ["prevented"])])


def summarise(folder, pattern):
    """Print the deaths, the complaints and the totals. Return an exit status."""
    operators = sorted(path.stem for path in folder.glob("plain/*.json") if re.search(pattern, path.stem))
    if not operators:
        print(f"{folder} holds no plain results for these operators")
        return 2
    tallies, reached = defaultdict(Tally), 0
    for operator in operators:
        plain = load(folder, "plain", operator)
        reached += any(ending["end"] == "ok" for ending in plain.values())
        for name, ending in plain.items():
            tallies["plain"].add(operator, name, ending)
        for mode in ("guarded", "strict"):
            for name, ending in (load(folder, mode, operator) or {}).items():
                tallies[mode].add(operator, name, ending, plain.get(name))
    for mode, tally in tallies.items():
        for heading, groups in sorted(tally.listed.items()):
            _print_list(f"{mode}: {heading}", groups)
        for rule, count in tally.settled.most_common():
            print(f"{mode}: {rule} refuses {count} calls that return on plain torch, which {SETTLED[rule].harm}")
    _print_totals(
        tallies, f"{len(operators)} operators, {reached} reached with a call that returns; results in {folder}"
    )
    return int(any(heading not in DEATHS for tally in tallies.values() for heading in tally.listed))


def _print_totals(tallies, title):
    print(f"\n{title}")
    for mode, tally in tallies.items():
        if deaths := tally.counts["plain deaths"]:
            prevented = tally.counts["prevented"]
            print(f"{mode} prevents {prevented} of {deaths} deaths ({prevented / deaths:.1%})")
    print(" " * 8, *(f"{column:>8}" for column in COLUMNS))
    for mode, tally in tallies.items():
        print(f"{mode:8}", *(f"{tally.counts[column]:8}" for column in COLUMNS))


def _print_list(title, groups):
    """One example for each argument of each operator."""
    print(f"\n{title} ({sum(map(len, groups.values()))} calls)")
    for (operator, _), found in groups.items():
        name, ending = found[0]
        why = ending.get("bugs") or f"{ending.get('rule', '')} {ending.get('why') or ending['types'][0]}"
        print(f"  {len(found):4} x {ending.get('call', operator)}  <{name}>  {why}")
