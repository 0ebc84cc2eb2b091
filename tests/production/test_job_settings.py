"""A job keeps the settings that it started with, and imports only the plugins that it can trust."""

import os
import sys

import pytest

import safetensorops
from safetensorops._runtime import plugins
from tests.isolation import python
from tests.production.programs import write

pytestmark = pytest.mark.core

TABLE = '[tool.safetensorops]\npolicy = "{}"\n'
SHOW_POLICY = "from safetensorops._findings import project; print(project.find().options.policy)"

JOB = """
    import pathlib, torch, safetensorops
    safetensorops.install()

    def collate(batch):
        try:
            UNSAFE
        except safetensorops.UnsafeOperationError:
            return "raise"
        return "log"

    if __name__ == "__main__":
        pathlib.Path("pyproject.toml").write_text("[tool.safetensorops]\\n<<<<<<< HEAD")
        print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="spawn"))
"""


@pytest.mark.parametrize("policy", ["log", pytest.param(None, marks=pytest.mark.slow)])
def test_spawned_worker_outlives_a_file_that_breaks(tmp_path, policy):
    write(tmp_path / "pyproject.toml", TABLE.format(policy) if policy else "")
    ended = python(write(tmp_path / "train.py", JOB), cwd=tmp_path, env={"SAFETENSOROPS": "1"})
    assert (ended.returncode, ended.stdout) == (0, f"{policy or 'raise'}\n"), ended.stderr


def test_child_reads_only_files_that_its_parent_has_not(tmp_path, monkeypatch):
    def policy_in(folder, **variables):
        return python("-c", SHOW_POLICY, cwd=tmp_path / folder, env=variables).stdout.strip()

    file = write(tmp_path / "pyproject.toml", TABLE.format("log"))
    other = write(tmp_path / "other" / "pyproject.toml", TABLE.format("warn"))
    monkeypatch.chdir(write(tmp_path / "jobs" / "train.py", "").parent)
    before = dict(os.environ)
    safetensorops.install()
    write(tmp_path / "jobs" / "pyproject.toml", TABLE.format("off"))
    file.unlink()
    assert [policy_in("."), policy_in("jobs"), policy_in("other")] == ["log", "log", "warn"]
    assert policy_in(".", SAFETENSOROPS_CONFIG=str(other)) == "warn"
    assert policy_in("jobs", _SAFETENSOROPS_JOB="mangled") == "off"
    safetensorops.uninstall()
    assert os.environ == before and policy_in("jobs") == "off"


def test_environment_is_unchanged_without_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    safetensorops.install()
    assert os.environ == before


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """A project whose plugin is a module in a package, and the folder in which the job runs."""
    write(tmp_path / "pyproject.toml", '[tool.safetensorops]\nplugins = ["shop_plugin.checks"]')
    write(tmp_path / "shop_plugin" / "__init__.py", "")
    write(tmp_path / "shop_plugin" / "checks.py", "print('imported')")
    script = write(tmp_path / "jobs" / "train.py", "")
    monkeypatch.chdir(script.parent)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    yield tmp_path
    for name in ("shop_plugin", "shop_plugin.checks"):
        sys.modules.pop(name, None)


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("excuse", [None, "script", "variable"])
@pytest.mark.parametrize("path", ["pyproject.toml", "shop_plugin", "shop_plugin/__init__.py", "shop_plugin/checks.py"])
def test_strangers_plugin_is_passed_over(shop, monkeypatch, caplog, path, excuse):
    os.chown(shop / path, 4321, -1)
    if excuse == "script":
        os.chown("train.py", 4321, -1)
    elif excuse == "variable":
        monkeypatch.setenv("SAFETENSOROPS_CONFIG", str(shop / "pyproject.toml"))
    safetensorops.install()
    assert safetensorops.is_installed() and ("shop_plugin.checks" in sys.modules) == bool(excuse)
    assert ("shop_plugin" in sys.modules) == bool(excuse or "checks" in path)
    assert ("is passed over" in caplog.text and "belongs to user 4321" in caplog.text) == (not excuse)


def test_isolated_python_imports_nothing_from_the_projects_folder(shop):
    source = f"""if True:
        import sys
        sys.path.insert(0, {os.path.dirname(safetensorops.__path__[0])!r})
        from safetensorops._findings import project
        from {plugins.__name__} import load
        load(project.find())
    """
    plain, isolated = python("-c", source), python("-I", "-c", source)
    assert (plain.stdout, isolated.stdout, isolated.returncode) == ("imported\n", "", 0)
    assert "'shop_plugin.checks' is passed over" in isolated.stderr
