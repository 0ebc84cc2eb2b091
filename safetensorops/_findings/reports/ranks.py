"""Whether every rank of a job started and ended cleanly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from safetensorops._findings.reports.process_status import Process
from safetensorops._findings.wording import counted, named_ranks


def leaders(processes: Collection[Process]) -> list[Process]:
    """Those that answer for a rank. Its workers and helpers only inherit the number, and are often killed."""
    by_id = {(process.host, process.pid, process.rank, process.rank_source): process for process in processes}
    return [
        process
        for process in processes
        if not process.is_worker and (process.host, process.ppid, process.rank, process.rank_source) not in by_id
    ]


def shortfalls(processes: Collection[Process], expected: int) -> list[str]:
    """Why ranks 0 to `expected` - 1 cannot be said to have ended cleanly. Empty if they can."""
    by_rank = defaultdict(list)
    for process in leaders(processes):
        if process.rank is not None:
            by_rank[process.rank].append(process)
    if not by_rank and processes:
        return _shortfalls_without_ranks(processes, expected)
    ranks_by_fault = defaultdict(list)
    for rank in sorted({*range(expected), *by_rank}):
        faults = {_fault(process) for process in by_rank[rank]} or {"never reported: not guarded, or not started"}
        for fault in sorted(filter(None, faults)) if rank < expected else ["not expected"]:
            ranks_by_fault[fault].append(rank)
    return [f"{named_ranks(ranks)}: {fault}" for fault, ranks in ranks_by_fault.items()]


def _shortfalls_without_ranks(processes: Collection[Process], expected: int) -> list[str]:
    """Where no process knows its rank, as in a plain script, processes are counted instead."""
    faults = [
        f"pid {process.pid} on {process.host}: {why}" for process in leaders(processes) if (why := _fault(process))
    ]
    clean = sum(process.has_ended_cleanly and not process.is_worker for process in processes)
    if clean < expected:
        faults.append(f"no process has a rank, and {counted(clean, 'process', 'processes')} ended cleanly")
    return faults


def _fault(process: Process) -> str | None:
    if process.crash is not None:
        return f"died of {process.crash.signal}"
    if not process.is_complete:
        return "could not write the whole report"
    if process.failure is not None:
        return process.failure.how
    if process.end is not None:
        return None
    if process.termination is not None:
        return f"no end: terminated by {process.termination.signal}"
    return (
        "no end: killed, or still running" if process.records_its_end else "reported by a release that records no end"
    )
