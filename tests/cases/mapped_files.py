"""Files that are overwritten while they are mapped."""

import gc
import mmap
import os
import shutil
import stat
import sys
import tempfile
import zipfile
from contextlib import contextmanager
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.cases import holds, lookalike, refused, repaired

RULE = "mapped-checkpoint"
LOADS_MAPPED = "mmap" in signature(torch.load).parameters
VALUES = np.arange(1, 1 << 18, dtype="float32")


def save(path):
    torch.save(torch.tensor(VALUES), path)


def save_array(path):
    np.save(path, VALUES)


@contextmanager
def checkpoint(write=save, name="last.pt"):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, name)
        write(path)
        inode = os.stat(path).st_ino
        yield path
        assert os.listdir(folder) == [name] and os.stat(path).st_ino == inode


@contextmanager
def surviving():
    """The path of a mapped checkpoint, whose tensor must keep its values."""
    with checkpoint() as path:
        weights = torch.load(path, mmap=True)
        yield path
        holds(weights, VALUES)


@repaired(RULE, needs=LOADS_MAPPED)
def saved_over_through_a_link():
    with checkpoint() as path, tempfile.TemporaryDirectory() as elsewhere:
        link = os.path.join(elsewhere, "latest.pt")
        os.symlink(path, link)
        os.chmod(path, 0o640)
        weights = torch.load(path, mmap=True)
        torch.save({"w": weights, "step": 2}, link)
        holds(weights, VALUES)
        holds(torch.load(path)["w"], VALUES)
        assert os.path.islink(link) and stat.S_IMODE(os.stat(path).st_mode) == 0o640


@repaired(RULE, needs=LOADS_MAPPED)
def saved_over_through_an_open_file():
    with checkpoint() as path:
        weights = torch.load(path, mmap=True)
        with open(path, "wb") as file:
            torch.save(weights, file)
        holds(torch.load(path), VALUES)


@repaired(RULE, needs=LOADS_MAPPED)
def copied_over_through_a_hard_link():
    with surviving() as path, tempfile.TemporaryDirectory() as elsewhere, open(path, "rb") as reader:
        link, new = Path(elsewhere, "serving.pt"), Path(elsewhere, "new")
        os.link(path, link)
        new.write_bytes(b"new")
        shutil.copyfile(new, link)
        assert Path(path).read_bytes() == reader.read() == b"new"


@repaired(RULE, needs=LOADS_MAPPED)
def save_that_fails():
    with surviving() as path, pytest.raises(Exception, match=r"pickle|local object"):
        torch.save({"schedule": lambda step: step}, path)


@repaired(RULE, needs=LOADS_MAPPED)
def opened_by_bytes():
    with surviving() as path:
        open(os.fsencode(path), "wb").close()


@repaired(RULE, needs=LOADS_MAPPED)
def opened_relative_to_a_folder():
    with surviving() as path:
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        open("last.pt", "wb", opener=lambda name, flags: os.open(name, flags, dir_fd=folder)).close()


@repaired(RULE, needs=LOADS_MAPPED)
def truncated_by_name():
    with surviving() as path:
        os.truncate(Path(path), 10_000)


@repaired(RULE, needs=LOADS_MAPPED)
def truncated_by_an_older_descriptor():
    with checkpoint() as path:
        descriptor = os.open(path, os.O_WRONLY)
        weights = torch.load(path, mmap=True)
        os.ftruncate(descriptor, 0)
        holds(weights, VALUES)


@repaired(RULE, needs=LOADS_MAPPED)
def written_in_place():
    with surviving() as path, open(path, "r+b") as file:
        file.write(bytes(100_000))


@repaired(RULE, needs=LOADS_MAPPED)
def replaced_by_an_archive():
    with surviving() as path:
        zipfile.ZipFile(path, "w").close()


@repaired(RULE, needs=LOADS_MAPPED and hasattr(torch.jit, "script"))
def replaced_by_a_script_module():
    with surviving() as path:
        torch.jit.script(torch.nn.ReLU()).save(path)


@repaired(RULE, needs=LOADS_MAPPED and hasattr(torch.jit, "trace"))
def replaced_by_a_traced_function():
    with surviving() as path:
        torch.jit.trace(lambda x: x + 1, torch.ones(1)).save(filename=path)


@repaired(RULE, needs=LOADS_MAPPED)
def edits_are_kept_and_stay_private():
    with checkpoint() as path:
        edited, untouched, later = (torch.load(path, mmap=True) for _ in range(3))
        edited[5000] = -1
        torch.save(0, path)
        later.zero_()
        holds(edited, np.where(VALUES == 5001, -1, VALUES))
        holds(untouched, VALUES)


@repaired(RULE)
def safetensors_file_is_rewritten():
    with checkpoint(lambda path: safetensors.torch.save_file({"w": torch.tensor(VALUES)}, path)) as path:
        state = safetensors.torch.load_file(path)
        Path(path).write_bytes(safetensors.torch.save({"w": torch.zeros(1)}))
        holds(state["w"], VALUES)


@repaired(RULE)
def copy_on_write_array_is_saved_over():
    with checkpoint(save_array, "table.npy") as path:
        table = torch.from_numpy(np.load(path, mmap_mode="c"))
        np.save(path, table.numpy()[::2])
        holds(table, VALUES)
        holds(torch.from_numpy(np.load(path)), VALUES[::2])


@refused(RULE)
def shared_array_is_read_beyond_its_new_file():
    with checkpoint(save_array, "table.npy") as path:
        table = torch.from_numpy(np.load(path, mmap_mode="r"))
        np.zeros(3).tofile(path)
        holds(table, VALUES)


@repaired(RULE)
def part_of_a_file_is_mapped():
    with checkpoint(VALUES.tofile) as path, open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 40_000, access=mmap.ACCESS_COPY, offset=1 << 16)
        part, start = torch.frombuffer(memory, dtype=torch.float32), torch.from_file(path, size=10, dtype=torch.float32)
        os.truncate(path, 0)
        holds(part, VALUES[1 << 14 :][:10_000])
        holds(start, VALUES[:10])


@refused(RULE)
def windows_over_a_shared_array_after_gc_freeze():
    with checkpoint(save_array, "table.npy") as path:
        windows = torch.from_numpy(np.lib.stride_tricks.sliding_window_view(np.load(path, mmap_mode="r"), 4))
        gc.freeze()
        np.save(path, np.zeros(3))
        holds(windows[:, 0], VALUES[:-3])


@refused(RULE)
def shared_tensor_is_saved_over_its_own_file():
    with checkpoint(VALUES.tofile) as path:
        torch.save({"w": torch.from_file(path, shared=True, size=len(VALUES), dtype=torch.float32)}, path)
        holds(torch.load(path)["w"], VALUES)


@repaired(RULE, needs=LOADS_MAPPED)
def rewritten_in_place_by_each_writer():
    for write in (
        lambda file: torch.save(torch.zeros(len(VALUES)), file),
        lambda file: np.save(file, -VALUES),
        lambda file: os.pwrite(file.fileno(), bytes(9), 500_000),
        lambda file: os.write(file.fileno(), bytes(50_000)),
        lambda file: file.truncate(9000),
    ):
        with surviving() as path, open(path, "r+b") as file:
            write(file)


@lookalike(RULE)
def mapped_file_grows():
    with checkpoint(VALUES.tofile) as path:
        start = torch.from_file(path, size=len(VALUES), dtype=torch.float32)
        with open(path, "ab") as file:
            file.write(bytes(4096))
        with open(path, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(bytes(4096))
        holds(start, VALUES)
        assert sys.platform != "linux" or path in Path("/proc/self/maps").read_text()


@lookalike(RULE)
def what_is_left_of_a_shared_file_is_read():
    with checkpoint(VALUES.tofile) as path:
        table = torch.from_file(path, shared=True, size=len(VALUES), dtype=torch.float32)
        os.truncate(path, 4000)
        holds(table[:1000], VALUES[:1000])
        holds(table[torch.tensor([0, 9])], [1, 10])


@lookalike(RULE, needs=LOADS_MAPPED)
def old_tensors_only_linger():
    with checkpoint() as path:
        state = torch.load(path, mmap=True)
        torch.save(state + 1, path)
        assert state.shape == VALUES.shape
        holds(torch.load(path, mmap=True), VALUES + 1)


@lookalike(RULE)
def unmapped_checkpoint_is_overwritten():
    with checkpoint() as path:
        if LOADS_MAPPED:
            assert torch.load(path, mmap=True).sum() > 0
        newcomer = torch.frombuffer(mmap.mmap(-1, os.path.getsize(path)), dtype=torch.uint8).fill_(7)
        torch.save(torch.load(path), path)
        assert (newcomer == 7).all()


@lookalike(RULE, needs=LOADS_MAPPED)
def opens_that_fail():
    with surviving() as path:
        before = Path(path).read_bytes()
        for mode, options in ("rw", {}), ("wb", {"encoding": "utf-8"}), ("xb", {}), ("wb", {"opener": lambda *_: -1}):
            with pytest.raises((ValueError, FileExistsError)):
                open(path, mode, **options)  # noqa: SIM115
        assert Path(path).read_bytes() == before


@lookalike(RULE, needs=LOADS_MAPPED)
def namesake_in_another_folder():
    with surviving() as path, tempfile.TemporaryDirectory() as elsewhere:
        size, folder = os.path.getsize(path), os.open(elsewhere, os.O_RDONLY)
        os.chdir(os.path.dirname(path))
        open("last.pt", "wb", opener=lambda name, flags: os.open(name, flags, dir_fd=folder)).close()
        assert os.path.getsize(path) == size


@lookalike(RULE)
def shared_mappings_follow_the_file():
    with checkpoint(VALUES.tofile) as path:
        writer = torch.from_file(path, shared=True, size=len(VALUES), dtype=torch.float32)
        array = np.memmap(path, "float32", "r")
        (-VALUES).tofile(path)
        reader = torch.from_numpy(array)
        holds(writer, -VALUES)
        np.memmap(path, "float32", "r+")[0] = 7
        os.truncate(path, VALUES.nbytes * 2)
        writer[1] = 8
        holds(reader[:3], [7, 8, -3])
