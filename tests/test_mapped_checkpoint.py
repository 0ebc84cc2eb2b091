"""What the cases cannot say about mapped files: findings, where the copy goes, and what it costs."""

import gc
import hashlib
import mmap
import os
import random
import resource
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import safetensorops
from safetensorops._guards.memory.mapped import remapping
from safetensorops._hooks import audit
from safetensorops._hooks.handlers import find_target
from safetensorops._memory import file_writers
from safetensorops._system import mappings
from tests.cases import holds
from tests.cases.mapped_files import LOADS_MAPPED, VALUES, checkpoint, save_array, surviving
from tests.isolation import isolated
from tests.ranks import on_two_ranks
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
        assert [mapping_under(tensor)[0] for tensor in tensors] == ["r--s", "rw-p"]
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


@contextmanager
def meanwhile(action):
    """Another thread gets its turn just as the copy begins."""
    threads, folders = [], remapping._folders

    def take_turns(beside):
        threads.append(threading.Thread(target=action))
        threads[0].start()
        threads[0].join(0.3)
        return folders(beside)

    with mock.patch.object(remapping, "_folders", take_turns):
        yield
    threads[0].join()


def unmapped_during_the_move():
    with checkpoint() as path:
        held, newcomers = [torch.load(path, mmap=True)], []

        def replace():
            held.clear()
            newcomers.extend(mmap.mmap(-1, os.path.getsize(path) - mmap.PAGESIZE) for _ in range(4))

        with meanwhile(replace):
            os.truncate(path, 0)
        assert all(mapping_under(torch.frombuffer(each, dtype=torch.uint8))[0] == "rw-s" for each in newcomers)


def closed_during_the_move():
    with checkpoint(VALUES.tofile) as path, open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        with meanwhile(memory.close):
            os.truncate(path, 0)
        assert memory.closed and address not in {row.mapping.start for row in mappings.rows()}


def written_by_another_thread():
    with checkpoint(np.zeros(1 << 21, "float32").tofile) as path:
        weights, steps, done = torch.from_file(path, size=1 << 21, dtype=torch.float32), [], threading.Event()

        def train():
            while not done.is_set():
                steps.append(weights.add_(1) is weights)

        (thread := threading.Thread(target=train)).start()
        while not steps:
            done.wait(0.001)
        os.truncate(path, 0)
        done.set()
        thread.join()
        assert (weights == len(steps)).all()


def small_writes_move_little():
    with checkpoint(VALUES.tofile) as path:
        table, descriptor = torch.from_file(path, size=len(VALUES), dtype=torch.float32), os.open(path, os.O_WRONLY)
        os.pwrite(descriptor, b"1234", 0)
        assert mapping_under(table[2000:])[1] == path != mapping_under(table)[1]
        for offset in range(0, VALUES.nbytes, 8192):
            os.pwrite(descriptor, b"1234", offset)
        holds(table, VALUES)
        assert len({mapping_under(part)[1] for part in table.split(1024)}) < 12


def without_proc():
    with mock.patch.object(mappings, "_PROCESSES", "/nowhere"), checkpoint(VALUES.tofile) as path:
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


def without_room_only_what_needs_the_tensors_is_refused():
    with checkpoint() as path:
        weights, size = torch.load(path, mmap=True), os.path.getsize(path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        with pytest.raises(safetensorops.UnsafeOperationError, match="cannot be moved"):
            torch.save({"w": weights}, path)
        assert os.path.getsize(path) == size
        torch.save(torch.ones(3), path)
        holds(torch.load(path), [1, 1, 1])
        with pytest.raises(safetensorops.UnsafeOperationError, match="no longer holds it"):
            weights.sum()


def unrelated_open_does_not_list_the_mappings():
    with checkpoint() as path, checkpoint() as other:
        weights = torch.load(path, mmap=True)
        open(other, "r+b").close()
        with mock.patch.object(mappings, "rows", side_effect=AssertionError):
            torch.load(path, mmap=True)
            open(other, "wb").close()
            torch.save(0, other)
            np.memmap(path, mode="r+")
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
        written_by_another_thread,
        closed_during_the_move,
        without_room_only_what_needs_the_tensors_is_refused,
        small_writes_move_little,
        unrelated_open_does_not_list_the_mappings,
    ],
)
def test_move(program):
    guarded(program)


def saved_over_by_one_of_two_ranks():
    with checkpoint() as path:

        def program(rank):
            weights = torch.load(path, mmap=True)
            torch.distributed.barrier()
            if rank == 1:
                torch.save(torch.tensor(-VALUES), path)
                holds(weights, VALUES)
            torch.distributed.barrier()

        on_two_ranks(program)


def test_it_is_no_repair_if_another_rank_has_the_file_mapped():
    (finding,) = guarded(saved_over_by_one_of_two_ranks)
    assert not finding.repaired and "other processes" in finding.message


def observed_only():
    with checkpoint() as path:
        weights = torch.load(path, mmap=True)
        torch.save(torch.tensor(-VALUES), path)
        os.utime(path, (1, 1))
        holds(weights, -VALUES)


def test_without_repairs_nothing_moves():
    (finding,) = guarded(observed_only, options={"policy": "log", "repair": False})
    assert (finding.rule, finding.repaired) == ("mapped-checkpoint", False)


def random_program(seed, folder):
    """Correct: a private tensor is dropped before its bytes are overwritten, and a shared one is read only if whole."""
    chance, path, seen = random.Random(seed), os.path.join(folder, f"{seed}.bin"), []
    VALUES[:20_000].tofile(path)
    loaders = [
        lambda: torch.from_file(path, size=20_000, dtype=torch.float32),
        lambda: torch.from_numpy(np.memmap(path, "float32", "c")),
    ]
    private, lingering, shared = [], [], [torch.from_numpy(np.memmap(path, "float32", "r+"))]
    for _ in range(25):
        step = chance.choice(["map", "edit", "append", "open", "rewrite", "patch", "share", "thread"])
        if step == "map":
            private.append(chance.choice(loaders)())
        elif step in ("edit", "share") and (tensors := private if step == "edit" else shared):
            chance.choice(tensors)[chance.randrange(20_000)] = chance.random()
        elif step in ("append", "open"):
            with open(path, "ab" if step == "append" else "r+b") as file:
                file.write(bytes(4000 * (step == "append")))
        elif step == "thread" and private:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(private[-1].mul_, 2)
                open(path, "ab").close()
        elif step in ("rewrite", "patch"):
            lingering, private = lingering + private, []
            with open(path, "wb" if step == "rewrite" else "r+b") as file:
                file.write((VALUES[: 20_000 if step == "rewrite" else 3000] * chance.random()).tobytes())
        seen += [tensor.numpy().tobytes() for tensor in private + shared] + [Path(path).read_bytes()]
    return hashlib.sha256(b"".join(seen)).digest()


def random_programs_agree():
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(30):
            plain = random_program(seed, folder)
            with safetensorops.guard():
                assert random_program(seed, folder) == plain, seed


def test_correct_programs_have_the_same_values_and_files():
    assert guarded(random_programs_agree, options=None) == ()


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
