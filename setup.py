"""Builds the native core. Without a compiler the package still installs, and falls back on wrapt."""

import sys
from glob import glob

from setuptools import Extension, setup

CORE = Extension(
    "safetensorops._hooks._core",
    sources=sorted(glob("safetensorops/_hooks/native/*.c")),
    depends=sorted(glob("safetensorops/_hooks/native/*.h")),
    extra_compile_args=["/std:c11"] if sys.platform == "win32" else ["-std=c11", "-O2", "-g0", "-fvisibility=hidden"],
    optional=True,
)

setup(ext_modules=[CORE])
