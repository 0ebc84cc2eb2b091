"""The tests on other releases of torch and Python. Run `./dev matrix`, or `./dev matrix -s torch-2.6` for one."""

import os
from pathlib import Path

import nox

# Each environment takes several gigabytes, so they are kept, outside the checkout.
nox.options.envdir = str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "safetensorops", "nox"))
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True


def run_tests(session, *requirements):
    session.install("--upgrade", *requirements)
    session.install("--editable", ".[test]")
    pytest = ("python", "-m", "pytest", "-q", "--numprocesses", "2", *session.posargs)
    session.run(*pytest)
    session.run(*pytest, "-m", "core", env={"_SAFETENSOROPS_NO_NATIVE": "1"}, success_codes=[0, 5])  # 5: none chosen


@nox.session(name="torch-2.0", python="3.10")
def oldest(session):
    run_tests(session, "torch==2.0.1", "numpy<2")


@nox.session(name="torch-2.6", python="3.12")
def middle(session):
    run_tests(session, "torch==2.6.0")


@nox.session(name="torch-newest", python="3.13")
def newest(session):
    run_tests(session, "torch")


@nox.session(name="python-newest", python="3.14")
def newest_python(session):
    run_tests(session, "torch")
