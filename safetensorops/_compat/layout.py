"""Finds where this build of torch keeps a tensor's geometry, so that triggers can read it directly.

Nothing is assumed: each offset is found by searching a tensor for values that only that field can hold,
and the result is compared with torch's own getters before it is used.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat.private import MissingApiError
from safetensorops._compat.switches import no_modes_no_grad, no_modes_with_grad
from safetensorops._compat.tensors import NATIVE_TYPE
from safetensorops._findings.interruptions import tolerating
from safetensorops._system import raw_memory
from safetensorops._system.raw_memory import word_at

_WORD = 8
_AUTOGRAD_META_BYTES = 176  # no more than it has
_CONTEXT_BYTES = 5 * _WORD  # likewise
_CPU_AND_META = [b"\x00\xff", b"\x0e\xff"]  # the type of each device, and an index of -1
_DTYPE_NAMES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128 bool bfloat16 "
    "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
).split()
_SIGNED_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_INTEGERS = [getattr(torch, name) for name in _DTYPE_NAMES if "int" in name and hasattr(torch, name)]


class UnknownLayoutError(Exception):
    pass


def _search(what: str, start: int, stop: int, matches: Callable[[int], bool]) -> int:
    for offset in range(start, stop, _WORD):
        if matches(offset):
            return offset
    raise UnknownLayoutError(f"{what} was not found")


def _search_value(what: str, address: int, value: int, start: int, stop: int) -> int:
    return _search(what, start, stop, lambda offset: word_at(address + offset) == value)


def _borrowed() -> Tensor:
    return torch.frombuffer(bytearray(24), dtype=torch.int16)


@cache
def offsets() -> dict[str, int]:
    """By the names of the fields in the native core's layout.h."""
    if struct.calcsize("P") != _WORD:
        raise UnknownLayoutError("this is not a 64-bit process")
    with no_modes_no_grad():
        tensor = torch.empty(1013, dtype=torch.int16, device="cpu").as_strided((3, 5, 2), (41, 7, 2), 211)
        found = _in_storage(tensor.untyped_storage()) | _in_tensor(tensor)
        found |= _in_loan("buffer_loan", found) | _in_loan("array_loan", found)
        found["integers"] = sum(1 << _dtype_index(dtype, found["dtype"]) for dtype in _INTEGERS)
        found["signed_integers"] = sum(1 << _dtype_index(dtype, found["dtype"]) for dtype in _SIGNED_INTEGERS)
    with no_modes_with_grad():
        found["version_counter"] = _version_counter(found["autograd_meta"], found["ndim"])
        return found | _in_autograd_meta(found["autograd_meta"])


@cache
def why_no_offsets() -> str | None:
    try:
        offsets()
    except (UnknownLayoutError, MissingApiError) as error:
        return f"the tensors of this torch build cannot be read ({error})"
    return None


def _in_tensor(tensor: Tensor) -> dict[str, int]:
    impl = tensor._cdata
    storage = _search_value("the tensor's storage", impl, tensor.untyped_storage()._cdata, 0, 64)
    ndim = _search("the sizes", 0, 96, lambda at: [word_at(impl + at + i * _WORD) for i in range(4)] == [3, 3, 5, 2])
    storage_offset = _search_value("the offset", impl, 211, ndim, 176)
    dtype = _search_value("numel", impl, 30, storage_offset, 184) + _WORD
    plain = torch.empty(1, dtype=torch.complex64, device="cpu")
    views = plain.view(1), plain.view(1), plain.conj()

    def differs_by_a_key(at: int) -> bool:
        one, other, conjugate = (word_at(view._cdata + at) for view in views)
        return one == other and (one ^ conjugate).bit_count() == 1 and one.bit_count() > 3

    return {
        "tensor_impl": _search_value("the tensor", id(tensor), impl, 0, Tensor.__basicsize__),
        "use_count": _WORD,  # after the table of virtual functions
        "weak_count": _WORD + 4 if word_at(impl + _WORD) >> 32 else 2 * _WORD,  # old releases give each count a word
        "storage": storage,
        "autograd_meta": storage + _WORD,
        "ndim": ndim,
        "storage_offset": storage_offset,
        "dtype": dtype,
        "keys": _search("the dispatch keys", dtype + _WORD, dtype + 4 * _WORD, differs_by_a_key),
    }


def _in_storage(storage: torch.UntypedStorage) -> dict[str, int]:
    impl, borrowed, meta = storage._cdata, _borrowed().untyped_storage(), torch.UntypedStorage(1, device="meta")
    nbytes = _search_value("the storage's size", impl, storage.nbytes(), 0, 64)
    data = _search_value("the storage's memory", impl, storage.data_ptr(), 0, 64)
    context = _search_value("the memory's context", impl, storage.data_ptr(), data + _WORD, data + 3 * _WORD)
    return {
        "storage_impl": _search_value("the storage", id(storage), impl, 0, type(storage).__basicsize__),
        "nbytes": nbytes,
        "resizable": nbytes + _WORD + 1,  # after the flag that says whether the size is symbolic
        "data": data,
        "context": context,
        "deleter": 2 * data + 3 * _WORD - context,  # the other word of the unique_ptr
        "allocator": _search(
            "the allocator",
            nbytes + 2 * _WORD,  # past a word of flags and padding
            nbytes + 5 * _WORD,
            lambda at: word_at(impl + at) > 1 << 32 and word_at(borrowed._cdata + at) == 0,
        ),
        "device_type": _search(
            "the device",
            nbytes - _WORD,  # it ends the data pointer, which comes just before the size
            nbytes,
            lambda at: [raw_memory.read(each._cdata + at, 2) for each in (storage, meta)] == _CPU_AND_META,
        ),
    }


def _version_counter(start: int, stop: int) -> int:
    tensor = torch.zeros(1, device="cpu")
    aliases = tensor, tensor.detach(), tensor.data

    def is_shared_by_detach_alone(at: int) -> bool:
        own, detached, data = (word_at(each._cdata + at) for each in aliases)
        return own == detached != data

    return _search("the version counter", start, stop, is_shared_by_detach_alone)


def share_version(one: Tensor, other: Tensor) -> bool:
    """As a tensor does with its views and with what is detached from it, but not with its `.data`."""
    at = offsets()["version_counter"]
    return word_at(one._cdata + at) == word_at(other._cdata + at) != 0


def _in_autograd_meta(at: int) -> dict[str, int]:
    tensor = torch.zeros(1, dtype=torch.float32, device="cpu").requires_grad_().requires_grad_(False)
    plain = torch.zeros(1, device="cpu")  # named, so that it outlives the read
    meta = word_at(tensor._cdata + at)
    if meta < 1 << 16 or word_at(plain._cdata + at):
        raise UnknownLayoutError("autograd's metadata was not found")

    def first_change(change: Callable[[], object]) -> int:
        before = raw_memory.read(meta, _AUTOGRAD_META_BYTES)
        change()
        after = raw_memory.read(meta, _AUTOGRAD_META_BYTES)
        if before == after:
            raise UnknownLayoutError("a field of autograd's was not found")
        return next(offset for offset in range(_AUTOGRAD_META_BYTES) if before[offset] != after[offset])

    requires_grad = first_change(tensor.requires_grad_)
    tensor.requires_grad_(False)
    grad_fn = first_change(lambda: tensor.add_(torch.zeros_like(tensor).requires_grad_()))
    return {"requires_grad": requires_grad, "grad_fn": grad_fn - grad_fn % _WORD}


def _loans(kind: str) -> list[tuple[object, Tensor]]:
    """A few lenders of one kind, each with a tensor that borrows from it."""
    if kind == "buffer_loan":
        return [(lender, torch.frombuffer(lender, dtype=torch.uint8)) for lender in map(bytearray, (1, 2, 3))]
    if (numpy := sys.modules.get("numpy")) is not None:
        with tolerating(RuntimeError):  # torch was built for another NumPy
            return [(lender, torch.from_numpy(lender)) for lender in map(numpy.zeros, (1, 2, 3))]
    return []


def _in_loan(kind: str, found: dict[str, int]) -> dict[str, int]:
    """The context of borrowed memory holds a std::function, and that a closure over the lender."""
    fields = {"deleter": 0, "mark_offset": 0, "mark": 0, "lender": 0}
    if loans := _loans(kind):
        impls = [tensor.untyped_storage()._cdata for _, tensor in loans]
        contexts = [word_at(impl + found["context"]) for impl in impls]
        words = [tuple(word_at(context + at) for context in contexts) for at in range(0, _CONTEXT_BYTES, _WORD)]
        # The last word that all share is the address of code that is particular to the closure.
        shared = [index for index, word in enumerate(words) if len(set(word)) == 1 and word[0] > 1 << 16]
        lenders = tuple(id(lender) for lender, _ in loans)
        if shared and lenders in words:
            fields["deleter"] = word_at(impls[0] + found["deleter"])
            fields["mark_offset"], fields["mark"] = shared[-1] * _WORD, words[shared[-1]][0]
            fields["lender"] = words.index(lenders) * _WORD
    return {f"{kind}.{name}": value for name, value in fields.items()}


def why_no_lenders() -> str | None:
    return why_no_offsets() or (None if offsets()["buffer_loan.deleter"] else "this torch hides who lent a storage")


def lender_of(storage: torch.UntypedStorage) -> object:
    """The array or buffer from which a storage has borrowed its present memory, or None."""
    at = offsets()
    deleter, context = word_at(storage._cdata + at["deleter"]), word_at(storage._cdata + at["context"])
    for kind in ("array_loan", "buffer_loan"):
        is_loan = context and deleter and deleter == at[f"{kind}.deleter"]
        if is_loan and word_at(context + at[f"{kind}.mark_offset"]) == at[f"{kind}.mark"]:
            return raw_memory.object_at(context + at[f"{kind}.lender"])
    return None


def for_the_core() -> tuple[Any, ...]:
    """The arguments of the native core's `set_layout`."""
    numpy = sys.modules.get("numpy")
    value_types = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Generator)
    numbers = () if numpy is None else (numpy.int64, numpy.int32, numpy.float32, numpy.bool_)
    key_sets = tuple(filter(None, [getattr(torch, "DispatchKeySet", None)]))  # the first argument of a kernel
    with no_modes_no_grad():
        itemsizes = _itemsizes(offsets()["dtype"])
    types = NATIVE_TYPE, Tensor, torch.nn.Parameter, torch.UntypedStorage
    return *types, value_types + numbers + key_sets, numpy and numpy.ndarray, itemsizes, offsets()


def dtype_names() -> dict[int, str]:
    """By the number that torch stores for each dtype."""
    dtypes = {name: getattr(torch, name) for name in _DTYPE_NAMES if hasattr(torch, name)}
    with no_modes_no_grad():
        return {_dtype_index(dtype, offsets()["dtype"]): name for name, dtype in dtypes.items()}


def _dtype_index(dtype: torch.dtype, dtype_offset: int) -> int:
    tensor = torch.empty(1, dtype=dtype, device="cpu")
    return int.from_bytes(raw_memory.read(tensor._cdata + dtype_offset, 2), sys.byteorder)


def _itemsizes(dtype_offset: int) -> bytes:
    """Element sizes, indexed by the number that torch stores for each dtype."""
    table = bytearray(256)
    for dtype in filter(None, (getattr(torch, name, None) for name in _DTYPE_NAMES)):
        index = _dtype_index(dtype, dtype_offset)
        if index >= len(table) or table[index]:
            raise UnknownLayoutError("the dtype was not found")
        table[index] = torch.empty(0, dtype=dtype, device="cpu").element_size()
    return bytes(table)


def verify(describe: Callable[[Tensor], Any]) -> None:
    """Check that the native core reads what torch's getters say."""
    with no_modes_with_grad():
        base = torch.empty(2, 3, 4, 5, 6, dtype=torch.float64, device="cpu")
        # Inline dimensions come first: if those are misread, the pointer to further ones is not followed.
        for tensor, owns_memory in (
            (base[1, 2, 3, 4, 5], True),
            (base.transpose(0, 3)[1:], True),
            (_borrowed()[3::2], False),
            (base[None, :, 1:, None], True),
            (base.detach().requires_grad_(), True),
            (base.detach().requires_grad_()[0], True),
        ):
            storage = tensor.untyped_storage()
            geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), storage.nbytes(), storage._cdata
            [(same, *read)], itemsize, _, is_resizable, requires_grad, lender = describe(tensor)
            facts = geometry, tensor.element_size(), owns_memory, tensor.requires_grad
            is_right = same is tensor and lender is lender_of(storage)
            if not is_right or (tuple(read), itemsize, is_resizable, requires_grad) != facts:
                raise UnknownLayoutError("a tensor was misread")
        owners = describe(base)[2]
        view = base[0]
        if describe(base)[2] != owners + 1 or describe(view)[2] != 1:
            raise UnknownLayoutError("the use count was misread")
