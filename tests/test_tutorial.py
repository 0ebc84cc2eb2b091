"""The tutorial does what it says: its files, commands and edits are taken from the page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from safetensorops._runtime import engine
from tests.isolation import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
ACCURACY = r"accuracy: (\d+)%"


def shell(command, folder):
    """The output of a command that is typed in the tutorial's folder, and its status."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ended = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    return ended.stdout.replace(str(folder), "/project"), ended.returncode


def assert_shows(output, shown):
    """The lines come in this order, and there is no other finding. The accuracy depends on the machine."""
    lines = iter(re.sub(ACCURACY, "accuracy", output).splitlines())
    for line in re.sub(ACCURACY, "accuracy", shown).splitlines():
        pattern = ".*".join(re.escape(part.rstrip()) for part in line.split("..."))
        assert any(re.fullmatch(pattern, each) for each in lines), f"{line!r} is missing from:\n{output}"
    assert set(re.findall(r"^\[[\w-]+\]", output, re.M)) == set(re.findall(r"^\[[\w-]+\]", shown, re.M)), output


def edit(file, diff):
    before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
    source = file.read_text()
    assert source.count(before) == 1
    file.write_text(source.replace(before, after))


def test_from_switching_on_to_a_green_ci(tmp_path):
    for rule in set(re.findall(r"^\[([\w-]+)\] ", PAGE, re.M)):
        if reason := engine.why_inactive(rule):
            pytest.skip(reason)
    accuracies, steps = [], []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.M | re.S):
        first, _, rest = block.partition("\n")
        if language == "python":
            (tmp_path / first.removeprefix("# ")).write_text(block)
        elif language == "diff":
            edit(tmp_path / "train.py", block)
        elif language == "console":
            output, status = shell(first.removeprefix("$ "), tmp_path)
            assert_shows(output, rest)
            assert status == ("failed" in rest), output
            accuracies += map(int, re.findall(ACCURACY, output))
        else:
            steps += [shell(step["run"], tmp_path) for step in yaml.safe_load(block)]
    plain, observed, fixed = accuracies
    assert plain == observed < fixed
    assert [status for _, status in steps] == [0, 0], steps
