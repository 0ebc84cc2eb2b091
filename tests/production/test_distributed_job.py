"""Two ranks under torchrun, each with loader workers, switched on by the variables alone."""

import socket

from tests.isolation import python
from tests.production.programs import line_of, merged, write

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


def test_merged_report_names_each_ranks_lines(tmp_path):
    job = write(tmp_path / "job.py", JOB)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    variables = {"SAFETENSOROPS": "warn", "SAFETENSOROPS_REPORT": "found", "GLOO_SOCKET_IFNAME": loopback}
    ended = python(*launcher, f"--master_port={free_port()}", job, env=variables, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr

    findings = merged(tmp_path / "found")["findings"]
    assert {(finding["rule"], finding["file"]) for finding in findings} == {("pool-arguments", str(job))}
    assert {finding["line"]: [(s["rank"], s["count"]) for s in finding["seen"]] for finding in findings} == {
        line_of(job, "first rank"): [(0, 1)],
        line_of(job, "second rank"): [(1, 1)],
        line_of(job, "forked worker"): [(0, 3), (1, 3)],
        line_of(job, "spawned worker"): [(0, 3), (1, 3)],
    }
    assert len({seen["pid"] for finding in findings for seen in finding["seen"]}) == 6
