"""Compile and link the native core for Windows, on any system: `./dev windows [3.12 ...]`.

The compiler is Zig's clang, and each Python's headers and import library come from conda-forge. Nothing is run.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
SOURCES = sorted(Path(__file__).resolve().parent.parent.glob("safetensorops/_hooks/native/**/*.c"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "safetensorops", "windows")
COMPILER = (sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu")
# MSVC has no arrays of variable length and no arithmetic on void *, and its long has 32 bits.
FLAGS = "-std=c11 -Werror -Wall -Wvla -Wpointer-arith -Wshorten-64-to-32 -Wgnu-statement-expression -DMS_WIN64"


def python_for_windows(version):
    prefix = CACHE / version
    if not (prefix / "libs").exists():
        command = f"micromamba create --quiet --yes --no-deps --platform win-64 --channel conda-forge python={version}"
        subprocess.run([*command.split(), "--override-channels", "--prefix", prefix], check=True)
    return prefix


def builds(version):
    prefix = python_for_windows(version)
    library = prefix / "libs" / f"python{version.replace('.', '')}.lib"
    with tempfile.TemporaryDirectory() as folder:
        inputs = ("-isystem", prefix / "include", *SOURCES, library)
        return subprocess.call([*COMPILER, *FLAGS.split(), "-shared", *inputs, "-o", Path(folder, "_core.pyd")]) == 0


def main(versions):
    if unknown := [version for version in versions if version not in VERSIONS]:
        return f"there is no wheel for Python {', '.join(unknown)}; choose from {', '.join(VERSIONS)}"
    if shutil.which("micromamba") is None:
        return "this needs micromamba, to fetch the headers of Python for Windows"
    failed = [version for version in versions if not builds(version)]
    if failed:
        return f"the core does not build on Windows for Python {', '.join(failed)}"
    print(f"the core builds on Windows for Python {', '.join(versions)}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or VERSIONS))
