"""The file that each process writes."""

import multiprocessing
import os
import platform
import resource
import signal
import threading
import warnings
from functools import partial

import pytest
import torch

import safetensorops
from safetensorops._findings.reports.reader import Report
from tests.isolation import isolated
from tests.production.programs import VERSION_1, records


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFETENSOROPS_REPORT", str(tmp_path / "not" / "yet"))
    for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "not" / "yet"


def unsafe(times=1):
    for _ in range(times):
        torch.nn.AdaptiveAvgPool2d((-5, 7))


def counts(folder):
    return sorted(record["count"] for record in records(folder) if record["kind"] == "finding")


def in_fork(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the child uses none of the parent's threads
        child = multiprocessing.get_context("fork").Process(target=function)
        child.start()
    child.join()
    return child.exitcode


def test_records_have_the_fields_of_version_1(folder, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    safetensorops.install("log")
    unsafe()
    start, finding = records(folder)
    fields = {record["kind"]: list(record) for record in records(VERSION_1)}
    assert (list(start), list(finding)) == (fields["start"], fields["finding"])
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
    assert [record.get("rule") for record in records(tmp_path)] == [None, "shared-growth", *rolled_back]
