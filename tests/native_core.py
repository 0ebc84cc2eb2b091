"""Compiles the native core in place for this Python, with nothing but a C compiler: `python -m tests.native_core`."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

HOOKS = Path(__file__).resolve().parent.parent / "safetensorops" / "_hooks"


def build():
    library, sources = HOOKS / f"_core{sysconfig.get_config_var('EXT_SUFFIX')}", sorted(HOOKS.glob("native/**/*.[ch]"))
    if library.exists() and library.stat().st_mtime >= max(source.stat().st_mtime for source in sources):
        return
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        sys.exit(f"The native core cannot be built: {headers} has no Python.h. Install this Python's headers.")
    linking = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared", "-fPIC"]
    options = ["-std=c11", "-O2", "-DNDEBUG", "-fwrapv", "-fvisibility=hidden", f"-I{headers}", *linking]
    partial, compiler = library.with_name(f"_building{os.getpid()}.so"), shlex.split(os.environ.get("CC", "cc"))
    try:
        subprocess.run(
            [*compiler, *options, *(each for each in sources if each.suffix == ".c"), "-o", partial], check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The native core cannot be built with {compiler[0]} ({type(error).__name__}). CC names the compiler.")
    partial.replace(library)


if __name__ == "__main__":
    build()
