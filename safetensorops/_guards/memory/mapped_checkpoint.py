"""A file is overwritten while tensors are mapped from it."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from typing import Any

from torch import UntypedStorage

from safetensorops._checking import access
from safetensorops._checking.rule import Followup, Rule
from safetensorops._checking.watchlist import Watchlist
from safetensorops._compat import catalog
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.triggers import nonempty

MAPPED_CHECKPOINT = Rule(
    "mapped-checkpoint",
    summary="A checkpoint that was loaded with mmap=True is saved over.",
    explanation="Opening the file for writing truncates it under the loaded tensors. Reading them then crashes "
    "the process, and the checkpoint is lost. The guard writes a new file and renames it into place, so the "
    "tensors keep the old one.",
    remedy="save under another name and os.replace() it, or load without mmap=True",
)

# In some releases, such as 2.6, the object that from_file returns dies before its storage.
_mapped: Watchlist[tuple[os.stat_result, range]] = Watchlist(objects_last=False)


@MAPPED_CHECKPOINT.after("torch.UntypedStorage.from_file")
def note_mapping(storage: UntypedStorage, /, filename: Any, shared: bool = False, *_: Any, **__: Any) -> None:
    # Whoever maps a file as shared may mean to see it rewritten.
    if not shared and storage.nbytes() > 0:
        with suppress(OSError):
            _mapped.put(storage, (os.stat(filename), range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())))


@MAPPED_CHECKPOINT.before(*catalog.SAVE)
def save_by_rename(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Followup | None:
    path = _existing_file(f)
    extents = [] if path is None else _noted_extents(path) or _system_extents(path)
    if path is None or not extents:
        return None
    try:
        folder = tempfile.mkdtemp(prefix=".saving-", dir=os.path.dirname(path))
    except OSError as error:
        MAPPED_CHECKPOINT.report(f"{path!r} is mapped, and no new file can be made beside it ({error.strerror})")
        return None
    draft = os.path.join(folder, os.path.basename(os.fspath(f)))  # the archive records the name of its file
    # If the old tensors merely linger, the program may never have touched them again.
    was_fatal = any(_lies_in(tensor, extents) for tensor in access.tensors_within(obj))

    def publish(_: None) -> None:
        try:
            shutil.copymode(path, draft)
            os.replace(draft, path)
        except OSError as error:
            MAPPED_CHECKPOINT.report(f"{path!r} is mapped and cannot be replaced ({error.strerror}); see {draft!r}")
            return
        os.rmdir(folder)
        if was_fatal:
            MAPPED_CHECKPOINT.repaired(f"tensors mapped from {path!r} were saved over it; the file has been replaced")

    return Followup((obj, draft, *args), kwargs, after=publish, failed=lambda _: shutil.rmtree(folder, True))


@MAPPED_CHECKPOINT.before("builtins.open", when=nonempty(_mapped.addresses))
def open_new_file(file: Any, mode: Any = "r", *_: Any, **__: Any) -> None:
    if isinstance(mode, str) and "w" in mode:
        _detach_mapped(file)


@MAPPED_CHECKPOINT.before(catalog.ARCHIVE_WRITER, when=nonempty(_mapped.addresses))
def write_new_archive(_: Any, file: Any, *__: Any) -> None:
    _detach_mapped(file)


def _detach_mapped(file: Any) -> None:
    """Put an empty file in the place of a mapped one that is about to be truncated."""
    path = _existing_file(file)
    if path is None or not _noted_extents(path):
        return
    try:
        descriptor, empty = tempfile.mkstemp(prefix=".saving-", dir=os.path.dirname(path))
        os.close(descriptor)
        shutil.copymode(path, empty)
        os.replace(empty, path)
    except OSError as error:
        MAPPED_CHECKPOINT.report(f"{path!r} is mapped and cannot be replaced ({error.strerror})")


def _existing_file(name: Any) -> str | None:
    if not isinstance(name, (str, os.PathLike)):
        return None
    try:
        path = os.path.realpath(os.fsdecode(name))
    except ValueError:  # a NUL in the name, which the call itself will reject
        return None
    return path if os.path.isfile(path) and os.access(path, os.W_OK) else None


def _noted_extents(path: str) -> list[range]:
    status = os.stat(path)
    return [extent for _, (mapped, extent) in _mapped.items() if os.path.samestat(status, mapped)]


def _system_extents(path: str) -> list[range]:
    """Linux also knows of mappings that were made before the guards came on, or by other libraries."""
    suffix = b" " + os.fsencode(path) + b"\n"
    try:
        with open("/proc/self/maps", "rb") as maps:
            spans = [line.split(b" ", 1)[0].split(b"-") for line in maps if line.endswith(suffix)]
    except OSError:
        return []
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def _lies_in(tensor: Any, extents: list[range]) -> bool:
    storage = storage_of(tensor)
    return storage is not None and storage.nbytes() > 0 and any(storage.data_ptr() in extent for extent in extents)
