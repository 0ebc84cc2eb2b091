"""`pytest --safetensorops`."""

import re
from xml.etree import ElementTree

import pytest

from tests.isolation import python
from tests.production.programs import command, line_of, write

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


    def repair(*_):
        borrowed = torch.frombuffer(bytearray(4), dtype=torch.uint8)
        with contextlib.suppress(RuntimeError):
            borrowed.resize_(64)
        return borrowed.numel()


    def test_FAILED_by_a_repair():
        assert repair() == 4


    def test_FAILED_by_a_repair_in_a_loader_worker():
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=repair, multiprocessing_context="fork"))


    def test_FAILED_by_a_rule_that_only_reports():
        torch.nn.Linear(4, 4, device="meta").to_empty(device="cpu")(torch.ones(4))


    @pytest.mark.xfail(strict=True)
    def test_XFAIL_by_a_repair():
        repair()


    @pytest.mark.safetensorops("failed-resize=log")
    def test_PASSED_with_a_logged_repair():
        assert repair() == 4


    @pytest.mark.safetensorops("log", repair=False)
    def test_PASSED_without_the_repair():
        assert not safetensorops._findings.context.policies().repair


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
    output = run_pytest(tmp_path, "-n", workers, "--junitxml=junit.xml", "--safetensorops", "suite").stdout

    outcomes = {name: outcome for outcome, name in re.findall(r"^([A-Z]+) suite/\S*::(test_\w+)", output, re.M)}
    assert outcomes == {name: name.split("_")[1] for name in re.findall(r"def (test_\w+)", SUITE)}, output
    assert "the error did not reach the test" in output and "safetensorops: unknown rule 'pool'" in output
    assert re.search(rf"^pool-arguments +9 +- +{suite}:{line_of(suite, 'Pool')}$", output, re.M), output
    assert "outside any test" not in output

    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")}
    assert "[failed-resize]" in cases["test_FAILED_by_a_repair"].find("failure").get("message")
    (noted,) = cases["test_PASSED_with_a_logged_repair"].iter("property")
    assert noted.get("name") == "safetensorops" and noted.get("value").startswith("repaired [failed-resize]")
    assert not list(cases["test_PASSED_with_all_off"].iter("property"))


LEGACY = """
    import contextlib, pytest, torch

    def test_repair():
        with contextlib.suppress(RuntimeError):
            torch.frombuffer(bytearray(4), dtype=torch.uint8).resize_(64)

    def test_refusal():
        UNSAFE

    def test_expected_refusal():
        with pytest.raises(RuntimeError):
            torch.nn.MaxPool2d(-1)
"""


def test_baseline_lets_known_findings_pass(tmp_path):
    write(tmp_path / "test_legacy.py", LEGACY)
    assert "2 failed, 1 passed" in run_pytest(tmp_path, "--safetensorops", env={"SAFETENSOROPS_REPORT": "found"}).stdout
    write(tmp_path / "known.json", command("report", "--json", tmp_path / "found").stdout)
    write(tmp_path / "test_legacy.py", f"    # moved\n{LEGACY}\n    def test_copy():\n        UNSAFE\n")
    output = run_pytest(tmp_path, "--safetensorops-baseline", "known.json").stdout
    assert "1 failed, 3 passed" in output and "FAILED test_legacy.py::test_copy" in output, output
    assert "1 new finding, seen 1 time; 1 process reported; 3 in the baseline." in output


@pytest.mark.parametrize("workers", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_repair_outside_any_test_fails_the_run(tmp_path, workers):
    write(tmp_path / "test_legacy.py", f"{LEGACY}\n    test_repair()\n")
    ended = run_pytest(tmp_path, "--safetensorops", "-n", workers, "-k", "expected")
    assert ended.returncode == 1 and "outside any test a fault was repaired" in ended.stdout, ended.stdout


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


def test_missing_baseline_is_a_usage_error(tmp_path):
    ended = run_pytest(tmp_path, "--safetensorops-baseline=known.json")
    assert ended.returncode == pytest.ExitCode.USAGE_ERROR and "cannot read the baseline" in ended.stderr
