"""`[tool.safetensorops]` in pyproject.toml."""

import os
import re
import sys
import textwrap
from contextlib import suppress

import pytest
import torch

import safetensorops
from safetensorops import UnsafeOperationError, _startup
from safetensorops._findings import context, project, reporting
from safetensorops._findings.ignores import Ignores
from tests.core.support import needs_native
from tests.isolation import python
from tests.production.programs import command, imported, write

pytestmark = pytest.mark.core

MODULE = """
    import torch
    from safetensorops._findings import reporting
    def unsafe():
        UNSAFE
    def call(function):
        function()
    def refuses():
        return reporting.refuses("pool-arguments")
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Writes the table, in a folder above the working directory."""

    def save(table):
        return write(tmp_path / "pyproject.toml", f"[tool.safetensorops]\n{textwrap.dedent(table)}")

    (tmp_path / "jobs").mkdir()
    monkeypatch.chdir(tmp_path / "jobs")
    return save


def policies():
    return [context.policy_of(rule) for rule in ("pool-arguments", "invalid-size", "out-spill-early")]


@pytest.mark.parametrize(
    ("options", "variable", "expected"),
    [
        ({}, "", ["off", "warn", "warn"]),
        ({}, "1", ["off", "warn", "warn"]),
        ({"policy": "raise", "strict": False}, "", ["off", "raise", "off"]),
        ({"rules": {"pool-arguments": "log"}}, "", ["log", "warn", "warn"]),
        ({"policy": "raise"}, "log,strict=off,pool-arguments=on", ["log", "log", "off"]),
        ({"policy": "off"}, "", ["off", "off", "off"]),
    ],
)
@pytest.mark.parametrize("is_scoped", [False, True])
def test_code_and_the_variable_win(settings, monkeypatch, options, variable, expected, is_scoped):
    settings('policy = "warn"\nstrict = true\nrules = { pool-arguments = "off", invalid-size = "warn" }')
    monkeypatch.setenv("SAFETENSOROPS", variable)
    if is_scoped:
        with safetensorops.guard(**options):
            assert policies() == expected
    else:
        safetensorops.install(**options)
        assert policies() == expected


def test_nearest_file_with_the_table_is_read_and_outlasts_a_change_of_directory(settings, tmp_path, monkeypatch):
    settings('policy = "log"')
    write(tmp_path / "jobs" / "pyproject.toml", '[project]\ndependencies = ["safetensorops"]\nbroken')
    safetensorops.install()
    monkeypatch.chdir(tmp_path.parent)
    with safetensorops.guard():
        assert policies()[0] == "log"


@pytest.mark.parametrize("text", ['[tool.safetensorops]\npolicy = "log"', 'policy = " Log"'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_variable_names_another_file(settings, tmp_path, monkeypatch, text, encoding):
    settings('policy = "warn"')
    (tmp_path / "jobs" / "fleet.toml").write_text(f"# modèle\n{text}", encoding=encoding, newline="\r\n")
    monkeypatch.setenv("SAFETENSOROPS_CONFIG", "fleet.toml")
    safetensorops.install()
    assert policies()[0] == "log" and os.environ["SAFETENSOROPS_CONFIG"] == str(tmp_path / "jobs" / "fleet.toml")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_file_must_be_utf_8_if_it_holds_our_table(settings, encoding):
    file = settings("")
    file.write_text("# modèle\n[tool.ruff]", encoding=encoding)
    assert project.find().file is None
    file.write_text("# modèle\n[tool.safetensorops]", encoding=encoding)
    with pytest.raises(ValueError, match="save it as UTF-8"):
        project.find()


@pytest.mark.parametrize("named", ["", "../pyproject.toml", "/dev/zero"])
def test_huge_file_stops_the_program(settings, monkeypatch, capsys, named):
    os.truncate(settings('policy = "log"\n'), 3 << 30)
    monkeypatch.setenv("SAFETENSOROPS_CONFIG", named)
    monkeypatch.setenv("SAFETENSOROPS", "1")
    with pytest.raises(SystemExit, match="2"):
        _startup.start()
    assert "larger than the limit of 4 MiB" in capsys.readouterr().err


def test_file_can_turn_repairs_off(settings):
    settings("repair = false")
    safetensorops.install()
    assert not context.policies().repair


@pytest.mark.parametrize(("text", "complaint"), [(None, "cannot read"), ("[tool.ruff]", r"no \[tool.safetensorops\]")])
def test_named_file_must_hold_settings(tmp_path, monkeypatch, text, complaint):
    monkeypatch.setenv("SAFETENSOROPS_CONFIG", str(write(tmp_path / "a.toml", text) if text else tmp_path / "a.toml"))
    with pytest.raises(ValueError, match=f"SAFETENSOROPS_CONFIG: .*{complaint}"):
        safetensorops.install()


def test_strangers_file_in_a_shared_folder_is_passed_over(settings, tmp_path, monkeypatch, caplog):
    file = settings('policy = "log"')
    if os.geteuid() == 0:
        os.chown(file, 4321, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    assert project.find().file == file
    tmp_path.chmod(0o1777)
    assert project.find().file is None and f"{file} is passed over" in caplog.text


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("per_file_ignores = {}", "did you mean 'per-file-ignores'.*policy, strict, repair, rules, plugins"),
        ('policy = "loud"', "unknown policy 'loud'; choose from raise, warn"),
        ("policy = warn", "not valid TOML.*line 2"),
        ('strict = "yes"', "strict must be True or False"),
        ('rules = ["pool-arguments"]', "rules must be a table"),
        ('rules = { pool_arguments = "off" }', "did you mean 'pool-arguments'.*shared-growth"),
        ('per-file-ignores = { "a/*" = ["pool"] }', "unknown rule 'pool'.*shared-growth"),
        ('per-file-ignores = { legacy.py = ["pool-arguments"] }', "a key with a dot in it needs quotes"),
        ('repair = "off"', "repair must be True or False"),
        pytest.param("plugins = " + "[" * 5000, "not valid TOML", id="nested"),
        ('per-file-ignores = { "[a.py" = ["ALL"] }', r"'\[a.py' has an unmatched \["),
        ('per-file-ignores = { "{a,b.py" = ["ALL"] }', "has an unmatched {"),
        ('per-file-ignores = { "[z-a].py" = ["ALL"] }', "runs backwards"),
        ("plugins = [1]", "must be a list of names"),
        ('plugins = ["no_such_plugin"]', "cannot import the plugin 'no_such_plugin'"),
    ],
)
def test_mistake_is_named_and_changes_nothing(settings, monkeypatch, table, complaint):
    safetensorops.install("log")
    file = settings(table)
    with pytest.raises(ValueError, match=f"{re.escape(str(file))}.*{complaint}"):
        safetensorops.install()
    assert policies()[0] == "log"
    monkeypatch.setenv("SAFETENSOROPS", "off")
    safetensorops.install()
    assert not safetensorops.is_installed()


@pytest.mark.parametrize(
    ("pattern", "file", "package", "is_ignored"),
    [
        ("vendor/*", "/repo/vendor/a/b.py", None, True),
        ("vendor/*", "/repo/src/vendor/b.py", None, False),
        ("vendor/*", "/repo/vendors/b.py", "vendors", False),
        ("vendor/*", "/venv/site-packages/vendor/nn/b.py", "vendor.nn", True),
        ("vendor/*", "/venv/site-packages/other/vendor/b.py", "other.vendor", False),
        ("./vendor/", "/repo/vendor/b.py", None, True),
        ("vendor\\*", "/repo/vendor/b.py", None, True),
        ("__init__.py", "/repo/a/__init__.py", "a", True),
        ("**/{tests,docs}/*", "/repo/tests/a.py", None, True),
        ("**/{tests,docs}/*", "/repo/src/docs/a.py", None, True),
        ("**/{tests,docs}/*", "/repo/contests/a.py", None, False),
        ("src/**/old_?.py", "/repo/src/old_1.py", None, True),
        ("/opt/legacy/*", "/opt/legacy/a.py", None, True),
        ("mod\u00e8le.py", "/repo/mode\u0300le.py", None, True),
        ("[^a].py", "/repo/a.py", None, False),
        ("[^a].py", "/repo/b.py", None, True),
        ("[!a-c].py", "/repo/^.py", None, True),
        ("./a.py", "/repo/a.py", None, True),
        ("./a.py", "/repo/src/a.py", None, False),
        ("*/a.py", "/repo/a.py", None, False),
        ("../other/*", "/other/a.py", None, True),
        ("src/../tools//*.py", "/repo/tools/a.py", None, True),
        ("**/repo/*", "/repo/a.py", None, False),
        ("**/vendor/*", "/venv/site-packages/vendor/a.py", None, True),
        ("src/a**/b.py", "/repo/src/ab.py", None, False),
        ("\\[id\\].py", "/repo/[id].py", None, True),
        pytest.param("{a,b}" * 60, "/repo/" + "ab" * 30, None, True, id="many braces"),
        ("!src/*", "/repo/src/a.py", None, False),
        ("!src/*", "/repo/scripts/a.py", None, True),
    ],
)
def test_patterns(pattern, file, package, is_ignored):
    ignores = Ignores("/repo", {pattern: {"a"}})
    assert (ignores.cover("a", (file, package)), ignores.cover("b", (file, package))) == (is_ignored, False)


@pytest.mark.parametrize("ignored", ['["pool-arguments"]', '["ALL"]'])
def test_ignored_call_goes_ahead_in_silence(settings, tmp_path, folder, caplog, cli, ignored):
    settings(f'[tool.safetensorops.per-file-ignores]\n"vendor/*" = {ignored}')
    vendored = imported(write(tmp_path / "vendor" / "layers.py", MODULE))
    installed = imported(write(tmp_path / "site-packages" / "vendor" / "nn.py", MODULE), "vendor.nn")
    library = imported(write(tmp_path / "site-packages" / "library.py", MODULE))
    safetensorops.install()
    vendored.unsafe()
    installed.unsafe()
    vendored.call(library.unsafe)
    assert not safetensorops.findings() and "pool-arguments" not in caplog.text and cli("report", folder)[0] == 0
    assert reporting.refuses("pool-arguments") and not vendored.refuses()
    for mistake in (library.unsafe, lambda: vendored.call(lambda: torch.nn.MaxPool2d(-1))):
        with pytest.raises(UnsafeOperationError):
            mistake()


def test_repair_is_still_made(settings):
    settings(f'per-file-ignores = {{ "{os.path.basename(__file__)}" = ["failed-resize"] }}')
    safetensorops.install()
    borrowed = torch.frombuffer(bytearray(4), dtype=torch.uint8)
    with suppress(RuntimeError):
        borrowed.resize_(64)
    assert borrowed.shape == (4,) and not safetensorops.findings()


@pytest.mark.parametrize("way_in", ["install", "rules"])
def test_plugins_are_found_beside_the_file(settings, tmp_path, cli, way_in):
    settings('plugins = ["shop_checks"]\nrules = { "shop/pair" = "warn" }')
    write(tmp_path / "shop_checks.py", "")
    path = sys.path.copy()
    if way_in == "install":
        safetensorops.install()
    else:
        assert cli("rules")[0] == 0
    assert sys.modules.pop("shop_checks") and sys.path == path


@pytest.mark.slow
def test_file_alone_switches_nothing_on_and_is_found_beside_the_script(tmp_path):
    write(tmp_path / "repo" / "pyproject.toml", '[tool.safetensorops]\npolicy = "log"')
    program = write(tmp_path / "repo" / "src" / "train.py", "import torch\nUNSAFE\n")
    unguarded, guarded = (python(program, cwd=tmp_path, env={"SAFETENSOROPS": value}) for value in ("", "1"))
    assert (unguarded.returncode, "pool-arguments" in unguarded.stderr) == (0, False)
    assert (guarded.returncode, "[pool-arguments]" in guarded.stderr) == (0, True)


def test_mistake_stops_the_program(settings, monkeypatch, capsys):
    file = settings('polcy = "log"')
    monkeypatch.setenv("SAFETENSOROPS", "1")
    with pytest.raises(SystemExit, match="2"):
        _startup.start()
    assert capsys.readouterr().err.startswith(f"{file}: unknown key 'polcy'")


PLUGIN = """
    import safetensorops

    @safetensorops.precondition("shop::pair", rule="shop/pair-sizes", remedy="pad the shorter one")
    def _(left, right):
        return None if left.shape == right.shape else "the sizes differ"
"""


@needs_native
def test_plugins_rule_obeys_the_file(tmp_path):
    table = '[tool.safetensorops]\nplugins = ["shop_checks"]\nrules = { "shop/pair-sizes" = "log" }'
    write(tmp_path / "pyproject.toml", table)
    write(tmp_path / "shop_checks.py", PLUGIN)
    source = """
        import torch
        shop = torch.library.Library("shop", "DEF")
        shop.define("pair(Tensor left, Tensor right) -> Tensor")
        shop.impl("pair", lambda left, right: left.clone(), "CPU")
        torch.ops.shop.pair(torch.ones(2), torch.ones(3))
    """
    ended = command("run", write(tmp_path / "jobs" / "train.py", source), cwd=tmp_path)
    assert ended.returncode == 0 and re.search(r"^shop/pair-sizes +1 +- +\S+train.py:5$", ended.stderr, re.M), ended


@pytest.mark.slow
def test_doctor_shows_the_file_and_does_not_obey_it(settings, tmp_path):
    file = settings(
        """
        policy = "log"
        plugins = ["shop_checks"]
        rules = { pool-arguments = "off", "shop/pair-size" = "warn" }
        """
    )
    write(tmp_path / "shop_checks.py", PLUGIN)
    ended = command("doctor")
    assert ended.returncode == 0, ended.stdout
    for row in (
        rf"settings file +{file} \(plugins: shop_checks\)",
        r"invalid-size +active \(log\)",
        r"pool-arguments +ready \(off in the settings file\)",
        r"shop/pair-sizes +active \(log\)",
        "shop/pair-size +named in the settings, but no plugin registers it",
    ):
        assert re.search(row, ended.stdout), ended.stdout
