"""End records, and `report --expect-ranks`."""

import json
import os
import re
import signal
import sys
from functools import partial

import pytest
import torch

import safetensorops
from tests.core.support import needs_native
from tests.isolation import python
from tests.production.programs import VERSION_1, in_fork, line_of, records, write

START = {**records(VERSION_1)[0], "ppid": 1, "rank_source": "RANK", "worker": False, "complete": True}
END = {**START, "kind": "end", "timestamp": 100.0, "status": 0, "exception": None, "stack": []}
CRASH = {**START, "kind": "crash", "timestamp": 50.0, "signal": "SIGSEGV", "stack": []}


def process(rank, *lines, pid=None, **changes):
    pid = pid or 100 + (rank or 0)
    return [{**line, "rank": rank, "pid": pid, "process": str(pid), **changes} for line in (START, *lines)]


def saved(folder, *processes):
    write(folder / "all.jsonl", "".join(f"{json.dumps(line)}\n" for lines in processes for line in lines))
    return folder


@pytest.mark.parametrize(
    ("others", "complaint"),
    [
        ([process(1, END)], None),
        ([process(1, END), process(1, pid=7, ppid=101), process(1, pid=8, worker=True)], None),
        ([process(1, END), process(None, pid=7)], None),
        ([process(1, CRASH, END)], None),
        ([], "rank 1: never reported"),
        ([process(1)], "rank 1: no end: killed, or still running"),
        ([process(1), process(1, END, pid=7, ppid=101)], "rank 1: no end"),
        ([process(1, ppid=7), process(1, END, pid=7, rank_source="SLURM_PROCID")], "rank 1: no end"),
        ([process(1, END, {**END, "status": 3})], "rank 1: ended with status 3"),
        ([process(1, {**END, "status": 1, "exception": "KeyError"})], "rank 1: ended with KeyError"),
        ([process(1, END, {**CRASH, "timestamp": 101.5})], "rank 1: died of SIGSEGV"),
        ([process(1, END, complete=False)], "rank 1: could not write"),
        ([process(1, END), process(2, END), process(3, END)], "ranks 2-3: not expected"),
    ],
)
def test_expected_ranks(tmp_path, cli, others, complaint):
    status, out, _ = cli("report", "--expect-ranks", 2, saved(tmp_path, process(0, END), *others))
    assert status == bool(complaint) and (complaint or "2 ranks started and ended cleanly.") in out


def test_job_that_was_never_guarded_fails(tmp_path, cli):
    status, out, _ = cli("report", "--json", "--expect-ranks", 8, tmp_path)
    assert status == 1 and json.loads(out)["shortfalls"] == ["ranks 0-7: never reported: not guarded, or not started"]


def test_processes_without_ranks_are_counted(tmp_path, cli):
    saved(tmp_path, process(None, END), process(None, END, pid=7, ppid=100))
    assert [cli("report", "--expect-ranks", number, tmp_path)[0] for number in (1, 2, 3, 0, "x")] == [0, 0, 1, 2, 2]


def test_first_releases_files_are_no_deaths_and_no_proof_of_an_end(cli):
    clean = next(VERSION_1.glob("*rank2*"))
    assert cli("report", clean) == (0, "No findings in 1 process.\n", "")
    assert "ranks 0-3: reported by a release that records no end" in cli("report", "--expect-ranks", 4, VERSION_1)[1]


def test_deaths_come_first_in_their_order(tmp_path, cli):
    stack = [{"file": file, "line": 7, "function": "f"} for file in ("train.py", "/x/site-packages/torch/nn.py")]
    first, later = {**CRASH, "stack": stack}, {**CRASH, "signal": "SIGABRT", "timestamp": 50.001}
    saved(tmp_path, process(0, later), process(1, first), process(2, later), process(3, later), process(4))
    status, out, _ = cli("report", tmp_path)
    assert status == 1 and [line for line in out.splitlines() if line and line[0] != " "] == [
        "rank 1, node-a, SIGSEGV, train.py:7, died first",
        "rank 0, node-a, SIGABRT, died later",
        "Killed, or still running: 1 process of rank 4 on node-a",
        "No findings in 5 processes; 4 died.",
    ]
    assert "died alike: 2 processes of ranks 2-3 on node-a" in out


def test_exceptions_and_exits_take_their_place_among_the_deaths(tmp_path, cli):
    raised = {**START, "kind": "exception", "timestamp": 40.0, "exception": "KeyError", "message": "a\n\x1b[2J"}
    exited = {**END, "status": 3, "timestamp": 60.0}
    saved(tmp_path, process(0, CRASH), process(1, raised, {**END, "status": 1}), process(2, exited))
    out = cli("report", tmp_path)[1]
    assert [line for line in out.splitlines() if line.startswith("rank")] == [
        "rank 1, node-a, ended with KeyError, died first",
        "rank 0, node-a, SIGSEGV, died later",
        "rank 2, node-a, ended with status 3, died later",
    ]
    assert "    KeyError: a\\n\\x1b[2J\n" in out
    deaths = json.loads(cli("report", "--json", tmp_path)[1])["deaths"]
    assert [(each["rank"], each["signal"], each["message"]) for each in deaths] == [
        (1, None, raised["message"]),
        (0, "SIGSEGV", None),
        (2, None, None),
    ]
    assert deaths[0].keys() == deaths[1].keys()


@pytest.mark.parametrize(("status", "pids"), [(0, []), (1, [7, 100])])
def test_child_without_a_rank_counts_if_its_launcher_fails(tmp_path, cli, status, pids):
    child = process(None, {**END, "status": 1, "exception": "KeyError", "timestamp": 9.0}, pid=7, ppid=100)
    out = cli("report", "--json", saved(tmp_path, process(None, {**END, "status": status}), child))[1]
    assert [death["pid"] for death in json.loads(out)["deaths"]] == pids


def test_terminated_ranks_are_grouped_with_the_odd_one_first(tmp_path, cli):
    def at(line):
        threads = [{"stack": [{"file": "train.py", "line": line, "function": "f"}]}]
        return {**START, "kind": "termination", "timestamp": 50.0, "signal": "SIGTERM", "threads": threads}

    ranks = [process(rank, at(9 if rank == 2 else 20)) for rank in range(5)]
    launcher = process(
        0, at(1), {**END, "status": 1, "exception": "SignalException"}, pid=9, rank_source="SLURM_PROCID"
    )
    out = cli("report", saved(tmp_path, *ranks, launcher, process(3, at(2), pid=7, worker=True)))[1]
    assert [line for line in out.splitlines()[1:-1] if line and not line.startswith("    ")] == [
        "  rank 2 on node-a stood at train.py:9",
        "  ranks 0-1,3-4 on node-a stood at train.py:20",
        "  Launchers and helpers: 1 process of rank 0 on node-a",
        "rank 0, node-a, ended with SignalException, died later",
    ]


def test_torn_crash_record_is_not_taken_for_a_clean_job(tmp_path, cli):
    write(tmp_path / "a.jsonl", f"{json.dumps(START)}\n{json.dumps(CRASH)[:70]}")
    assert cli("report", tmp_path)[0] == 2


def test_uncaught_exception_leaves_an_end_record(tmp_path, folder, cli):
    program = write(tmp_path / "train.py", "import torch\ntorch.nn.Linear(2, 2)(torch.ones(3))\n")
    assert python(program, env={"SAFETENSOROPS": "1", "RANK": "0"}).returncode == 1
    status, out, _ = cli("report", folder)
    assert status == 0 and f"ended with RuntimeError, {program}:{line_of(program, 'Linear')}\n" in out
    assert re.search(r"\n    RuntimeError: (addmm: )?mat1 and mat2 shapes cannot be multiplied", out)
    assert cli("report", "--expect-ranks", 1, folder)[0] == 1


@pytest.mark.slow
def test_failed_test_is_no_uncaught_exception(tmp_path, folder, cli):
    source = """
        import sys, torch
        def run():
            try:
                1 / 0
            except Exception:
                sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        run()
    """
    assert python(write(tmp_path / "runner.py", source), env={"SAFETENSOROPS": "1"}).returncode == 0
    assert cli("report", "--expect-ranks", 1, folder)[0] == 0


@pytest.mark.parametrize(
    ("end", "complaint"),
    [
        (lambda: None, None),
        (lambda: sys.exit(3), "ended with status 3"),
        (lambda: {}[0], f"ended with {'KeyError' if sys.version_info < (3, 12, 4) else 'status 1'}"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "never reported"),
        pytest.param(lambda: os.kill(os.getpid(), signal.SIGTERM), "no end: terminated by SIGTERM", marks=needs_native),
    ],
)
def test_rank_that_multiprocessing_starts(folder, cli, end, complaint):
    def as_rank(rank, end):
        os.environ["RANK"] = str(rank)
        end()

    safetensorops.install()
    in_fork(lambda: as_rank(0, int))
    in_fork(lambda: as_rank(1, end))
    status, out, _ = cli("report", "--expect-ranks", 2, folder)
    assert status == bool(complaint) and (not complaint or f"rank 1: {complaint}" in out)


@pytest.mark.parametrize(
    ("end", "verdict"), [(int, "1 rank started and ended"), (partial(os._exit, 0), "rank 0: no end")]
)
def test_rank_that_only_its_process_group_knew(folder, tmp_path, cli, end, verdict):
    def train():
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        torch.distributed.destroy_process_group()
        end()

    before = dict(vars(torch.distributed.distributed_c10d))
    safetensorops.install()
    in_fork(train)
    safetensorops.uninstall()
    assert verdict in cli("report", "--expect-ranks", 1, folder)[1]
    assert vars(torch.distributed.distributed_c10d) == before


def test_worker_with_a_finding_records_its_end(folder):
    safetensorops.install("log")
    in_fork(lambda: torch.nn.MaxPool2d(-1))
    of_worker = [record for record in records(folder) if record["pid"] != os.getpid()]
    assert [(r["kind"], r.get("worker")) for r in of_worker] == [("start", True), ("finding", None), ("end", True)]
