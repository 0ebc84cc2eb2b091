"""`sim`, a simulated accelerator whose queued work runs only when told to.

`device.start()` makes it the process's accelerator for good, so only child processes do that.
"""

import hashlib
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.release import IS_THE_TESTED_RELEASE

SOURCES = Path(__file__).with_name("native")
BUILDS = Path(__file__).resolve().parents[2] / "build" / "simdev"

# A missing compiler is no reason to skip: then the build fails.
needed = pytest.mark.skipif(
    not (Path(torch.__file__).parent / "include/ATen/core/GraphImplInterface.h").exists() and not IS_THE_TESTED_RELEASE,
    reason="this torch lacks the C++ interfaces that the simulated device implements",
)


@cache
def build():
    """The path of the library, which is compiled once for each torch and each state of the sources."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))).hexdigest()[:12]
    library = BUILDS / f"{torch.__version__}-{digest}.so"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _compile(library)
    return library


def _compile(library):
    from tests.isolation import script

    scratch = library.with_suffix(".parts")
    shutil.rmtree(scratch, ignore_errors=True)  # an interrupted build leaves a lock that torch would wait on
    scratch.mkdir()
    # In a child, because torch loads what it has built.
    done = script(
        f"""
        from torch.utils.cpp_extension import load
        load("simdev", [{str(SOURCES / "simdev.cpp")!r}], ["-O1"], build_directory={str(scratch)!r},
             is_python_module=False)
        """,
        env={"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]},  # for ninja
        seconds=1200,
    )
    if done.returncode != 0:
        raise RuntimeError(f"the simulated device did not build; it needs g++ and ninja\n{done.stderr}")
    (scratch / "simdev.so").rename(library)
    shutil.rmtree(scratch)
