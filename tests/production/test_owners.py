"""Whose line a finding names, when the call passes through a library."""

import json
import pickle
import warnings

import pytest

import safetensorops
from safetensorops import UnsafeOperationError
from safetensorops._findings.places import STACK_DEPTH
from tests.isolation import isolated
from tests.production.programs import imported, write

pytestmark = pytest.mark.core

LIBRARY = """
    import torch
    def build(depth=0):
        return build(depth - 1) if depth else UNSAFE
    def call(function):
        function()
"""


@pytest.fixture
def library(tmp_path):
    return imported(write(tmp_path / "site-packages" / "layers.py", LIBRARY))


def two_mistakes(library):
    library.build()
    library.build()


FIRST, SECOND = (f"{__file__}:{two_mistakes.__code__.co_firstlineno + offset}" for offset in (1, 2))


def test_two_mistakes_through_one_library_line_are_two_findings(library, caplog):
    safetensorops.install("log")
    two_mistakes(library)
    two_mistakes(library)
    found = safetensorops.findings()
    assert [(f.file, f.line, f.caller, f.count) for f in found] == [
        (library.__file__, 3, c, 2) for c in (FIRST, SECOND)
    ]
    assert [str(frame) for frame in found[0].stack[-2:]] == [
        f"{FIRST} in two_mistakes",
        f"{library.__file__}:3 in build",
    ]
    assert caplog.text.count("called from: ") == 2


def test_each_is_warned_of(library):
    safetensorops.install("warn")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        two_mistakes(library)
    assert [FIRST in str(warning.message) for warning in seen] == [True, False]


def test_report_shows_the_callers(folder, library, cli):
    safetensorops.install("log")
    two_mistakes(library)
    _, table, _ = cli("report", folder)
    assert f"-      {FIRST}\n" in table and table.count(f"through: {library.__file__}:3") == 2
    findings = json.loads(cli("report", "--json", folder)[1])["findings"]
    assert [(f["file"], f["caller"], f["stack"][-1]["function"]) for f in findings] == [
        (library.__file__, caller, "build") for caller in (FIRST, SECOND)
    ]


def test_stack_is_bounded_and_keeps_the_caller(library):
    safetensorops.install()
    with pytest.raises(UnsafeOperationError, match=f"called from: {__file__}:") as caught:
        library.build(depth=100)
    finding = pickle.loads(pickle.dumps(caught.value.finding))
    assert len(finding.stack) == STACK_DEPTH and finding.stack[0].place == finding.caller


def test_own_line_has_no_caller_even_beneath_a_library(library, tmp_path):
    own = imported(write(tmp_path / "own.py", LIBRARY))
    safetensorops.install("log")
    library.call(own.build)
    own.build()
    assert [(f.file, f.caller, f.count) for f in safetensorops.findings()] == [(own.__file__, None, 2)]


def run_cells():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    for cell in ("import torch", "def build():\n    torch.nn.AdaptiveAvgPool2d(-5)", "build()"):
        shell.run_cell(cell, store_history=True).raise_error()


def test_notebook_cell_is_named(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    ending = isolated(run_cells, {"policy": "log"})
    (finding,) = ending.findings
    assert "at: Cell In[2]:2" in str(finding) and finding.stack[-2].file == "Cell In[3]"
