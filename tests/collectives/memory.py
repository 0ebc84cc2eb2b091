"""Every operand of every collective, in memory that is gone or may not be written."""

import mmap
import tempfile
from functools import cache

import torch

import safetensorops
from tests.collectives.calls import CALLS, Operands

NBYTES = 4096


@cache
def read_only_map():
    with tempfile.TemporaryFile() as file:
        file.truncate(NBYTES)
        return mmap.mmap(file.fileno(), NBYTES, access=mmap.ACCESS_READ)


def sound(view):
    return view(torch.zeros(NBYTES // 4))


def freed(view):
    tensor = sound(view)
    tensor.untyped_storage().resize_(0)
    return tensor


def unmapped(view):
    with mmap.mmap(-1, NBYTES) as memory:
        return view(torch.frombuffer(memory, dtype=torch.float32))


def read_only(view):
    return view(torch.frombuffer(read_only_map(), dtype=torch.float32))


SOURCES = {"freed-storage": freed, "borrowed-memory": unmapped, "read-only-mapping": read_only}


class Chosen(Operands):
    """`choose(index, is_written)` gives the source of each tensor."""

    def __init__(self, rank, choose, *, width=3, step=1):
        super().__init__(rank)
        self.choose, self.width, self.step, self.written = choose, width, step, []

    def make(self, times, *, is_input, is_written, is_defined=True):
        source = self.choose(len(self.written), is_written)
        self.written.append(is_written)
        return source(lambda flat: flat.as_strided((4 * times, self.width), (3 * self.step, self.step)))


def ending(name, operands):
    """The rule that refuses, and the findings."""
    with safetensorops.guard() as findings:
        try:
            CALLS[name](operands)
            refused_by = None
        except safetensorops.UnsafeOperationError as refusal:
            refused_by = refusal.finding.rule
    return refused_by, [(each.rule, each.count) for each in findings]


def correct_uses(rank):
    """Their endings; and for each call, which of its operands are written."""
    endings, roles = {}, {}
    for name in CALLS:
        operands = Chosen(rank, lambda _, is_written: sound if is_written else read_only)
        endings[name, "reads a read-only map"], roles[name] = ending(name, operands), operands.written
        if name.startswith(("dist.", "ops.")):
            for rule, source in SOURCES.items():
                endings[name, f"empty {rule}"] = ending(name, Chosen(rank, lambda *_, it=source: it, width=0))
    return endings, roles


def faulty_uses(rank, roles):
    """Each rank is on its own here, since a refusal comes before anything is sent."""
    endings = {}
    for name, written in roles.items():
        for index, is_written in enumerate(written):
            for rule, source in SOURCES.items():
                for step in (1, 2) if name.startswith("dist.") else (1,):
                    if is_written or source is not read_only:
                        sources = {index: source}
                        operands = Chosen(rank, lambda at, _, sources=sources: sources.get(at, sound), step=step)
                        operands.receives_first = is_written
                        endings[rule, name, index, step] = ending(name, operands)
    return endings
