"""`safetensorops run`."""

import os
import signal
import subprocess
import sys

import pytest

from tests.isolation import python
from tests.production.programs import command, line_of, merged, write

SHOW = """
    import os, sys
    print(__name__, sys.argv, sys.path[0], sys.flags.optimize, input())
    print(os.environ["SAFETENSOROPS"])
    sys.exit(7)
"""


@pytest.mark.parametrize("program", [["pkg/show.py"], ["-m", "pkg.show"], ["--", "pkg/show.py"]])
def test_program_sees_what_python_would_show_it(tmp_path, program):
    write(tmp_path / "pkg" / "show.py", SHOW)
    arguments = [*program, "--report", "-h", "--", "two words", "-m", ""]
    options = {"cwd": tmp_path, "input": "typed\n"}
    plain = python("-O", *arguments, env={"SAFETENSOROPS": "on,strict"}, **options)
    ended = python("-O", "-m", "safetensorops", "run", *arguments, **options)
    assert (ended.returncode, ended.stdout) == (7, plain.stdout)
    assert "torch was never imported" in ended.stderr


def test_settings_go_over_the_variable_and_both_over_strict(tmp_path):
    program = write(tmp_path / "show.py", SHOW)
    ended = command("run", "--settings", "log", program, env={"SAFETENSOROPS": "warn,strict=no"}, input="\n")
    assert ended.stdout.splitlines()[1] == "log,strict=off"


def test_children_are_guarded_and_summed_up(tmp_path):
    child = write(tmp_path / "child.py", "import torch\nUNSAFE\n")
    parent = write(tmp_path / "parent.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])\n")
    (tmp_path / "temp").mkdir()
    ended = command("run", parent, cwd=tmp_path, env={"TMPDIR": str(tmp_path / "temp")})
    summary = ended.stderr.partition("safetensorops: findings\n")[2]
    assert ended.returncode == 0 and f"{child}:2" in summary and "1 finding, seen 1 time" in summary
    assert not list((tmp_path / "temp").glob("safetensorops*"))


def test_death_leaves_a_traceback_and_the_findings(tmp_path):
    program = write(
        tmp_path / "train.py",
        """
        import ctypes, resource, torch
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        UNSAFE
        ctypes.string_at(0)
        """,
    )
    ended = command("run", "--settings", "warn", "--report", tmp_path / "kept", program)
    assert ended.returncode == -signal.SIGSEGV
    assert f'File "{program}", line {line_of(program, "string_at")}' in ended.stderr
    assert "killed by SIGSEGV" in ended.stderr and "1 finding," in ended.stderr
    assert merged(tmp_path / "kept")["findings"][0]["line"] == line_of(program, "Pool")

    again = command("run", "--report", tmp_path / "kept", "-m", "this")
    assert "finding" not in again.stderr, "the summary is of this run alone"


def test_command_on_the_path(tmp_path):
    ended = command("run", "sh", "-c", 'echo "$SAFETENSOROPS"; exit 3')
    assert (ended.returncode, ended.stdout) == (3, "on,strict\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda number: number.name)
def test_signal_is_passed_on(tmp_path, number):
    program = write(
        tmp_path / "wait.py",
        f"""
        import signal, sys, time
        signal.signal({number:d}, lambda *_: sys.exit(42))
        print("ready", flush=True)
        time.sleep(60)
        """,
    )
    arguments = [sys.executable, "-m", "safetensorops", "run", program]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, start_new_session=True) as launcher:
        assert launcher.stdout.readline() == b"ready\n"
        os.kill(launcher.pid, number)
        assert launcher.wait() == 42


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["no-such-file.py"], "no-such-file.py is neither"),
        (["--settings", "wran", "-m", "this"], "--settings: unknown setting 'wran'"),
    ],
)
def test_bad_usage(arguments, complaint):
    ended = command("run", *arguments)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert complaint in ended.stderr and "Traceback" not in ended.stderr


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", ">&- 2>&-"])
def test_status_outlasts_a_summary_that_cannot_be_written(redirection):
    shell = ["sh", "-c", f'"$@" {redirection}', "sh"]
    ended = subprocess.run(
        [*shell, sys.executable, "-m", "safetensorops", "run", "sh", "-c", "exit 7"], capture_output=True
    )
    assert (ended.returncode, ended.stdout) == (7, b"")


def test_senseless_size_is_turned_down_before_the_program_starts():
    ended = command("run", "-m", "this", env={"SAFETENSOROPS_MAX_HELD_BYTES": "lots"})
    assert (ended.returncode, ended.stdout) == (2, "") and "'lots' is not a size" in ended.stderr


def test_repairs_can_be_turned_off(tmp_path):
    source = "import torch\nfrom safetensorops._findings import context\nprint(context.policies().repair)"
    ended = command("run", "--settings", "log,repair=off", write(tmp_path / "train.py", source))
    assert (ended.returncode, ended.stdout) == (0, "False\n"), ended.stderr
