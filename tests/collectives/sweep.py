"""Every collective with every layout. `python -m tests.collectives.sweep` prints what goes wrong on plain torch."""

import itertools
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

import safetensorops
from tests.collectives.calls import CALLS, Operands, collective_of
from tests.ranks import on_two_ranks

ROOM, START = 256, 5  # each tensor lies in more memory than it needs, so that an overrun harms nothing else

LAYOUTS = {
    "contiguous": lambda rows: (12, 6, 3, 1),
    "transposed": lambda rows: (1, rows, 2 * rows, 4 * rows),
    "channels_last": lambda rows: (12, 1, 6, 2),
    "gaps": lambda rows: (24, 12, 6, 2),
    "transposed_gaps": lambda rows: (1, rows + 1, 2 * rows + 2, 4 * rows + 4),
    "expanded": lambda rows: (6, 3, 0, 1),
}
IN_PLACE = ("broadcast", "all_reduce", "all_reduce_coalesced", "reduce")


class Layouts(NamedTuple):
    """Of one rank's operands. What is updated in place counts as an output."""

    output: str
    input: str


def all_in(name):
    return Layouts(name, name)


PLAIN = all_in("contiguous")


@cache
def filled(layout, times, first, is_repetitive):
    memory, sizes = np.full(ROOM, -first, np.float32), (4 * times, 2, 2, 3)
    strides = LAYOUTS[layout](sizes[0])
    places = as_strided(np.arange(ROOM)[START:], sizes, [stride * np.intp().itemsize for stride in strides]).copy()
    values = np.arange(48 * times).reshape(sizes) + first
    memory[places] = values[:, :, :1] if is_repetitive else values  # so that an expanded tensor can hold any result
    return memory, sizes, strides, places


class Strided(Operands):
    def __init__(self, rank, layouts, is_repetitive):
        super().__init__(rank)
        self.layouts, self.is_repetitive, self.made = layouts, is_repetitive, []

    def make(self, times, *, is_input, is_written, is_defined=True):
        first = 1 + 100 * len(self.made) + 1000 * self.rank
        memory, sizes, strides, places = filled(self.layouts[is_input], times, first, self.is_repetitive)
        self.made.append((memory := memory.copy(), places, is_defined))
        return torch.from_numpy(memory).as_strided(sizes, strides, START)

    def contents(self):
        """The values of each tensor, and those round it."""
        return [
            (is_defined and memory[places].tobytes(), set(np.delete(memory, places).tolist()))
            for memory, places, is_defined in self.made
        ]


def cases():
    """Each call's name, with the layouts of both ranks. The spellings of `dist` get every combination."""
    for name in CALLS:
        collective, pairs = collective_of(name), [(all_in(layout),) * 2 for layout in LAYOUTS]
        # Where torch raises for a layout before it sends, a rank with another layout would wait for ever.
        is_symmetrical = "isend" in collective or collective == "all_to_all_single"
        if name.startswith("dist.") and not is_symmetrical:
            accepted = [layout for layout in LAYOUTS if (collective, layout) != ("reduce_scatter", "expanded")]
            pairs += itertools.permutations(map(all_in, accepted), 2)
        if collective not in IN_PLACE and "isend" not in collective:
            mixed = itertools.permutations(LAYOUTS, 2) if name.startswith("dist.") else [("gaps", "contiguous")]
            pairs += [(Layouts(*layouts),) * 2 for layouts in mixed]
        yield from ((name, pair) for pair in pairs)


def attempt(name, operands):
    try:
        return CALLS[name](operands), operands.contents()
    except (RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {str(error)[:50]}"


@cache
def expected(name, rank, is_repetitive):
    result = attempt(name, Strided(rank, PLAIN, is_repetitive))
    assert not isinstance(result, str), (name, result)
    return result


class Verdict(NamedTuple):
    outcome: str
    """right, wrong or torch's error."""
    findings: tuple


def verdicts(rank, chosen, *, guarded):
    found = {}
    for name, pair in chosen:
        is_repetitive = "expanded" in pair[0] + pair[1]
        right = expected(name, rank, is_repetitive)
        with safetensorops.guard("raise") if guarded else nullcontext([]) as findings:
            got = attempt(name, Strided(rank, pair[rank], is_repetitive))
        outcome = got if isinstance(got, str) else "right" if got == right else "wrong"
        found[name, pair] = Verdict(outcome, tuple((each.rule, each.repaired, each.count) for each in findings))
    return found


if __name__ == "__main__":
    first, second = on_two_ranks(lambda rank: verdicts(rank, cases(), guarded=False))
    table = defaultdict(Counter)
    for key in first:
        table[key[0]][" and ".join(sorted({first[key].outcome, second[key].outcome} - {"right"})) or "right"] += 1
    for name, counts in table.items():
        print(name, dict(counts))
