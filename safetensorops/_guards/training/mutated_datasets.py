"""A dataset hands out its stored samples, and a transform changes them in place.

The first few samples are followed. One is at fault if a fetch finds its memory as the last fetch left it, returns that
same memory, and leaves other bytes in it.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking.rule import Rule
from safetensorops._compat import layout, loop, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import places
from safetensorops._guards.memory.lenders import is_array
from safetensorops._guards.training.steps import ObjectNotes
from safetensorops._hooks import fetches
from safetensorops._hooks.training import unless_new_among
from safetensorops._memory.geometry import bytes_needed
from safetensorops._system import probing

MUTATED_DATASET = Rule(
    "mutated-dataset",
    summary="Fetching a sample changes the dataset's own copy of it, so that each epoch sees other data.",
    explanation="Indexing an array or a tensor gives a view, and from_numpy shares its memory. A transform that works "
    "in place, such as `sample /= 255` or Normalize(inplace=True), is then applied once more in every epoch.",
    remedy="copy the sample first, with clone() or copy(), or use a transform that returns a new one",
    unsupported=lambda: probing.why_no_probing() or layout.why_no_lenders() or storages.why_no_lasting_objects(),
)

_SAMPLES, _PARTS_OF_A_SAMPLE, _MOST_BYTES = 4, 4, 1 << 20
_EPOCHS = 4
"""A transform that is applied at random may leave four samples alone once, but hardly three times."""
_NEW_DATASETS_FOLLOWED = 8
"""After so many in a row, a dataset of their class is followed only from its second epoch."""


class _Span(NamedTuple):
    owner: int
    """The id of the array or storage whose memory it is."""
    address: int
    length: int

    def checksum(self) -> int | None:
        return probing.checksum_if_mapped(self.address, self.length)


@dataclass
class _Followed:
    """What is known of one dataset."""

    checksums: dict[int, dict[_Span, int | None]] = field(default_factory=dict)
    """For each index that is followed, its stored parts as its latest fetch left them."""
    storages: dict[int, weakref.ref[UntypedStorage]] = field(default_factory=dict)
    epochs: int = 0
    is_done: bool = False

    def forget_dead_storages(self) -> None:
        """They were fresh, as a label's tensor often is beside a stored image."""
        dead = {key for key, reference in self.storages.items() if reference() is None}
        self.storages = {key: reference for key, reference in self.storages.items() if key not in dead}
        for index, parts in self.checksums.items():
            self.checksums[index] = {span: checksum for span, checksum in parts.items() if span.owner not in dead}


@dataclass
class _Turnover:
    """Of the datasets of one class. A server may make one for each request, and never fetch a sample twice."""

    new_in_a_row: int = 0


_datasets = ObjectNotes(_Followed)
_turnovers = ObjectNotes(_Turnover)
_used_once = _hooks.AddressSet()
"""The classes whose datasets are passed over in their first epoch."""


def _count_turnover(kind: type, *, is_new: bool) -> None:
    turnover = _turnovers[kind]
    turnover.new_in_a_row = turnover.new_in_a_row + 1 if is_new and id(kind) not in _used_once else 0
    if turnover.new_in_a_row < _NEW_DATASETS_FOLLOWED:
        _used_once.discard(id(kind))
    else:
        _used_once[id(kind)] = weakref.ref(kind, partial(_used_once.discard, id(kind)))


@MUTATED_DATASET.after(loop.NEW_FETCHER, when=unless_new_among(_used_once, "dataset"))
def follow_epoch(_: None, fetcher: Any, dataset: Any, /, *__: Any, **___: Any) -> None:
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    if code is None or isinstance(dataset, Tensor) or not type(dataset).__weakrefoffset__:
        return
    followed = _datasets[dataset]
    followed.epochs += 1
    _count_turnover(type(dataset), is_new=followed.epochs == 1)
    followed.forget_dead_storages()
    if followed.epochs > _EPOCHS or (followed.checksums and not any(followed.checksums.values())):
        followed.is_done = True
    if not followed.is_done:
        epoch = _Epoch(followed, fetcher.auto_collation, type(dataset).__name__, places.format_location(code, 0))
        _hooks.call_as("torch.utils.data.DataLoader", fetches.listen, fetcher, epoch, MUTATED_DATASET.as_callback)


class _Epoch:
    def __init__(self, followed: _Followed, is_batched: bool, name: str, cause: str | None) -> None:
        self._followed, self._is_batched, self._name, self._cause = followed, is_batched, name, cause
        self._due = set(followed.checksums)
        self._positions: dict[int, int] = {}
        self._intact: dict[_Span, int | None] = {}
        self._owners: dict[int, object] = {}
        self._spans: dict[int, list[_Span]] = {}

    @property
    def is_done(self) -> bool:
        return self._followed.is_done or (not self._due and len(self._followed.checksums) >= _SAMPLES)

    @is_done.setter
    def is_done(self, value: bool) -> None:
        self._followed.is_done = value

    def wants(self, indices: Any) -> bool:
        batch = indices if self._is_batched else [indices]
        if type(batch) is not list or not batch or type(batch[0]) is not int:
            self.is_done = True
            return False
        return len(self._followed.checksums) < _SAMPLES or any(map(batch.__contains__, self._due))

    def before_fetch(self, indices: Any) -> None:
        batch, checksums = indices if self._is_batched else [indices], self._followed.checksums
        new = islice((index for index in batch if type(index) is int and index not in checksums), _SAMPLES)
        chosen = [index for index in checksums if index in batch] + list(new)[: _SAMPLES - len(checksums)]
        self._positions, self._spans, self._owners = {index: batch.index(index) for index in chosen}, {}, {}
        self._intact = {
            span: checksum
            for index in chosen
            for span, checksum in checksums.get(index, {}).items()
            if checksum is not None and span.checksum() == checksum
        }

    def before_collation(self, samples: Any) -> None:
        batch = samples if self._is_batched else [samples]
        for index, position in self._positions.items():
            if type(batch) is list and position < len(batch):
                parts = list(islice(_parts_of(batch[position]), _PARTS_OF_A_SAMPLE))
                self._owners |= {span.owner: owner for owner, span in parts}
                self._spans[index] = [span for _, span in parts]

    def after_fetch(self, batch: Any) -> None:
        followed, changed = self._followed, []
        stored = self._stored_owners(batch)
        for index in self._positions:
            checksums = {span: span.checksum() for span in self._spans.get(index, ()) if span.owner in stored}
            earlier, followed.checksums[index] = followed.checksums.get(index, {}), checksums
            changed += [
                (index, span)
                for span, now in checksums.items()
                if span in earlier and self._intact.get(span, now) != now
            ]
        self._due -= self._positions.keys()
        self._owners = {}
        users = Counter(span.address for each in followed.checksums.values() for span in each)
        own = {address for address, count in users.items() if count == 1}  # any other is scratch, or a constant
        faulty = [index for index, span in changed if span.address in own and len(followed.checksums) > 1]
        self.is_done = bool(faulty) or not own
        if faulty:
            message = f"fetching sample {faulty[0]} of {self._name} has changed the stored sample, as each epoch will"
            MUTATED_DATASET.flag(message, cause=self._cause)

    def _stored_owners(self, batch: Any) -> set[int]:
        """The owners that outlive the fetch. A fresh sample may well get the address that the last one had."""
        stored, in_batch = set(), {span.owner for _, span in islice(_parts_of(batch), 1024)}
        for key in self._owners:
            if isinstance(self._owners[key], UntypedStorage):
                self._followed.storages.setdefault(key, weakref.ref(self._owners[key]))  # type: ignore[arg-type]
                is_stored = self._followed.storages[key]() is self._owners[key]
            else:  # NumPy refuses to resize an array that has a weak reference
                is_stored = key not in in_batch and sys.getrefcount(self._owners[key]) > 2
            if is_stored:
                stored.add(key)
        return stored


def _parts_of(sample: object, depth: int = 3) -> Iterator[tuple[object, _Span]]:
    """The memory of the tensors and arrays in a sample, each with its owner."""
    if isinstance(sample, (tuple, list, dict)):
        for item in (sample.values() if isinstance(sample, dict) else sample) if depth else ():
            yield from _parts_of(item, depth - 1)
    elif (extent := _extent_of(sample)) is not None and extent[1] > 0:
        owner = _owner_of(sample)
        yield owner, _Span(id(owner), extent[0], min(extent[1], _MOST_BYTES))


def _extent_of(value: Any) -> tuple[int, int] | None:
    if (storage := storage_of(value)) is not None:
        start = value.storage_offset() * value.element_size()
        is_readable = value.is_cpu and 0 < bytes_needed(value) <= storage.nbytes()
        return (storage.data_ptr() + start, bytes_needed(value) - start) if is_readable else None
    if not is_array(value) or not value.size or value.dtype.hasobject:
        return None
    reaches = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True)]
    first = value.__array_interface__["data"][0] + sum(reach for reach in reaches if reach < 0)
    return first, sum(map(abs, reaches)) + value.itemsize


def _owner_of(value: Any) -> object:
    if (storage := storage_of(value)) is not None:
        lender = layout.lender_of(storage)
        return storage if lender is None else _owner_of(lender)
    return _owner_of(value.base) if is_array(value) and value.base is not None else value
