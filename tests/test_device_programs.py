"""Whole CUDA programs do the same with the guards as without: on the stand-in, and on a GPU if there is one."""

import json
import os
import warnings
from functools import partial

import pytest
import torch

from tests import standin
from tests.cuda_programs import PROGRAMS
from tests.isolation import isolated
from tests.simdev import rigs
from tests.standin import runtime

_COUNTS = ("kernels", "kernel_digest", "host_waits", "stream_waits", "uploads", "downloads", "illegal_calls")


def observe(name, path):
    program = PROGRAMS[name]
    os.environ.update(
        PYTORCH_CUDA_ALLOC_CONF=program.allocator, TORCHINDUCTOR_COMPILE_THREADS="1", NCCL_SOCKET_IFNAME="lo"
    )
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(path.with_suffix(".cache"))
    if standin.IS_LOADED:
        runtime.start()
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        results = program.function()
    seen = {"warnings": sorted({str(each.message)[:80] for each in warned if each.category is UserWarning})}
    if standin.IS_LOADED:
        counts = _COUNTS if program.is_repeatable else ("illegal_calls",)
        seen |= {count: getattr(runtime.state(), count) for count in counts}
        seen["reserved"] = torch.cuda.max_memory_reserved()
    else:  # there the reserved peak depends on timing, and kernels with atomics give coarse sums
        seen["allocated MiB"] = torch.cuda.max_memory_allocated() >> 20
        seen["sums"] = [f"{result.detach().float().abs().sum().item():.3g}" for result in results]
    path.write_text(json.dumps(seen))


def observed(name, path, options):
    ending = isolated(partial(observe, name, path), options, caps_memory=False, seconds=200)
    assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), f"with {options}: {ending.detail}"
    return json.loads(path.read_text())


def is_unchanged(name, folder):
    assert observed(name, folder / "guarded", {}) == observed(name, folder / "plain", None)


@runtime.needed
@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if not program.needs_gpu])
def test_program_is_unchanged_on_the_standin(name, tmp_path):
    is_unchanged(name, tmp_path)


@pytest.mark.skipif(not rigs.is_present("cuda"), reason="there is no cuda device")
@pytest.mark.parametrize("name", list(PROGRAMS)[: None if rigs.is_present("cuda") else 1], ids="cuda-{}".format)
def test_program_is_unchanged_on_hardware(name, tmp_path):
    is_unchanged(name, tmp_path)
