"""What pytest loads in every run: two options and a marker. The rest is imported only if an option is given."""

from __future__ import annotations

import pytest

OPTION = "--safetensorops"
BASELINE_OPTION = "--safetensorops-baseline"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("safetensorops")
    group.addoption(
        OPTION,
        nargs="?",
        const="on",
        metavar="SPEC",
        help=f"guard PyTorch during the run; {OPTION}=SPEC takes the words of the SAFETENSOROPS variable",
    )
    group.addoption(
        BASELINE_OPTION,
        metavar="FILE",
        help=f"let the findings in this output of `safetensorops report --json` pass; it implies {OPTION}",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Keep `--safetensorops tests/` from taking the path for a SPEC."""
    if OPTION in args:
        args[:] = [f"{OPTION}=on" if argument == OPTION else argument for argument in args]
        early_config.known_args_namespace.file_or_dir = parser.parse_known_args(args).file_or_dir


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "safetensorops(policy=None, *, strict=None, rules=None, repair=None): "
        f"the guards' settings for this test, over those of {OPTION}",
    )
    spec, baseline = config.getoption(OPTION), config.getoption(BASELINE_OPTION)
    if spec is not None or baseline is not None:
        from safetensorops._pytest_plugin.run import GuardedRun

        config.pluginmanager.register(GuardedRun(config, spec or "on", baseline), "safetensorops-run")
