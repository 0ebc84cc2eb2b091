"""Comparing the saved passes."""

import re
from collections import Counter, defaultdict

from tests.sweep.children import DEATHS
from tests.sweep.passes import load

FALSE_REFUSAL = "works plain, but not guarded"
LOST_TYPE = "the error's type is no longer caught"
BUG = "a check failed"


def complaint(plain, guarded):
    """What is wrong with the guarded ending of a call, if anything."""
    if "bugs" in guarded:
        return BUG
    if guarded["end"] in ("raised", "refused"):
        if plain["end"] == "ok":
            return FALSE_REFUSAL
        if plain["end"] == "raised" and plain["types"][0] not in guarded["types"]:
            return LOST_TYPE
    return None


def summarise(folder, pattern):
    """Print the deaths, the complaints and the totals. Return an exit status."""
    operators = sorted(path.stem for path in folder.glob("plain/*.json") if re.search(pattern, path.stem))
    if not operators:
        print(f"{folder} holds no plain results for these operators")
        return 2
    totals, lists = defaultdict(Counter), defaultdict(lambda: defaultdict(list))
    for operator in operators:
        plain = load(folder, "plain", operator)
        for mode in ("plain", "guarded", "strict"):
            endings = plain if mode == "plain" else load(folder, mode, operator) or {}
            for name, ending in endings.items():
                totals[mode].update(["calls", ending["end"], *(["stray"] if "stray" in ending else [])])
                heading = ending["end"] if ending["end"] in DEATHS else None
                if heading is None and mode != "plain" and name in plain:
                    heading = complaint(plain[name], ending)
                if heading is not None:
                    argument = name.partition(": ")[2].split()[0]
                    lists[mode, heading][operator, argument].append((name, ending))
    for (mode, heading), groups in sorted(lists.items()):
        _print_list(f"{mode}: {heading}", groups)
    columns = ("calls", "ok", "raised", "refused", "crash", "hang", "stray")
    print(f"\n{len(operators)} operators, results in {folder}\n{'':8}", *(f"{column:>8}" for column in columns))
    for mode, counts in totals.items():
        print(f"{mode:8}", *(f"{counts[column]:8}" for column in columns))
    return int(any(heading not in DEATHS for _, heading in lists))


def _print_list(title, groups):
    """One example for each argument of each operator."""
    print(f"\n{title} ({sum(map(len, groups.values()))} calls)")
    for (operator, _), found in groups.items():
        name, ending = found[0]
        why = ending.get("bugs") or ending.get("why") or ending["types"][0]
        print(f"  {len(found):4} x {operator}({ending.get('call', '...')})  <{name}>  {why}")
