"""`# safetensorops: ignore[...]`."""

import importlib
import linecache
import zipfile
from contextlib import suppress

import pytest
import torch

import safetensorops
from safetensorops._findings import comments
from tests.production.programs import UNSAFE, imported, line_of, write

pytestmark = pytest.mark.core

IGNORE = "# safetensorops: ignore[pool-arguments]"


def lines_found(path):
    with safetensorops.guard("log") as found:
        imported(path)
    return [finding.line for finding in found]


@pytest.mark.parametrize(
    ("comment", "is_silenced"),
    [
        (IGNORE, True),
        ("#safetensorops:ignore[pool-arguments]", True),
        ("# SafeTensorOps : IGNORE [ invalid-size , Pool_Arguments, ] as it is a placeholder", True),
        ("# noqa: E501  # safetensorops: ignore['pool-arguments']  # type: ignore[misc]", True),
        ("# safetensorops: ignore[invalid-size pool-arguments]", True),
        ("# safetensorops: ignore[invalid-size]  # safetensorops: ignore=pool-arguments", True),
        ("# safetensorops: ignore(pool-arguments)", True),
        ("# safetensorops: ignore[ALL]", True),
        ("# safetensorops: ignore", True),
        ("# safetensorops: ignore -- a placeholder", True),
        ("# safetensorops: ignore[invalid-size] but not pool-arguments", False),
        ("# safetensorops: ignore invalid-size", False),
        ("# safetensorops: ignore because all is well", False),
        ("# safetensorops: ignore[pool]", False),
        ("# safetensorops: ignore[]", False),
        ("# safetensorops: ignored", False),
        ("# type: ignore", False),
        (f"; '{IGNORE}'", False),
    ],
)
def test_as_people_type_it(tmp_path, comment, is_silenced):
    program = write(tmp_path / "a.py", f"import torch\nUNSAFE\nUNSAFE  {comment}\nUNSAFE\n")
    assert lines_found(program) == ([2, 4] if is_silenced else [2, 3, 4])


def test_calls_over_several_lines(tmp_path):
    source = f"""
        from torch.nn import MaxPool2d as Pool, Sequential
        Pool(  {IGNORE}
            -1
        )
        Pool(
            -1
        )  {IGNORE}
        {IGNORE}
        Pool(-1)
        Sequential(
            Pool(
                -1,  {IGNORE}
            ),
            Pool(-1),  {IGNORE}
            Pool(-2),
            Pool(
                -1
            ),  {IGNORE}
            {IGNORE}
            Pool(-1),
        )
        if True:  {IGNORE}
            Pool(-3)
    """
    program = write(tmp_path / "a.py", source)
    assert lines_found(program) == [line_of(program, "-2"), line_of(program, "-3")]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("latin-1", "\n"), ("utf-8", "\r")])
def test_as_editors_save_it(tmp_path, encoding, newline):
    source = f"# coding: {encoding.removesuffix('-sig')}\nimport torch\n\f\n{UNSAFE}\n{UNSAFE}  {IGNORE} modèle"
    (tmp_path / "a.py").write_text(source, encoding=encoding, newline=newline)
    assert lines_found(tmp_path / "a.py") == [4]


def test_comment_that_is_added_counts_after_a_reload(tmp_path):
    assert lines_found(write(tmp_path / "a.py", "import torch\nUNSAFE")) == [2]
    assert lines_found(write(tmp_path / "a.py", f"import torch\nUNSAFE  {IGNORE}")) == []


def test_source_that_is_in_no_file(tmp_path, monkeypatch):
    source = f"import torch\n{UNSAFE}  {IGNORE}\n"
    with zipfile.ZipFile(tmp_path / "job.zip", "w") as archive:
        archive.writestr("zipped_layers.py", source)
    monkeypatch.syspath_prepend(tmp_path / "job.zip")
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, source.splitlines(True), "<cell>"))
    with safetensorops.guard() as found:
        importlib.import_module("zipped_layers")
        exec(compile(source, "<cell>", "exec"), {"__name__": "__main__"})
    assert not found


def test_at_the_caller(tmp_path):
    library = imported(write(tmp_path / "site-packages" / "library.py", "import torch\nbuild = lambda: UNSAFE"))
    safetensorops.install()
    library.build()  # safetensorops: ignore[pool-arguments]
    with pytest.raises(safetensorops.UnsafeOperationError):
        library.build()


def test_repair_is_still_made():
    borrowed = torch.frombuffer(bytearray(4), dtype=torch.uint8)
    with safetensorops.guard() as found, suppress(RuntimeError):
        borrowed.resize_(64)  # safetensorops: ignore[failed-resize]
    assert borrowed.shape == (4,) and not found


def test_safe_calls_look_for_no_comment(monkeypatch):
    looked = []
    monkeypatch.setattr(comments, "silence", lambda *_: looked.append(True))
    with safetensorops.guard():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.MaxPool1d(2))
        model(torch.ones(1, 2)).sum().backward()
        assert not looked
    with safetensorops.guard("log"):
        torch.nn.MaxPool2d(-1)
    assert looked
