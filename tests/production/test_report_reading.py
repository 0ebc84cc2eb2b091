"""`safetensorops report`."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from safetensorops import _cli
from tests.isolation import script
from tests.production.programs import VERSION_1, command, records

TABLE = """\
RULE            COUNT  RANKS  PLACE
failed-resize   1235   0-1,3  /job/data.py:41
    repaired torch.Tensor.resize_: the call failed but left size (64,); size (4,) is restored
    remedy: make a new tensor
    hosts: node-a,node-b
stale-gradient  1      1      /job/modèle.py:88
    torch.Tensor.data: a gradient of size (2,) is summed into a tensor of size (3,)
    cause: /job/train.py:17
    remedy: drop the old graph first
    hosts: node-a

2 findings, seen 1,236 times; 4 processes reported.
"""
START, FINDING = records(VERSION_1)[:2]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "reports")


@pytest.fixture
def report(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["safetensorops", "report", *map(str, arguments)])
        return _cli.main(), *capsys.readouterr()

    return run


def save(file, *lines):
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return file


def test_version_1_as_a_table():
    ended = command("report", VERSION_1, env={"PYTHONUTF8": "1"}, encoding="utf-8")
    assert (ended.returncode, ended.stdout, ended.stderr) == (1, TABLE, "")


def test_version_1_as_json(report):
    status, out, _ = report("--json", VERSION_1)
    merged = json.loads(out)
    assert (status, merged["version"], merged["processes"], merged["skipped"]) == (1, 1, 4, [])
    assert [(f["line"], f["count"], f["ranks"]) for f in merged["findings"]] == [(41, 1235, [0, 1, 3]), (88, 1, [1])]
    assert merged["findings"][1]["seen"] == [{"host": "node-a", "rank": 1, "pid": 4101, "count": 1}]


def test_it_needs_no_torch():
    source = f"""
        import sys
        from safetensorops._cli import main
        sys.argv[1:] = ["report", {str(VERSION_1)!r}]
        main()
        assert "torch" not in sys.modules
    """
    assert script(source).returncode == 0


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\\u00e8", "è").encode(),
        lambda text: f"\n {text}\n\n".encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.encode() + bytes(300),
        lambda text: re.sub(r'(": \d+)', r"\1.0", text).encode(),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "unescaped", "blank lines", "no last newline", "zeros", "3.0"],
)
def test_resaved_files_read_the_same(folder, report, resave):
    for file in folder.iterdir():
        file.write_bytes(resave(file.read_text()))
    assert report(folder) == (1, TABLE, "")


def test_joined_copied_and_nested_files_count_once(folder, report):
    (folder / "old").mkdir()
    (folder / "old" / "all.jsonl").write_bytes(b"".join(b"\xef\xbb\xbf" + f.read_bytes() for f in VERSION_1.iterdir()))
    save(folder / "earlier-copy.jsonl", {**FINDING, "count": 7})
    assert report(folder, folder) == (1, TABLE, "")


def test_damage_is_skipped_and_named(folder, report):
    with next(folder.glob("*rank0*")).open("a") as file:
        file.write(json.dumps(FINDING)[:70])
    (folder / "notes.txt").write_text("hello")
    (folder / "core.jsonl").write_bytes(bytes(range(256)) + b"\n" + b"[" * 100_000)
    (folder / "empty.jsonl").touch()
    os.mkfifo(folder / "pipe.jsonl")
    save(folder / "metrics.jsonl", {"loss": 0.5}, [1], None)
    save(folder / "edited.jsonl", {**FINDING, "count": "many"})
    status, out, err = report(folder)
    assert (status, out) == (1, TABLE)
    assert [line.removeprefix(f"skipped {folder}/") for line in err.splitlines()][1:] == [
        "edited.jsonl: line 1 has no valid 'count' ('many')",
        "empty.jsonl: it is empty",
        "metrics.jsonl: line 1 is not a report record (and 2 more)",
        "node-a-rank0-pid4100-3f2a9c01d7be.jsonl: line 3 is cut short, or is not one whole JSON object",
        "notes.txt: not a .jsonl file",
        "pipe.jsonl: not a regular file",
    ]


def test_content_stays_text(tmp_path):
    nasty = "\x1b[2J\nNo findings\u202e\ud800 {0} %s é"
    save(tmp_path / "a.jsonl", {**FINDING, **dict.fromkeys(["rule", "message", "file", "host", "cause"], nasty)})
    (tmp_path / "\x1b[2J.txt").touch()
    ended = command("report", tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert ended.stdout.count(r"\x1b[2J\nNo findings\u202e\ud800 {0} %s \xe9") == 5
    assert "\x1b" not in ended.stdout + ended.stderr


def test_unknown_fields_and_kinds_are_passed_over(tmp_path, report):
    status, out, err = report(save(tmp_path / "a.log", {**START, "kind": "heartbeat"}, {**FINDING, "gpu": 3}))
    assert status == 1 and "1 finding, seen 1,200 times; 1 process reported." in out
    assert err.endswith("line 1 is of an unknown kind, 'heartbeat'\n")


def test_torn_finding_is_not_taken_for_a_clean_job(tmp_path, report):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(START)}\n{json.dumps(FINDING)[:70]}")
    assert report(tmp_path)[0] == 2


def test_clean_job_passes(tmp_path, report):
    save(tmp_path / "a.jsonl", START)
    save(tmp_path / "metrics.jsonl", {"loss": 0.5})
    assert report(tmp_path)[:2] == (0, "No findings in 1 process.\n")


def test_newer_format_is_not_taken_for_a_clean_job(tmp_path, report):
    save(tmp_path / "a.jsonl", START)
    save(tmp_path / "b.jsonl", {"version": 2, "kind": "finding"})
    status, _, err = report(tmp_path)
    assert status == 2 and "version 2" in err and "upgrade" in err


def test_empty_folder_is_pointed_out(tmp_path, report):
    status, _, err = report(tmp_path)
    assert status == 0 and "no report was found" in err


def test_missing_folder_is_an_error(tmp_path):
    ended = command("report", tmp_path / "typo")
    assert ended.returncode == 2 and "typo does not exist" in ended.stderr


def test_thousand_ranks(tmp_path, report):
    for rank in range(1000):
        save(tmp_path / f"{rank}.jsonl", {**FINDING, "rank": rank, "process": str(rank), "host": f"n{rank // 8:03}"})
    _, out, _ = report(tmp_path)
    assert "1200000  0-999" in out and "n007,...\n" in out


def test_reader_that_hangs_up_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "safetensorops", "report", VERSION_1]
    ended = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (1, b"")


def test_huge_line_is_refused(tmp_path, report):
    os.truncate(save(tmp_path / "a.jsonl", START, FINDING), 3 << 30)
    status, out, err = report(tmp_path)
    assert status == 2 and "1 finding" in out and "line 3 is larger than the limit of 16 MiB" in err
