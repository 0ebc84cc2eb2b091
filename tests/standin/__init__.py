"""A stand-in for the CUDA runtime, on which torch's real CUDA build runs without a GPU: `./dev cuda`.

Torch's own copies, allocators, streams, events, graphs and autograd threads run on it. Kernels are counted but compute
nothing, so values reach the device only by copies, of which a dense `clone()` is one. native/runtime.h says more.
"""

import hashlib
import os
import subprocess
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
BUILDS = Path(__file__).resolve().parents[2] / "build" / "standin"

IS_LOADED = str(BUILDS) in os.environ.get("LD_PRELOAD", "")


def build(headers):
    """The path of the library, which is compiled once for each state of the sources."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.*")))).hexdigest()[:12]
    library = BUILDS / digest / "libcuda.so.1"  # torch opens the driver by this name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_name(f"{os.getpid()}.so")
        options = [
            "-std=c++17",
            "-O1",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{library.name}",
            f"-I{SOURCES}",
            f"-I{headers}",
        ]
        subprocess.run([os.environ.get("CXX", "g++"), *options, *SOURCES.glob("*.cpp"), "-o", partial], check=True)
        partial.rename(library)
    return library
