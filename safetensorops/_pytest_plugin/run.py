"""A pytest run under the guards. It works through the variables, so that threads and children follow."""

from __future__ import annotations

import os
import sys
import unittest
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from safetensorops import _startup
from safetensorops._findings import Finding, UnsafeOperationError, project, reporting, reports, settings
from safetensorops._findings.reports import table
from safetensorops._findings.reports.collection import Collection
from safetensorops._findings.settings import VARIABLE, Options, SettingsError
from safetensorops._runtime import activation
from safetensorops._startup.finder import wait_for_torch


class GuardedRun:
    def __init__(self, spec: str, root: Path) -> None:
        self._settings_file = _settings_file(root)
        self._options = _options_of_run(spec)
        self._refusals: dict[int, Finding] = {}  # those of the present phase that the test has not expected
        self._was_installed = activation.is_installed()
        self._collection = Collection()  # an xdist worker inherits the folder, so the summary covers it
        self._patches = pytest.MonkeyPatch()
        self._patches.setenv(reports.VARIABLE, str(self._collection.folder))
        self._patches.setenv(VARIABLE, _startup.spell(self._options))
        if self._settings_file is not None:  # tests change directory
            self._patches.setenv(project.VARIABLE, str(self._settings_file))
        self._patches.setattr(reporting, "refusal_listeners", [*reporting.refusal_listeners, self._note])
        for expectation in (pytest.raises(Exception), unittest.TestCase().assertRaises(Exception)):
            self._honour(type(expectation))
        try:
            _obey_variable()
        except SettingsError as error:
            self._collection.close()
            raise pytest.UsageError(str(error)) from None
        wait_for_torch()  # not imported here: a conftest.py may have to set up its environment first

    def pytest_unconfigure(self) -> None:
        self._patches.undo()
        if self._was_installed:
            _obey_variable()
        else:
            activation.uninstall()
        self._collection.close()

    def pytest_report_header(self) -> str:
        """It names the folder, which is all that is left to read if pytest itself crashes."""
        file = f"; settings in {self._settings_file}" if self._settings_file else ""
        return f"safetensorops: {_startup.spell(self._options)}{file}; reports in {self._collection.folder}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._refusals.clear()
        options = self._options
        for marker in reversed(list(item.iter_markers("safetensorops"))):
            try:
                options = settings.overlay(options, _options_of_marker(*marker.args, **marker.kwargs))
            except (TypeError, ValueError) as error:
                raise pytest.fail.Exception(f"@pytest.mark.safetensorops: {error}", pytrace=False) from None
        self._switch_to(options)

    def pytest_runtest_logfinish(self) -> None:
        if os.environ.get(VARIABLE) != _startup.spell(self._options):
            self._switch_to(self._options)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report: pytest.TestReport = (yield).get_result()
        swallowed, self._refusals = self._refusals, {}
        if swallowed and report.passed:
            report.outcome = "failed"
            texts = dict.fromkeys(map(str, swallowed.values()))
            report.longrepr = "\n".join(["an unsafe call was refused, and the error did not reach the test", *texts])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_sep("=", "safetensorops")
        terminalreporter.write_line(table.as_text(self._collection.read(), is_over=False))

    def _switch_to(self, options: Options) -> None:
        os.environ[VARIABLE] = _startup.spell(options)
        _obey_variable()

    def _note(self, finding: Finding) -> None:
        self._refusals[id(finding)] = finding

    def _honour(self, expectation: Any) -> None:
        """A refusal that `pytest.raises` or `assertRaises` has caught is what the test was after."""
        original = expectation.__exit__

        def exit_(context: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
            __tracebackhide__ = True
            is_expected = original(context, kind, error, traceback)
            if is_expected:
                for link in _chain(error):
                    if isinstance(link, UnsafeOperationError):
                        self._refusals.pop(id(link.finding), None)
            return is_expected

        self._patches.setattr(expectation, "__exit__", exit_)


def _settings_file(root: Path) -> Path | None:
    try:
        settings.max_held_bytes()
        return project.find(root).file
    except SettingsError as error:
        raise pytest.UsageError(str(error)) from None


def _options_of_run(spec: str) -> Options:
    """The variable wins over the option, as it does over code."""
    options = Options()
    for source, text in (("--safetensorops", spec), (VARIABLE, os.environ.get(VARIABLE, ""))):
        try:
            options = settings.overlay(options, _startup.read(text))
        except ValueError as error:
            raise pytest.UsageError(f"{source}: {error}") from None
    return options


def _options_of_marker(
    policy: object = None, *, strict: object = None, rules: object = None, repair: object = None
) -> Options:
    """The options of `guard`, with any SPEC in the place of the policy."""
    spec = _startup.read(policy) if isinstance(policy, str) else activation.checked_options(policy, None, None, None)
    return settings.overlay(spec, activation.checked_options(None, strict, rules, repair))


def _obey_variable() -> None:
    if "torch" in sys.modules:
        activation.reinstall()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
