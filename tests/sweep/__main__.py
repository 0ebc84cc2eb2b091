"""Change the arguments of valid calls of torch's operators, and count the calls that kill the process."""

import argparse
import ctypes.util
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

MODES = ("plain", "guarded", "strict")
SOURCES = ("extras", "modules", "operators", "torchvision")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the operators whose name matches")
    parser.add_argument("--passes", nargs="*", choices=MODES, default=MODES[:2], help="none: only print the results")
    parser.add_argument("--again", action="store_true", help="discard the saved results of these passes")
    parser.add_argument("--only-deaths", action="store_true", help="repeat only the calls that killed plain torch")
    parser.add_argument("--unchanged", action="store_true", help="replay every recorded call as it is, and no other")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--effort", type=int, default=30, help="single changes for each parameter of an operator")
    parser.add_argument("--sources", nargs="*", choices=SOURCES, default=SOURCES[:3], help="the programs to record")
    parser.add_argument(
        "--results", type=Path, default=Path(tempfile.gettempdir(), "safetensorops-sweep"), metavar="DIR"
    )
    options = parser.parse_args()
    try:
        re.compile(options.k)
    except re.error as error:
        parser.error(f"-k is no regular expression: {error}")
    return options


def prepare_environment():
    """What a pass must find when its process starts."""
    for name in ("SAFETENSOROPS", "SAFETENSOROPS_REPORT"):
        os.environ.pop(name, None)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PYTHONHASHSEED="0")
    # glibc then scribbles over fresh memory, and aborts on freeing a block that was overrun.
    os.environ.update(MALLOC_PERTURB_="165", MALLOC_CHECK_="3")
    if checker := ctypes.util.find_library("c_malloc_debug"):
        os.environ.setdefault("LD_PRELOAD", checker)


def in_fresh_process(what, function, *args):
    worker = multiprocessing.get_context("spawn").Process(target=function, args=args)
    worker.start()
    worker.join()
    if worker.exitcode:
        sys.exit(f"{what} failed with status {worker.exitcode}; the same command resumes it")


def main():
    options = parse_arguments()
    import torch

    from tests.sweep.passes import run_pass
    from tests.sweep.recording import record
    from tests.sweep.summary import summarise

    root = options.results / f"torch-{torch.__version__}"
    options.recordings = root / "recorded"
    options.folder = root / ("unchanged" if options.unchanged else f"seed-{options.seed}-effort-{options.effort}")
    prepare_environment()
    for source in options.sources:
        if not (options.recordings / source).exists():
            in_fresh_process(f"recording the {source}", record, options.recordings, source)
    for mode in sorted(options.passes, key=MODES.index):
        in_fresh_process(f"the {mode} pass", run_pass, options, mode)
    return summarise(options.folder, options.k)


if __name__ == "__main__":
    sys.exit(main())
