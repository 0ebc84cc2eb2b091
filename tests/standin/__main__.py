"""`python -m tests.standin ARGUMENT...` runs this Python again, with those arguments, on the stand-in."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from tests import standin


def cuda_headers():
    folders = spec.submodule_search_locations if (spec := find_spec("nvidia")) else ()
    for folder in folders:
        if (headers := Path(folder, "cu13", "include")).joinpath("driver_types.h").exists():
            return headers
    sys.exit(f"The stand-in needs Linux and torch's build for CUDA 13, which {sys.executable} does not have.")


preloads = [os.environ.get("LD_PRELOAD", ""), str(standin.build(cuda_headers()))]
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], {**os.environ, "LD_PRELOAD": " ".join(preloads).strip()})
