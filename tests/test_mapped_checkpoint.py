"""What the cases cannot say about mapped files: findings, where the copy goes, and what it costs."""

import gc
import mmap
import os
import resource
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import safetensorops
from safetensorops._guards.memory import remapping
from safetensorops._hooks import audit
from safetensorops._hooks.handlers import find_target
from safetensorops._memory import file_writers, mappings
from tests.cases import holds
from tests.cases.mapped_files import LOADS_MAPPED, VALUES, checkpoint, save_array, surviving
from tests.isolation import isolated
from tests.release import IS_THE_TESTED_RELEASE

pytestmark = pytest.mark.skipif(not LOADS_MAPPED or sys.platform != "linux", reason="needs mmap=True on Linux")


def guarded(program, *arguments, options=()):
    ending = isolated(partial(program, *arguments), None if options is None else dict(options))
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
    return ending.findings


def mapping_under(tensor):
    """Its permissions and the name of its file."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_, name = line.split(None, 5)
        if tensor.data_ptr() in range(*(int(end, 16) for end in span.split("-"))):
            return permissions, name
    raise AssertionError("it is not mapped")


def used_twice_afterwards():
    with checkpoint() as path:
        weights = torch.load(path, mmap=True)
        os.truncate(path, 0)
        assert not safetensorops.findings()
        weights.sum()
        weights.mean()


def test_the_finding_names_the_first_use_and_the_overwriting():
    (finding,) = guarded(used_twice_afterwards)
    first = used_twice_afterwards.__code__.co_firstlineno
    assert (finding.repaired, finding.line, finding.cause) == (True, first + 5, f"{__file__}:{first + 3}")


def mapped_before_the_guards_came_on(overwrite):
    with checkpoint() as path:
        with safetensorops.guard():
            Path(path).write_bytes(Path(path).read_bytes())
        weights = torch.load(path, mmap=True)
        safetensorops.install()
        overwrite(path)
        holds(weights, VALUES)


@pytest.mark.parametrize(
    "overwrite", [partial(torch.save, 0), partial(os.truncate, length=0)], ids=["save", "truncate"]
)
def test_a_checkpoint_mapped_before_the_guards_came_on_survives(overwrite):
    guarded(mapped_before_the_guards_came_on, overwrite, options=None)


def out_of_the_collectors_sight():
    with surviving() as path:
        gc.freeze()
        os.truncate(path, 0)


def protections_and_addresses():
    with checkpoint(save_array, "table.npy") as path:
        tensors = [torch.from_numpy(np.load(path, mmap_mode=mode)) for mode in "rc"]
        descriptors = len(os.listdir("/proc/self/fd"))
        os.truncate(path, 0)
        assert [mapping_under(tensor)[0] for tensor in tensors] == ["r--p", "rw-p"]
        assert len(os.listdir("/proc/self/fd")) == descriptors


def read_by_another_thread():
    with checkpoint(partial(torch.save, torch.ones(1 << 22))) as path:
        weights, sums, done = torch.load(path, mmap=True), set(), threading.Event()

        def read():
            while not done.is_set() or not sums:
                sums.add(weights.sum().item())

        with ThreadPoolExecutor(3) as pool:
            pool.submit(read)
            list(pool.map(os.truncate, (path, path), (0, 0)))
            done.set()
        assert sums == {1 << 22} and weights.sum() == 1 << 22


def child_forked_afterwards_has_its_own_pages():
    with checkpoint() as path:
        weights = torch.load(path, mmap=True)
        os.truncate(path, 0)
        if (child := os.fork()) == 0:
            is_intact = weights[9] == 10
            weights[9] = 0
            os._exit(0 if is_intact else 1)
        assert os.waitpid(child, 0)[1] == 0
        holds(weights, VALUES)


def mapped_many_times_is_copied_once():
    with checkpoint() as path:
        copies = [torch.load(path, mmap=True) for _ in range(20)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * os.path.getsize(path),) * 2)
        os.truncate(path, 0)
        assert len({mapping_under(copy)[1] for copy in copies}) == 1
        for copy in copies:
            holds(copy, VALUES)


def unmapped_during_the_move():
    with checkpoint() as path:
        weights = torch.load(path, mmap=True)
        (stale,) = mappings.of(os.stat(path))
        del weights
        newcomers = [mmap.mmap(-1, stale.stop - stale.start - mmap.PAGESIZE) for _ in range(4)]
        remapping.move([stale], os.path.getsize(path), beside=os.path.dirname(path))
        assert all(mapping_under(torch.frombuffer(each, dtype=torch.uint8))[0] == "rw-s" for each in newcomers)


def without_proc():
    with mock.patch.object(mappings, "_PROCESS", "/nowhere"), checkpoint(VALUES.tofile) as path:
        kept, gone = (torch.from_file(path, size=len(VALUES), dtype=torch.float32) for _ in range(2))
        del gone
        os.truncate(path, 0)
        holds(kept, VALUES)


def copy_lands_in(folder, path):
    weights = torch.load(path, mmap=True)
    os.truncate(path, 0)
    holds(weights, VALUES)
    assert os.path.dirname(mapping_under(weights)[1]) == folder


def full_folders_are_passed_over():
    usage = shutil.disk_usage
    with checkpoint() as path:
        folder = os.path.dirname(path)
        with mock.patch("shutil.disk_usage", lambda name: usage(name)._replace(free=(name == folder) << 30)):
            copy_lands_in(folder, path)


def disk_is_preferred_to_memory():
    with checkpoint() as path:
        tempfile.tempdir = "/dev/shm"
        copy_lands_in("/var/tmp", path)


def without_room_the_save_is_refused():
    with surviving() as path:
        size = os.path.getsize(path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        with pytest.raises(safetensorops.UnsafeOperationError, match="can take a copy"):
            open(path, "wb")  # noqa: SIM115
        open(path, "r+b").close()
        assert os.path.getsize(path) == size


def unrelated_open_does_not_list_the_mappings():
    with checkpoint() as path, checkpoint() as other:
        weights = torch.load(path, mmap=True)
        open(other, "ab").close()
        with mock.patch.object(mappings, "_rows", side_effect=AssertionError):
            torch.load(path, mmap=True)
            open(other, "wb").close()
        assert mapping_under(weights)[1] == path


@pytest.mark.parametrize(
    "program",
    [
        out_of_the_collectors_sight,
        protections_and_addresses,
        read_by_another_thread,
        child_forked_afterwards_has_its_own_pages,
        mapped_many_times_is_copied_once,
        unmapped_during_the_move,
        without_proc,
        full_folders_are_passed_over,
        without_room_the_save_is_refused,
        unrelated_open_does_not_list_the_mappings,
    ],
)
def test_move(program):
    guarded(program)


def test_a_disk_is_preferred_to_memory():
    if not os.access("/var/tmp", os.W_OK) or remapping._is_in_memory("/var/tmp"):
        pytest.skip("there is no disk at /var/tmp")
    guarded(disk_is_preferred_to_memory)


def listeners_hear_only_their_events():
    heard = []
    audit.listen([audit.Listener("test.flags", lambda *args: heard.append(args), flags_at=1, flags=6)])
    for event in ("test.flags", 0, 4), ("test.flags", 0, 9), ("test.flags", 0, "4"), ("test.flags",), ("test", 0, 4):
        sys.audit(*event)
    audit.listen([])
    sys.audit("test.flags", 1, 4)
    assert heard == [(0, 4)]


def test_listeners_hear_only_their_events():
    guarded(listeners_hear_only_their_events, options=None)


@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases lack some")
def test_targets_are_spelt_right():
    paths = (*file_writers.MAPPERS, *file_writers.WRITERS)
    assert [path for path in paths if find_target(path) is None] == []
