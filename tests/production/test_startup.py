"""SAFETENSOROPS, with no change to the program. These need the package to be installed."""

import re

import pytest

from safetensorops import _startup
from safetensorops._findings import settings
from tests.isolation import python, script
from tests.production.programs import line_of, write

ON = {"SAFETENSOROPS": "1"}


def complaints(ended):
    """Standard error, less the notices of rules that an old torch cannot support."""
    return re.sub("safetensorops has turned off .*: this torch .*\n", "", ended.stderr).splitlines()


@pytest.mark.core
def test_unchanged_program_is_guarded(tmp_path):
    program = write(tmp_path / "train.py", "import torch.nn\nUNSAFE\n")
    ended = python(program, env={"SAFETENSOROPS": " True "})
    assert ended.returncode == 1
    assert "[pool-arguments]" in ended.stderr and f"at: {program}:{line_of(program, 'Pool')}" in ended.stderr


def test_nothing_is_imported_until_torch_is():
    modules = "import sys; print(sorted(sys.modules))"
    assert script(modules, env=ON).stdout == script(modules).stdout
    assert "'safetensorops'" not in script(modules, env=ON).stdout


def test_hook_is_armed_only_by_the_variable():
    count = "import sys; print(len(sys.meta_path))"
    unset, empty, on = (int(script(count, env=env).stdout) for env in ({}, {"SAFETENSOROPS": ""}, ON))
    assert unset == empty == on - 1


def test_second_start_and_a_mere_look_for_torch_are_harmless():
    ended = script(
        """
        import importlib.machinery, importlib.util, site, sys

        finders = list(sys.meta_path)
        for folder in site.getsitepackages():
            site.addpackage(folder, "safetensorops.pth", set())
        assert sys.meta_path == finders
        assert importlib.util.find_spec("torch").origin.endswith("__init__.py")

        import safetensorops
        assert "torch" not in sys.modules
        import torch
        assert safetensorops.is_installed()
        assert type(torch.__loader__) is type(torch.__spec__.loader) is importlib.machinery.SourceFileLoader
        """,
        env=ON,
    )
    assert (ended.returncode, complaints(ended)) == (0, [])


def test_install_that_itself_imports_torch_keeps_its_options():
    ended = script(
        """
        import safetensorops
        safetensorops.install(rules={"pool-arguments": "off"})
        import torch
        torch.nn.AdaptiveAvgPool2d((-5, 7))
        assert safetensorops.is_installed()
        """,
        env=ON,
    )
    assert (ended.returncode, complaints(ended)) == (0, [])


def test_off_does_not_even_load_the_engine():
    ended = script(
        "import sys, torch; print('safetensorops._runtime.engine' in sys.modules)", env={"SAFETENSOROPS": "0"}
    )
    assert (ended.stdout, ended.stderr) == ("False\n", "")


@pytest.mark.parametrize(("value", "valid"), [("wran", "raise, warn, log, off"), ("pool=off", "pool-arguments")])
def test_unknown_word_stops_the_program(value, valid):
    ended = script(
        """
        try:
            import torch
        except Exception:
            pass
        print("went on")
        """,
        env={"SAFETENSOROPS": value},
    )
    assert (ended.returncode, ended.stdout) == (2, "")
    assert ended.stderr.startswith("SAFETENSOROPS: unknown") and valid in ended.stderr
    assert "Traceback" not in ended.stderr


def test_failure_to_start_lets_the_program_run(monkeypatch, caplog):
    monkeypatch.setenv("SAFETENSOROPS", "1")
    monkeypatch.setattr("safetensorops._runtime.activation.reinstall", lambda: 1 / 0)
    _startup.start()
    assert "runs unguarded" in caplog.text and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("text", ["on", "off", "warn,strict", "log,strict=off,pool-arguments=off,invalid-size=on"])
def test_settings_are_spelt_as_they_were_read(text):
    assert _startup.spell(settings.parse(text)) == text


def test_senseless_size_stops_the_program():
    ended = script("import torch; print('went on')", env={**ON, "SAFETENSOROPS_MAX_HELD_BYTES": "lots"})
    assert (ended.returncode, ended.stdout) == (2, "")
    assert ended.stderr.startswith("SAFETENSOROPS_MAX_HELD_BYTES: 'lots' is not a size")
