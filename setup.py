"""Builds the native core and the start-up hook. Without a compiler the package falls back on wrapt."""

import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

CORE = Extension(
    "safetensorops._hooks._core",
    sources=sorted(glob("safetensorops/_hooks/native/**/*.c", recursive=True)),
    depends=sorted(glob("safetensorops/_hooks/native/**/*.h", recursive=True)),
    extra_compile_args=["/std:c11"] if sys.platform == "win32" else ["-std=c11", "-O2", "-g0", "-fvisibility=hidden"],
    optional=True,
)


def startup_line() -> str:
    """Python runs a line of a .pth file at start-up if it begins with `import`."""
    source = Path("safetensorops/_startup/finder.py").read_text(encoding="utf-8") + "wait_for_torch()\n"
    namespace = {"__name__": "safetensorops._startup.finder"}
    return f"import os; os.environ.get('SAFETENSOROPS') and exec({source!a}, {namespace})\n"


class BuildWithStartupHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel leaves out what is built, and is packed from the folder that `install` names.
        root = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        # Such files run in alphabetical order, so this one follows the one that makes an editable install visible.
        (root / "safetensorops.pth").write_text(startup_line(), encoding="ascii")


setup(ext_modules=[CORE], cmdclass={"build_py": BuildWithStartupHook})
