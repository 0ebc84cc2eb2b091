"""`report --baseline`."""

import itertools
import json
import runpy
from pathlib import Path

import pytest

import safetensorops
from safetensorops._findings import reporting
from tests.production.programs import VERSION_1, imported, write

RELEASED_JSON = Path(__file__).parent / "report-v1.json"
"""What the first release's `report --json` printed for VERSION_1. It never changes."""

OLD = """
    from torch import nn
    def build():
        nn.MaxPool2d(-1)
        nn.AvgPool2d(-1)
    build()
    library.build()
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs a program in a checkout of its own, and returns the folder of its report."""
    checkouts = (tmp_path / str(number) for number in itertools.count())

    def run(source, name="train.py"):
        checkout = next(checkouts)
        library = write(checkout / "site-packages" / "library.py", "import torch\ndef build():\n    UNSAFE")
        monkeypatch.setenv("SAFETENSOROPS_REPORT", str(checkout / "report"))
        reporting.forget()
        with safetensorops.guard("log"):
            runpy.run_path(str(write(checkout / name, source)), {"library": imported(library)})
        return checkout / "report"

    return run


@pytest.fixture
def baseline(job, cli, tmp_path):
    return write(tmp_path / "baseline.json", cli("report", "--json", job(OLD))[1])


def new_lines(cli, baseline, folder):
    status, out, _ = cli("report", "--json", "--baseline", baseline, folder)
    places = [f["caller"] or f"{f['file']}:{f['line']}" for f in json.loads(out)["findings"] if f["new"]]
    assert status == bool(places)
    return [int(place.rpartition(":")[2]) for place in places]


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("", "", []),
        ("import nn\n", "import nn\n\n\n", []),
        ("nn.MaxPool2d(-1)", "nn.MaxPool2d( -1 )  # a placeholder", []),
        ("def build():", "def build(): renamed()\n    def renamed():", []),
        ("nn.MaxPool2d(-1)", "pass", []),
        ("nn.MaxPool2d(-1)", "nn.MaxPool1d(-1)\n        nn.MaxPool2d(-1)", [3]),
        ("nn.MaxPool2d(-1)", "nn.MaxPool2d(-2)", [3]),
        ("import nn\n", "import nn\n    nn.MaxPool2d(-1)\n", [2]),
        ("library.build()", "layer = library.build()\n    library.build()", [6]),
    ],
    ids=["same", "moved", "formatted", "renamed", "fixed", "added", "replaced", "copied", "second caller"],
)
def test_only_new_findings_fail(job, cli, baseline, old, new, lines):
    assert new_lines(cli, baseline, job(OLD.replace(old, new))) == lines


def test_same_lines_in_another_file_are_new(job, cli, baseline):
    assert sorted(new_lines(cli, baseline, job(OLD, "evaluate.py"))) == [3, 4, 6]


def test_table_shows_only_what_is_new(job, cli, baseline):
    assert cli("report", "--baseline", baseline, job(OLD))[1].endswith(
        "No new findings in 1 process; 3 in the baseline.\n"
    )
    out = cli("report", "--baseline", baseline, job(OLD + "    nn.MaxPool1d(-1)"))[1]
    assert out.count("remedy") == 1 and "1 new finding, seen 1 time; 1 process reported; 3 in the baseline." in out


def test_baseline_of_the_first_release(job, cli, baseline):
    assert new_lines(cli, RELEASED_JSON, VERSION_1) == []
    document = json.loads(baseline.read_text())
    for finding in document["findings"]:
        del finding["caller"], finding["stack"], finding["fingerprint"]
    baseline.write_text(json.dumps(document))
    moved = OLD.replace("import nn\n", "import nn\n\n") + "    library.build()\n"
    assert new_lines(cli, baseline, job(moved)) == []
    assert new_lines(cli, baseline, job(moved + "    nn.MaxPool1d(-1)")) == [9]


def test_json_keeps_all_that_the_first_release_printed(cli):
    released, now = json.loads(RELEASED_JSON.read_text()), json.loads(cli("report", "--json", VERSION_1)[1])
    for old, new in zip(released.pop("findings"), now["findings"], strict=True):
        assert old.items() <= new.items()
    assert released.items() <= now.items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_baseline_as_powershell_saves_it(cli, tmp_path, encoding):
    (tmp_path / "b.json").write_text(RELEASED_JSON.read_text(), encoding=encoding, newline="\r\n")
    assert new_lines(cli, tmp_path / "b.json", VERSION_1) == []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "cannot read the baseline"),
        ("", "it is empty"),
        ("RULE  COUNT", "not one whole JSON object"),
        ("[]", "no list of findings"),
        ('{"version": 2, "findings": []}', "version 2"),
        ('{"version": 1, "findings": [{"rule": 5}]}', "finding 1 has no valid 'rule'"),
    ],
)
def test_bad_baseline_is_explained(cli, tmp_path, text, complaint):
    file = tmp_path / "b.json" if text is None else write(tmp_path / "b.json", text)
    status, out, err = cli("report", "--baseline", file, VERSION_1)
    assert (status, out) == (2, "") and complaint in err


def test_huge_baseline_is_refused(cli, tmp_path):
    with open(tmp_path / "b.json", "wb") as file:
        file.truncate(3 << 30)
    status, _, err = cli("report", "--baseline", tmp_path / "b.json", VERSION_1)
    assert status == 2 and "larger than the limit of 512 MiB" in err


def test_baseline_from_a_mac_that_decomposes_accents(cli, tmp_path):
    text = RELEASED_JSON.read_text()
    assert r"\u00e8" in text
    (tmp_path / "b.json").write_text(text.replace(r"\u00e8", r"e\u0300"))
    assert new_lines(cli, tmp_path / "b.json", VERSION_1) == []
