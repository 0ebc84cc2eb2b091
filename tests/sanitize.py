"""Run tests with the native core built under AddressSanitizer and UBSan.

    python -m tests.sanitize [pytest arguments]

It works on a copy of the checkout, and needs gcc on Linux.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.isolation import ROOT

FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -fno-wrapv"
# Hazards on plain torch overrun memory on purpose, and the compiler's tests spend their time outside the core.
DEFAULT_TESTS = [
    "tests/core",
    "tests/test_cases.py",
    "--ignore=tests/core/test_compile.py",
    "-k",
    "not unguarded and not transparency",
]


def runtime(name):
    path = subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
    if not os.path.isabs(path):
        sys.exit(f"gcc has no {name}; install its sanitizer libraries")
    return path


def build(copy):
    for name in ("safetensorops", "tests", "docs"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    hooks = copy / "safetensorops" / "_hooks"
    include = f"-I{sysconfig.get_path('include')}"
    command = ["gcc", "-std=c11", "-O1", "-g", "-shared", "-fPIC", *FLAGS.split(), include]
    subprocess.check_call([*command, *sorted(hooks.glob("native/**/*.c")), "-o", hooks / "_core.so"])


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        build(copy)
        logs = f"log_path={copy / 'report'}"  # children's output is discarded
        environment = {
            **os.environ,
            # libstdc++ too, or the sanitizer cannot intercept torch's exceptions.
            "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
            "ASAN_OPTIONS": f"detect_leaks=0:allocator_may_return_null=1:alloc_dealloc_mismatch=0:{logs}",
            "UBSAN_OPTIONS": f"print_stacktrace=1:{logs}",
            "PYTHONMALLOC": "malloc",  # so that the sanitizer sees each Python object
            "PYTHONPATH": folder,
        }
        check = "from safetensorops._hooks import backend, core; assert backend().is_native; print(core.native)"
        status = subprocess.call([sys.executable, "-c", check], cwd=copy, env=environment)
        status = status or subprocess.call(
            [sys.executable, "-m", "pytest", "-q", *(arguments or DEFAULT_TESTS)], cwd=copy, env=environment
        )
        reports = [text for path in copy.glob("report.*") if "ERROR" in (text := path.read_text()).upper()]
        print(*reports, f"{len(reports)} sanitizer reports", sep="\n")
        return status or bool(reports)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
