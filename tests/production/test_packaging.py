"""Each way to install, into an environment of its own, and used far from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from safetensorops import _hooks
from tests.isolation import ROOT
from tests.production.programs import write

SOURCES = ["LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
PROGRAM = """
    import torch
    try:
        torch.zeros(4).resize_(-1, 2)
    except RuntimeError as error:
        print(error.finding.rule)
    import safetensorops._hooks
    print(safetensorops._hooks.backend().is_native)
    print(safetensorops.__file__)
"""


class Environment:
    """A virtual environment that borrows the tests' packages, but none of their start-up hooks."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (self.site / "borrowed.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))

    def run(self, program, *arguments, cwd=None, **variables):
        inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "_SAFETENSOROPS_NO_NATIVE")}
        ended = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            cwd=cwd or self.folder,
            env={**inherited, **variables},
            capture_output=True,
            text=True,
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended

    def install(self, *arguments, **variables):
        self.run("python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, *arguments, **variables)

    def check_guards(self, *, native, inside):
        ended = self.run("python", write(self.folder / "program.py", PROGRAM), SAFETENSOROPS="1")
        rule, is_native, location = ended.stdout.splitlines()
        assert (rule, is_native) == ("invalid-size", str(native))
        assert Path(location).is_relative_to(inside)
        return ended


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "safetensorops", copy / "safetensorops", ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in SOURCES:
        shutil.copy(ROOT / name, copy)
    return copy


def test_native_core_is_in_use_unless_disabled():
    is_disabled = bool(os.environ.get("_SAFETENSOROPS_NO_NATIVE"))
    backend = _hooks.backend()
    assert (backend.is_native, backend.reads_layout) == (not is_disabled, not is_disabled), backend.shortfall


def test_wheel_built_from_the_sdist(environment, source, tmp_path):
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    environment.run("python", "-c", build, tmp_path, cwd=source)
    shutil.rmtree(source)
    environment.run("python", "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, *tmp_path.glob("*.tar.gz"))
    environment.install(*tmp_path.glob("*.whl"))
    environment.check_guards(native=True, inside=environment.site)
    assert (environment.site / "safetensorops" / "py.typed").exists()
    assert environment.run("safetensorops", "--version").stdout.startswith("safetensorops 0.")

    environment.run("python", "-m", "pip", "uninstall", "--yes", "safetensorops")
    assert not list(environment.site.glob("safetensorops*"))


@pytest.mark.slow
def test_git_url(environment, source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
        subprocess.run(["git", *identity, *arguments], cwd=source, check=True, capture_output=True)
    environment.install(f"git+{source.as_uri()}")
    environment.check_guards(native=True, inside=environment.site)


@pytest.mark.slow
def test_editable_install_and_the_hook_that_outlives_it(environment, source):
    environment.install("--editable", source)
    environment.check_guards(native=True, inside=source)

    shutil.rmtree(source)
    ended = environment.run("python", "-c", "import torch", SAFETENSOROPS="1")
    assert (environment.site / "safetensorops.pth").exists() and ended.stderr == ""


@pytest.mark.slow
def test_without_a_compiler(environment, source):
    environment.install(source, CC=str(source / "no-such-compiler"))
    ended = environment.check_guards(native=False, inside=environment.site)
    assert ended.stderr.count("install a C compiler") == 1

    doctor = environment.run("safetensorops", "doctor").stdout
    assert "wrapt: the native core is not in use" in doctor and doctor.endswith("The guards work.\n")


def test_run_makes_do_without_the_hook(environment):
    program = write(environment.folder / "train.py", "import sys, torch\nprint(sys.argv[1:], __name__)\nUNSAFE\n")
    arguments = ["-m", "safetensorops", "run", "--settings", "log", program, "-x"]
    ended = environment.run("python", *arguments, PYTHONPATH=str(ROOT))
    assert ended.stdout == "['-x'] __main__\n"
    assert "only this process and its forks are guarded" in ended.stderr and "1 finding," in ended.stderr
