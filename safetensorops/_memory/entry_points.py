"""The table of callables that touch a tensor's memory without being operators, and so have no schema to say how."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from safetensorops._compat import storages
from safetensorops._compat.private import optional_targets
from safetensorops._compat.tensors import storage_of
from safetensorops._memory.access import Access, Kind
from safetensorops._operators.call import tensors_in
from safetensorops._operators.collectives import C10D
from safetensorops._operators.integers import as_integer

READ, WRITE, MOVE, EXPORT, POINTER = Kind.READ, Kind.WRITE, Kind.MOVE, Kind.EXPORT, Kind.POINTER
_NONE = Kind(0)

NUMPY = "torch.Tensor.numpy"
DLPACK_EXPORTS = ("torch._C._to_dlpack", "torch._C._to_dlpack_versioned")
SET_DATA = "torch.Tensor.data"
STORAGE_RESIZE = "torch.UntypedStorage.resize_"
STORAGE_NEW = "torch.UntypedStorage.new"
SHARING = ("torch.UntypedStorage._share_fd_cpu_", "torch.UntypedStorage._share_filename_cpu_")
SWAP = "torch._C._swap_tensor_impl"
WRITE_RECORD = "torch._C.PyTorchFileWriter.write_record"
"""How torch.save reads a storage."""

COMPILED_RESIZE = "inductor::resize_storage_bytes_"
"""The operator by which compiled code frees and regrows a storage."""

SAVE = "torch.serialization._check_save_filelike"
"""What torch.save calls before it opens its file. Programs hold and pickle torch.save itself, so it is left alone."""

SERIALIZERS = ("torch.serialization._save", "torch.serialization._legacy_save")
"""One of these does the work of torch.save, and takes the object first."""
SAFETENSORS_WRITER = "safetensors.torch:serialize_file"


class EntryPoint(NamedTuple):
    parameters: Mapping[str, Kind]
    """In their order, self first, each with what may be done to the tensors or the storage that it is given."""
    spared: Callable[[Mapping[str, Any]], Kind] | None = None
    """Given the arguments by name, it returns the kinds of access that this call does not make after all."""

    @property
    def kinds(self) -> Kind:
        return Kind(sum({kind.value for kind in Kind for each in self.parameters.values() if kind in each}))

    def accesses(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], wanted: Kind) -> Iterator[Access]:
        arguments = dict(zip(self.parameters, args, strict=False), **kwargs)
        spared = self.spared(arguments) if self.spared else _NONE
        for name, kinds in self.parameters.items():
            for kind in _each_of(kinds, wanted, spared):
                yield from _accesses_to(arguments.get(name), kind, as_integer(arguments.get("new_nbytes")))


@cache  # arithmetic on flags is slow
def _each_of(kinds: Kind, wanted: Kind, spared: Kind) -> tuple[Kind, ...]:
    return tuple(kind for kind in Kind if kind in kinds & wanted & ~spared)


def _accesses_to(value: Any, kind: Kind, new_nbytes: int | None) -> Iterator[Access]:
    if (storage := storages.untyped(value)) is not None:
        yield Access(kind, storage, new_nbytes=new_nbytes)
    for tensor in tensors_in([value]):
        if (storage := storage_of(tensor)) is not None:
            yield Access(kind, storage, tensor)


def _if_shared_already(arguments: Mapping[str, Any]) -> Kind:
    return MOVE if storages.is_shared_host_memory(arguments["self"]) else _NONE


def _by_index(arguments: Mapping[str, Any]) -> Kind:
    """A slice of a storage is another storage over the same bytes."""
    return READ if isinstance(arguments.get("index"), slice) else EXPORT


def _if_size_is_rejected(arguments: Mapping[str, Any]) -> Kind:
    return MOVE if as_integer(arguments.get("new_nbytes")) is None else _NONE


def _on_the_source(arguments: Mapping[str, Any]) -> Kind:
    group = arguments.get("process_group")
    return _NONE if hasattr(group, "rank") and group.rank() != arguments.get("src", 0) else WRITE  # type: ignore[union-attr]


def _entry(spared: Callable[[Mapping[str, Any]], Kind] | None = None, /, **parameters: Kind) -> EntryPoint:
    return EntryPoint(parameters, spared)


def _storage(name: str) -> str:
    return f"torch.UntypedStorage.{name}"


def _beneath_storage(name: str) -> str:
    """UntypedStorage overrides these in Python."""
    return f"torch._C.StorageBase.{name}"


TABLE: dict[str, EntryPoint] = {
    NUMPY: _entry(self=EXPORT),
    **dict.fromkeys(DLPACK_EXPORTS, _entry(data=EXPORT)),
    "torch.Tensor.__deepcopy__": _entry(self=READ),
    "torch.Tensor._reduce_ex_internal": _entry(self=READ),
    "torch.Tensor.data_ptr": _entry(self=POINTER),
    "torch.Tensor.const_data_ptr": _entry(self=POINTER),
    "torch.Tensor.new": _entry(self=_NONE, other=POINTER),
    _storage("data_ptr"): _entry(self=POINTER),
    _storage("is_shared"): _entry(self=POINTER),
    _storage("_get_filename"): _entry(self=POINTER),
    _storage("copy_"): _entry(self=WRITE, src=READ),
    _storage("fill_"): _entry(self=WRITE),
    _storage("_set_from_file"): _entry(self=WRITE),
    _storage("_write_file"): _entry(self=READ),
    _storage("_share_cuda_"): _entry(self=EXPORT),
    _storage("_swap_data_ptr_"): _entry(self=MOVE, other=MOVE),
    _storage("_resize_with_addr_"): _entry(self=MOVE),
    STORAGE_RESIZE: _entry(_if_size_is_rejected, self=MOVE, new_nbytes=_NONE),
    _beneath_storage("__getitem__"): _entry(_by_index, self=READ | EXPORT, index=_NONE),
    _beneath_storage("__setitem__"): _entry(self=WRITE),
    _beneath_storage("_byteswap"): _entry(self=READ | WRITE),
    _beneath_storage("_share_fd_cpu_"): _entry(_if_shared_already, self=READ | MOVE),
    _beneath_storage("_share_filename_cpu_"): _entry(_if_shared_already, self=READ | MOVE),
    WRITE_RECORD: _entry(self=_NONE, name=_NONE, data=READ),
    "torch.Generator.set_state": _entry(self=_NONE, new_state=READ),
    "torch.Generator.__setstate__": _entry(self=_NONE, state=READ),
    "torch._C._nested.nested_tensor": _entry(tensor_list=READ),
    "torch._C._functorch.dump_tensor": _entry(tensor=READ),
    **dict.fromkeys(
        (f"torch._C._distributed_rpc._invoke_{kind}_python_udf" for kind in ("rpc", "remote")),
        _entry(worker=_NONE, function=_NONE, tensors=READ),
    ),
    f"{C10D}.GradBucket.set_buffer": _entry(self=_NONE, buffer=READ),
    f"{C10D}._broadcast_coalesced": _entry(
        _on_the_source, process_group=_NONE, tensors=READ | WRITE, buffer_size=_NONE, src=_NONE
    ),
    **dict.fromkeys(
        (f"{C10D}._SymmetricMemory.memset32", f"{C10D}._SymmetricMemory.stream_write_value32"), _entry(input=WRITE)
    ),
    # Safetensors reads through data_ptr(). Its releases differ in which of the two they have.
    **dict.fromkeys(
        optional_targets("safetensors.torch:_to_ndarray", "safetensors.torch:_tobytes"), _entry(tensor=READ)
    ),
}
