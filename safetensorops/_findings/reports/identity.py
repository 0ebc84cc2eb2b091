"""What this process is within its job."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

_SCHEDULER_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class Rank(NamedTuple):
    number: int | None = None
    source: str | None = None

    @property
    def is_of_scheduler(self) -> bool:
        return self.source in _SCHEDULER_RANKS


def rank() -> Rank:
    """A scheduler's number comes last: it counts launchers where each of its tasks starts several ranks."""
    claims = {"RANK": os.environ.get("RANK"), "torch.distributed": _rank_in_process_group()}
    claims.update((name, os.environ.get(name)) for name in _SCHEDULER_RANKS)
    for source, claim in claims.items():
        if claim is not None and claim.strip().isdecimal():
            return Rank(int(claim), source)
    return Rank()


def is_worker() -> bool:
    """Whether `multiprocessing` has started this process."""
    if "--multiprocessing-fork" in sys.orig_argv:
        return True
    process = sys.modules.get("multiprocessing.process")
    # A child of the fork server knows no parent yet while it imports the main module.
    return process is not None and bool(process.parent_process() or hasattr(process.current_process(), "_inheriting"))


def _rank_in_process_group() -> str | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not hasattr(distributed, "is_initialized") or not distributed.is_initialized():
        return None
    return str(distributed.get_rank())
