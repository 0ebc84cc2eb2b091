"""`pytest --safetensorops`."""

import re

import pytest

from tests.isolation import python
from tests.production.programs import line_of, write

SUITE = """
    import contextlib, os, threading, unittest
    import pytest, torch
    import safetensorops


    def unsafe():
        UNSAFE


    def swallow():
        with contextlib.suppress(Exception):
            unsafe()


    @pytest.fixture
    def unsafe_teardown():
        yield
        swallow()


    def test_FAILED_plainly():
        unsafe()


    def test_FAILED_though_swallowed():
        swallow()


    def test_FAILED_in_a_thread():
        thread = threading.Thread(target=swallow)
        thread.start()
        thread.join()


    def test_ERROR_in_teardown(unsafe_teardown):
        pass


    def test_PASSED_as_expected():
        with pytest.raises(RuntimeError):
            unsafe()
        with unittest.TestCase().assertRaises(KeyError):
            try:
                unsafe()
            except RuntimeError as error:
                raise KeyError from error


    @pytest.mark.safetensorops("warn")
    def test_PASSED_with_a_warning():
        with pytest.warns(safetensorops.UnsafeOperationWarning):
            unsafe()


    @pytest.mark.safetensorops(rules={"pool-arguments": "off"})
    class TestMarkedClass:
        def test_PASSED_with_the_rule_off(self):
            unsafe()

        @pytest.mark.safetensorops("pool-arguments=raise", strict=True)
        def test_FAILED_as_the_nearer_marker_wins(self):
            assert "strict" in os.environ["SAFETENSOROPS"]
            unsafe()


    @pytest.mark.safetensorops("off")
    def test_PASSED_with_all_off():
        assert not safetensorops.is_installed()


    def test_PASSED_after_switching_off():
        assert safetensorops.is_installed()
        safetensorops.uninstall()


    def test_FAILED_for_all_that():
        unsafe()


    @pytest.mark.safetensorops(rules={"pool": "off"})
    def test_ERROR_in_the_marker():
        pass
"""


def run_pytest(folder, *arguments, **options):
    plugins = ["-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
    return python("-m", "pytest", *plugins, "-rA", "--strict-markers", *arguments, cwd=folder, **options)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_test_ends_as_its_name_says(tmp_path, workers):
    suite = write(tmp_path / "suite" / "test_suite.py", SUITE)
    write(tmp_path / "test_not_chosen.py", "raise SystemExit")
    output = run_pytest(tmp_path, "-n", workers, "--safetensorops", "suite").stdout

    outcomes = {name: outcome for outcome, name in re.findall(r"^([A-Z]+) suite/\S*::(test_\w+)", output, re.M)}
    assert outcomes == {name: name.split("_")[1] for name in re.findall(r"def (test_\w+)", SUITE)}, output
    assert "the error did not reach the test" in output and "safetensorops: unknown rule 'pool'" in output
    assert re.search(rf"^pool-arguments +9 +- +{suite}:{line_of(suite, 'Pool')}$", output, re.M), output


def test_spec_and_a_conftest_that_comes_before_torch(tmp_path):
    conftest = """
        import sys
        def pytest_addoption(parser):
            parser.addoption("--own", action="store_true")
        def pytest_collection():
            assert "torch" not in sys.modules
    """
    write(tmp_path / "suite" / "conftest.py", conftest)
    write(tmp_path / "suite" / "test_one.py", "import torch\nUNSAFE\ndef test_one():\n    UNSAFE\n")
    ended = run_pytest(tmp_path, "--safetensorops=warn", "--own", "suite")
    assert ended.returncode == 0 and "2 findings, seen 2 times" in ended.stdout, ended.stdout + ended.stderr


def test_it_is_inert_unless_asked(tmp_path):
    source = """
        import os, sys, pytest
        @pytest.mark.safetensorops("raise")
        def test_inert():
            assert "safetensorops._pytest_plugin" in sys.modules
            assert not {"torch", "numpy", "wrapt", "safetensorops._pytest_plugin.run"} & set(sys.modules)
            assert "SAFETENSOROPS" not in os.environ
    """
    ended = run_pytest(write(tmp_path / "test_inert.py", source).parent)
    assert ended.returncode == 0 and "= safetensorops =" not in ended.stdout, ended.stdout


def test_bad_spec_is_a_usage_error(tmp_path):
    ended = run_pytest(tmp_path, "--safetensorops=wran")
    assert ended.returncode == pytest.ExitCode.USAGE_ERROR and "raise, warn, log, off" in ended.stderr
