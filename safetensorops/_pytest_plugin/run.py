"""A pytest run under the guards. It works through the variables, so that threads and children follow."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from safetensorops import _startup
from safetensorops._findings import job, project, reporting, reports, settings
from safetensorops._findings.project import Project
from safetensorops._findings.reports import baseline, table
from safetensorops._findings.reports.collection import Collection
from safetensorops._findings.settings import VARIABLE, Options, SettingsError
from safetensorops._findings.wording import printable
from safetensorops._pytest_plugin.referee import Referee
from safetensorops._runtime import activation
from safetensorops._startup.finder import wait_for_torch

_NAME = "safetensorops"


class GuardedRun:
    def __init__(self, config: pytest.Config, spec: str, baseline_file: str | None) -> None:
        self._project = _project(config.rootpath)
        self._options = _options_of_run(spec)
        self._known = None if baseline_file is None else _baseline(config, baseline_file)
        self._strays: list[str] = []  # complaints about findings outside any test
        self._was_installed = activation.is_installed()
        self._collection = Collection()  # an xdist worker inherits the folder, so the summary covers it
        # A folder for each worker tells it which children are its own.
        folder = self._collection.folder / getattr(config, "workerinput", {}).get("workerid", "")
        self._referee = Referee(folder, self._known)
        self._is_controller = False
        self._patches = pytest.MonkeyPatch()
        self._patches.setenv(reports.VARIABLE, str(folder))
        self._patches.setenv(VARIABLE, _startup.spell(self._options))
        if self._project.file is not None:  # tests change directory
            self._patches.setenv(job.VARIABLE, job.encoded(self._project.reading._replace(holds_everywhere=True)))
        self._patches.setattr(reporting, "referee", self._referee)
        self._referee.honour_expectations(self._patches)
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
        file = f"; settings in {self._project.file}" if self._project.file else ""
        return f"safetensorops: {_startup.spell(self._options)}{file}; reports in {self._collection.folder}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._collect_strays()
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

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        """The phase fails as if it had called `pytest.fail`, so that xfail and other plugins work as usual."""
        findings, complaint = self._referee.take_outcome()
        item.user_properties += [(_NAME, text) for text in findings if (_NAME, text) not in item.user_properties]
        if complaint and call.excinfo is None:
            try:
                pytest.fail(complaint, pytrace=False)
            except pytest.fail.Exception:
                call.excinfo = pytest.ExceptionInfo.from_current()
        yield

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._is_controller = True
        self._strays += getattr(node, "workeroutput", {}).get(_NAME, ())

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._is_controller:  # whose children are the workers, which judge their own findings
            self._collect_strays()
        getattr(session.config, "workeroutput", {})[_NAME] = self._strays
        if self._strays and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        report = self._collection.read()
        new = None if self._known is None else baseline.new_among(report.merged(), self._known)
        terminalreporter.write_sep("=", _NAME)
        terminalreporter.write_line(table.as_text(report, new=new, is_over=False))
        for complaint in dict.fromkeys(self._strays):
            terminalreporter.write_line(f"\nThe run fails, as outside any test {complaint}", red=True)

    def _collect_strays(self) -> None:
        """What happens while a module is imported belongs to no test, and fails the run."""
        self._strays += filter(None, [self._referee.take_outcome().complaint])

    def _switch_to(self, options: Options) -> None:
        os.environ[VARIABLE] = _startup.spell(options)
        _obey_variable()


def _project(root: Path) -> Project:
    try:
        settings.max_held_bytes()
        return project.find(root)
    except SettingsError as error:
        raise pytest.UsageError(str(error)) from None


def _baseline(config: pytest.Config, file: str) -> list[baseline.Known]:
    try:
        return baseline.read(config.invocation_params.dir / os.path.expanduser(file))
    except baseline.BaselineError as error:
        raise pytest.UsageError(printable(str(error))) from None


def _options_of_run(spec: str) -> Options:
    """The variable wins over the option, as it does over code."""
    options = Options()
    for source, text in (("--safetensorops", spec), (VARIABLE, os.environ.get(VARIABLE, ""))):
        try:
            options = settings.overrule(options, _startup.read(text))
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
