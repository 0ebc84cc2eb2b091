"""The file that each process writes."""

import os
import platform
import resource
import signal
import sys
import threading
from functools import partial

import pytest
import torch

import safetensorops
from safetensorops._findings.reports import current
from safetensorops._findings.reports.reader import Report
from safetensorops._hooks import crashes
from tests.isolation import isolated
from tests.production.programs import VERSION_1, in_fork, records


def unsafe(times=1):
    for _ in range(times):
        torch.nn.AdaptiveAvgPool2d((-5, 7))


def counts(folder):
    return sorted(record["count"] for record in records(folder) if record["kind"] == "finding")


def test_records_have_the_fields_of_version_1(folder, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    safetensorops.install("log")
    unsafe()
    start, finding = records(folder)
    fields = {record["kind"]: record.keys() for record in records(VERSION_1)}
    assert start.keys() >= fields["start"] and finding.keys() >= fields["finding"]
    assert (finding["version"], finding["host"], finding["rank"]) == (1, platform.node(), 3)
    assert (finding["pid"], finding["file"], start["torch"]) == (os.getpid(), __file__, torch.__version__)


def test_clean_run_leaves_proof_that_it_was_guarded(folder):
    safetensorops.install()
    assert [record["kind"] for record in records(folder)] == ["start"]


@pytest.mark.parametrize(
    ("variables", "rank"),
    [({}, None), ({"SLURM_PROCID": "2"}, 2), ({"SLURM_PROCID": "0", "RANK": "5"}, 5), ({"RANK": "../x"}, None)],
)
def test_rank(folder, monkeypatch, variables, rank):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    safetensorops.install()
    assert records(folder)[0]["rank"] == rank


def test_rank_of_a_process_group_made_without_variables(folder, tmp_path):
    def join_group():
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        unsafe()

    safetensorops.install("log")
    assert in_fork(join_group) == 0
    assert [record["rank"] for record in records(folder) if record["kind"] == "finding"] == [0]


def test_repeats_do_not_grow_the_file(folder):
    safetensorops.install("log")
    unsafe()
    (file,) = folder.iterdir()
    size = file.stat().st_size
    threads = [threading.Thread(target=unsafe, args=(300,)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (file.stat().st_size, counts(folder)) == (size, [1201])


@pytest.mark.parametrize("end", [lambda: os._exit(0), lambda: os.kill(os.getpid(), signal.SIGKILL)])
def test_forked_child_has_its_own_file_and_needs_no_orderly_exit(folder, end):
    safetensorops.install("log")
    unsafe(2)
    in_fork(lambda: (unsafe(17), end()))
    unsafe()
    assert (len(list(folder.iterdir())), counts(folder)) == (2, [3, 17])


def test_worker_without_findings_leaves_no_file(folder):
    safetensorops.install()
    in_fork(lambda: safetensorops.install("warn"))
    assert len(list(folder.iterdir())) == 1


def test_relative_folder_stays_put(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAFETENSOROPS_REPORT", "found")
    safetensorops.install("log")
    monkeypatch.chdir(tmp_path / "found")
    in_fork(unsafe)
    assert counts(tmp_path / "found") == [1]


def test_unwritable_folder_warns_once(folder, caplog):
    folder.parent.write_text("a file is in the way")
    safetensorops.install("log")
    unsafe(3)
    assert caplog.text.count("cannot write to") == 1 and safetensorops.findings()[0].count == 3


def test_full_disk_warns_once_and_leaves_what_was_written(folder, caplog):
    def fill():
        unsafe()
        (file,) = folder.glob(f"*pid{os.getpid()}-*")
        resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 40, resource.RLIM_INFINITY))
        torch.nn.MaxPool1d(-1)
        torch.nn.MaxPool2d(-1)
        assert caplog.text.count("cannot write to") == 1 and len(safetensorops.findings()) == 3

    safetensorops.install("log")
    assert in_fork(fill) == 0
    report = Report()
    report.read(folder)
    assert len(report.merged()) == 1 and "cut short" in report.skipped[0]


def limit_file_size(file, room):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room(file.stat().st_size), resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    "obstruct",
    [
        lambda file: limit_file_size(file, lambda size: size),
        lambda file: limit_file_size(file, lambda size: 0),
        lambda file: (os.closerange(3, 1024), resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))),
    ],
    ids=["no room", "no writing", "no descriptor"],
)
def test_process_that_could_not_write_a_finding_is_not_clean(folder, cli, obstruct):
    def lose_a_finding():
        current._writer.open()
        obstruct(next(folder.glob(f"*pid{os.getpid()}-*")))
        unsafe()

    safetensorops.install("log")
    in_fork(lose_a_finding)
    status, out, _ = cli("report", folder)
    assert status == 2 and "Could not write the whole report: 1 process" in out and "incomplete" in out


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a file be made without a descriptor")
def test_worker_that_could_not_even_open_its_file_is_not_clean(folder, cli):
    safetensorops.install("log")
    in_fork(lambda: (resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0)), unsafe()))
    status, _, err = cli("report", folder)
    assert status == 2 and "could not write all that it found" in err


@pytest.mark.parametrize("is_forked_after", [False, True])
def test_descriptor_that_the_program_has_reused_is_left_alone(folder, tmp_path, is_forked_after):
    weights = tmp_path / "weights.pt"
    weights.write_bytes(b"weights" * 200)

    def reuse():
        unsafe()
        descriptor = current._writer._file._descriptor
        os.dup2(os.open(weights, os.O_RDWR), descriptor)
        if is_forked_after and os.fork():
            os._exit(os.wait()[1] >> 8)
        unsafe()
        torch.nn.MaxPool2d(-1)
        os._exit(os.read(descriptor, 7) != b"weights")

    safetensorops.install("log")
    assert in_fork(reuse) == 0
    assert weights.read_bytes() == b"weights" * 200 and counts(folder) == ([1, 1, 1] if is_forked_after else [1, 2])


def test_file_does_not_take_the_place_of_a_closed_standard_stream(folder):
    def print_to_nowhere():
        os.close(1)
        unsafe()
        with pytest.raises(OSError):
            os.write(1, b"loss 0.5")

    safetensorops.install("log")
    assert in_fork(print_to_nowhere) == 0


def crash(folder):
    os.environ["SAFETENSOROPS_REPORT"] = str(folder)
    try:
        torch.ones(4).share_memory_().resize_(1000)
    finally:
        os.abort()  # old releases survive the call


@pytest.mark.core
def test_finding_is_on_disk_before_the_call_crashes(tmp_path):
    assert isolated(partial(crash, tmp_path), {"policy": "log"}).outcome == "crash"
    rolled_back = ["failed-resize"] if torch.__version__ < "2.1" else []  # there the call raises
    death = [] if crashes.why_unavailable() else ["crash"]
    written = [record.get("rule", record["kind"]) for record in records(tmp_path)]
    assert written == ["start", "shared-growth", *rolled_back, *death]
