import sys

import pytest

from safetensorops import _cli


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process, and returns its status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["safetensorops", *map(str, arguments)])
        try:
            status = _cli.main()
        except SystemExit as ended:
            status = ended.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The report folder, for a process that has no rank."""
    monkeypatch.setenv("SAFETENSOROPS_REPORT", str(tmp_path / "not" / "yet"))
    for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "not" / "yet"
