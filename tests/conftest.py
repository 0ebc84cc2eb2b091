import gc
import os
from importlib.metadata import version
from multiprocessing import forkserver

import pytest
from packaging.version import Version

os.environ.pop("SAFETENSOROPS", None)
os.environ.pop("SAFETENSOROPS_REPORT", None)
os.environ.pop("SAFETENSOROPS_CONFIG", None)

# These name operators of later releases as they are imported.
collect_ignore = ["collectives", "test_sweep.py"] if Version(version("torch")) < Version("2.6") else []


@pytest.fixture(autouse=True, scope="session")
def fork_server():
    """Started before any test has set a variable, which every later child would inherit from it."""
    from tests import isolation  # noqa: F401  # it names the modules to preload

    forkserver.ensure_running()


@pytest.fixture(autouse=True)
def clean_slate():
    """Each test starts unguarded and without findings, and fails if a check had a bug."""
    import safetensorops
    from safetensorops._checking import containment
    from safetensorops._findings import reporting
    from safetensorops._guards.memory import unpinned

    yield
    safetensorops.uninstall()
    reporting.forget()
    for notes in unpinned._watched, unpinned._changed:  # or the next test would hear of a buffer that this one resized
        for serial in notes.copy():
            notes.discard(serial)
    bugs = dict(containment.bugs)
    containment.bugs.clear()
    assert not bugs
    assert not safetensorops.is_installed(), "a guard scope was left open"


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run only the slow tests, which are otherwise left out")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out unless --slow is given")


def pytest_collection_modifyitems(config, items):
    wants_slow = config.getoption("--slow")
    config.hook.pytest_deselected(items=[item for item in items if is_slow(item) != wants_slow])
    items[:] = [item for item in items if is_slow(item) == wants_slow]


def is_slow(item):
    return item.get_closest_marker("slow") is not None
