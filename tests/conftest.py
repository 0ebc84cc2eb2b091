import os

import pytest

os.environ.pop("SAFETENSOROPS", None)
os.environ.pop("SAFETENSOROPS_REPORT", None)


@pytest.fixture(autouse=True)
def clean_slate():
    """Each test starts unguarded and without findings, and fails if a check had a bug."""
    import safetensorops
    from safetensorops import _containment, _reporting

    yield
    safetensorops.uninstall()
    _reporting.forget()
    bugs = dict(_containment.bugs)
    _containment.bugs.clear()
    assert not bugs
    assert not safetensorops.is_installed(), "a guard scope was left open"
