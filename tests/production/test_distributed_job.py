"""Two ranks under torchrun, switched on by the variables alone."""

import os
import socket
import subprocess
import sys

from tests.core.support import needs_native
from tests.production.programs import command, line_of, merged, write

JOB = """
    import torch
    import torch.distributed as dist


    class Samples(torch.utils.data.Dataset):
        def __init__(self, start_method):
            self.start_method = start_method

        def __len__(self):
            return 3

        def __getitem__(self, index):
            if self.start_method == "fork":
                UNSAFE  # in a forked worker
            else:
                UNSAFE  # in a spawned worker
            return index


    if __name__ == "__main__":
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            UNSAFE  # on the first rank
        else:
            UNSAFE  # on the second rank
        total = torch.zeros(1)
        for method in ("fork", "spawn"):
            total += sum(torch.utils.data.DataLoader(Samples(method), num_workers=1, multiprocessing_context=method))
        dist.all_reduce(total)
        assert total.item() == 12
        dist.destroy_process_group()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(job, settings, *arguments):
    """Start two ranks, which report into the folder `found` beside the job."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    variables = {"SAFETENSOROPS": settings, "SAFETENSOROPS_REPORT": "found", "GLOO_SOCKET_IFNAME": loopback}
    return subprocess.Popen(
        [sys.executable, *launcher, f"--master_port={free_port()}", job, *arguments],
        env={**os.environ, **variables},
        cwd=job.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finished(launcher):
    """Its status and its errors."""
    try:
        errors = launcher.communicate(timeout=300)[1]
    finally:
        launcher.terminate()
    return launcher.returncode, errors


def test_merged_report_names_each_ranks_lines(tmp_path):
    job = write(tmp_path / "job.py", JOB)
    status, errors = finished(torchrun(job, "warn"))
    assert status == 0, errors

    findings = merged(tmp_path / "found")["findings"]
    assert {(finding["rule"], finding["file"]) for finding in findings} == {("pool-arguments", str(job))}
    assert {finding["line"]: [(s["rank"], s["count"]) for s in finding["seen"]] for finding in findings} == {
        line_of(job, "first rank"): [(0, 1)],
        line_of(job, "second rank"): [(1, 1)],
        line_of(job, "forked worker"): [(0, 3), (1, 3)],
        line_of(job, "spawned worker"): [(0, 3), (1, 3)],
    }
    assert len({seen["pid"] for finding in findings for seen in finding["seen"]}) == 6


RAISING = """
    import pathlib, signal, time
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    dist.barrier()
    try:
        if rank == 1:
            raise ValueError("shard 7 is corrupt")
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()
        if rank == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            while not any('"exception"' in file.read_text() for file in pathlib.Path("found").glob("*rank0*")):
                time.sleep(0.05)  # a slow clean-up, which the victim's end overtakes
"""


def test_rank_that_raises_comes_before_its_victim(tmp_path):
    job = write(tmp_path / "job.py", RAISING)
    status, errors = finished(torchrun(job, "log,repair=off"))
    assert status == 1, errors

    first, message, *rest = command("report", tmp_path / "found").stdout.splitlines()
    assert first == f"rank 1, {socket.gethostname()}, ended with ValueError, {job}:{line_of(job, 'shard')}, died first"
    assert message == "    ValueError: shard 7 is corrupt"
    assert any(line.startswith("rank 0") and line.endswith(f":{line_of(job, 'reduce')}, died later") for line in rest)
    deaths = merged(tmp_path / "found")["deaths"]
    assert [death["rank"] for death in deaths] == [1, 0, None] and deaths[0]["message"] == "shard 7 is corrupt"


HANGING = """
    import os, signal, sys, threading
    import torch
    import torch.distributed as dist

    def announce(wait):
        threading.Timer(1, os.write, [1, b"waiting\\n"]).start()
        return wait

    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved a checkpoint"))
        announce(threading.Event().wait)(300)
    announce(dist.all_reduce)(torch.ones(1))
"""


@needs_native
def test_job_that_hangs_shows_where_each_rank_stood(tmp_path):
    job = write(tmp_path / "job.py", HANGING)
    launcher = torchrun(job, "log,repair=off")
    said = launcher.stdout.readline() + launcher.stdout.readline()
    launcher.terminate()
    status, errors = finished(launcher)
    assert said.count("waiting") == 2 and status != 0 and "saved a checkpoint" in errors, errors

    out = command("report", "--expect-ranks", 2, tmp_path / "found").stdout
    assert out.startswith("Told to end by SIGTERM") and "died first" not in out, out
    for rank, text in enumerate(["all_reduce", "Event"]):
        assert f"  rank {rank} on {socket.gethostname()} stood at {job}:{line_of(job, text)}\n" in out
