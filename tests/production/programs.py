"""Small programs on disk, run as a user would run them."""

import json
import multiprocessing
import textwrap
import warnings
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from tests.isolation import python

VERSION_1 = Path(__file__).parent / "reports-v1"
"""Files of the first released format. Every release must read them, so they never change."""

UNSAFE = "torch.nn.AdaptiveAvgPool2d((-5, 7))"
"""Found by pool-arguments, and harmless if it is let through."""


def write(path, source):
    """Write a program in which UNSAFE stands for an unsafe call."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip().replace("UNSAFE", UNSAFE), encoding="utf-8")
    return path


def imported(path, name=None):
    """The module in a file, which stays out of sys.modules."""
    spec = spec_from_file_location(name or path.stem, path)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def in_fork(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the child uses none of the parent's threads
        child = multiprocessing.get_context("fork").Process(target=function)
        child.start()
    child.join()
    return child.exitcode


def line_of(path, text):
    (number,) = (n for n, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1) if text in line)
    return number


def command(*arguments, **options):
    return python("-m", "safetensorops", *arguments, **options)


def merged(folder):
    return json.loads(command("report", "--json", folder).stdout)


def records(folder):
    return [json.loads(line) for file in sorted(Path(folder).iterdir()) for line in file.read_text().splitlines()]
