"""Non-blocking copies: the host must not read data that has yet to arrive, nor change data that has yet to leave."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking import access
from safetensorops._checking.rule import Followup, Rule
from safetensorops._checking.watchlist import Watchlist
from safetensorops._compat import catalog, storages, streams
from safetensorops._compat.tensors import parse_to, storage_of, unobserved
from safetensorops._guards.devices.ledger import LEDGER, arriving, in_flight
from safetensorops._guards.devices.ledger.records import Copy
from safetensorops._guards.devices.ledger.tracking import is_non_blocking
from safetensorops._hooks.positional import TRUE_FLAG, Trigger, foreign, on_device, on_host, watched

_SYNCHRONISE = "synchronise the stream, or an event recorded after the copy, first"

EARLY_READ = Rule(
    "early-read",
    summary="The host reads the destination of a non-blocking copy before the data has arrived.",
    explanation="A non-blocking copy to the host returns at once, and until the device has run it the tensor holds "
    "whatever was in its memory. Torch does not wait when the host uses it. The guard waits for that copy alone.",
    remedy=f"{_SYNCHRONISE}; or drop non_blocking",
)

OVERWRITTEN_IN_FLIGHT = Rule(
    "overwritten-in-flight",
    summary="The host writes to memory that a non-blocking copy has yet to read or fill.",
    explanation="A queued copy reads its source when the device gets to it, so a staging buffer that is refilled "
    "too soon sends the next batch twice. The guard waits for the copy if the bytes written are among its own.",
    remedy=f"{_SYNCHRONISE}; or use a fresh buffer for each copy",
)


def _give_each_copy_an_event(is_on: bool) -> None:
    LEDGER.is_exact = is_on


EXPORTED_IN_FLIGHT = Rule(
    "exported-in-flight",
    summary="The host end of a non-blocking copy is open to NumPy or DLPack, whose accesses cannot be seen.",
    explanation="Exporting such memory is correct if the program synchronises before it uses the array, which no "
    "hook can check. The guard waits for the copy at the export, and sends a snapshot of a source that was exported "
    "earlier. While it is on, each copy has an event of its own, so that every early access is proven and reported.",
    remedy=_SYNCHRONISE,
    strict=True,
    on_switch=_give_each_copy_an_event,
)

_COPIES = ("torch.Tensor.copy_", "torch._foreach_copy_")
_UPLOADS = tuple(f"torch.Tensor.{name}" for name in "to cuda xpu mtia ipu type type_as".split())
_STORAGE_COPY = "torch.UntypedStorage.copy_"
_STORAGE_READS = ("torch._C.StorageBase.__getitem__", "torch._C.StorageBase._write_file")
_STORAGE_WRITES = tuple(f"torch._C.StorageBase.{name}" for name in ("fill_", "_byteswap", "_set_from_file"))
# These touch only the elements that an index or a mask picks, and which those are is not known here.
_SELECTIVE = ("__getitem__", "embedding", "gather", "index_", "masked_", "put", "scatter_", "take", "where")


def _all_but(paths: tuple[str, ...], excluded: tuple[str, ...]) -> list[str]:
    return [path for path in paths if path not in excluded]


def _name() -> str:
    return catalog.name_of(_hooks.current_operation() or "")


def _is_selective(args: tuple[Any, ...]) -> bool:
    name = _name()
    return name.startswith(_SELECTIVE) or (name == "__setitem__" and not access.is_basic(args[1]))


def _runs_on_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Then its host operands are copied by the stream, in the stream's order."""
    return any(not tensor.is_cpu for tensor in access.inputs(args, kwargs))


def _leaves_host(tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether a conversion asks for another device."""
    name = _name()
    if name == "type":
        wanted = args[0] if args else kwargs.get("dtype")
        return str(wanted).replace("sparse.", "").count(".") > 1  # as in torch.cuda.FloatTensor
    if name not in ("to", "type_as"):
        return True
    kwargs.pop("copy", None)
    try:
        device = parse_to(*args[:2], **kwargs)[0] if name == "to" else (*args, *kwargs.values())[0].device
    except (TypeError, RuntimeError, AttributeError, IndexError):
        return False
    return device is not None and device.type != "cpu"


def _wait(rule: Rule, copies: list[Copy], fault: str) -> None:
    if copies and (pending := LEDGER.wait_for(copies)) is not None:
        rule.repaired(f"{fault.format(bytes=pending.region.nbytes)}; the copy was waited for", cause=pending.place)


# early-read

_NOT_ARRIVED = "the {bytes} bytes of a copy to the host had not arrived"


@EARLY_READ.before(*_all_but(catalog.OPERATIONS, _COPIES + _UPLOADS), when=arriving())
def wait_before_read(*args: Any, **kwargs: Any) -> None:
    if not str(kwargs.get("device") or "cpu").startswith("cpu"):
        return  # it goes straight back to a device, in the stream's order
    read = access.reads(args, kwargs)
    if _runs_on_device(args, kwargs):
        read = [tensor for tensor in read if tensor.dim() == 0]  # the host passes these by value
    wholly = _is_selective(args)
    copies = [copy for tensor in read for copy in LEDGER.copies_meeting(tensor, only_arriving=True, wholly=wholly)]
    _wait(EARLY_READ, copies, _NOT_ARRIVED)


@EARLY_READ.before(*_UPLOADS, when=arriving(0))
def wait_before_conversion(*args: Any, **kwargs: Any) -> None:
    if not _leaves_host(*args, **kwargs):
        wait_before_read(*args, **kwargs)


@EARLY_READ.before("torch.Tensor.copy_", when=arriving(1, "other") & on_host(0))
def wait_before_copy_reads(destination: Tensor, /, other: Any, *_: Any, **__: Any) -> None:
    if destination.is_cpu:
        wait_before_read(destination, other)


@EARLY_READ.before("torch._foreach_copy_", when=arriving(1, "src"))
def wait_before_copies_read(self: Any, src: Any, *_: Any, **__: Any) -> None:
    read = [source for destination, source in _pairs(self, src) if destination.is_cpu]
    _wait(
        EARLY_READ,
        [copy for source in read for copy in LEDGER.copies_meeting(source, only_arriving=True)],
        _NOT_ARRIVED,
    )


@EARLY_READ.before(*_STORAGE_READS, "torch._C.PyTorchFileWriter.write_record", when=arriving())
def wait_before_storage_read(*args: Any, **_: Any) -> None:
    for storage in map(storages.untyped, args):
        _wait(EARLY_READ, LEDGER.copies_on(storage, only_arriving=True), _NOT_ARRIVED)


@EARLY_READ.before(_STORAGE_COPY, when=arriving(1, "src") & on_host(0))
def wait_before_storage_copy_reads(destination: UntypedStorage, /, src: Any, *_: Any, **__: Any) -> None:
    if destination.device.type == "cpu":
        wait_before_storage_read(src)


def _pairs(destinations: Any, sources: Any) -> list[tuple[Tensor, Tensor]]:
    return list(zip(access.tensors_in([destinations]), access.tensors_in([sources]), strict=False))


# overwritten-in-flight

_STILL_IN_USE = "a copy of {bytes} bytes was still to use the memory"


def _wait_before_writing(tensors: list[Tensor], *, wholly: bool = False) -> None:
    copies = [copy for tensor in tensors for copy in LEDGER.copies_meeting(tensor, wholly=wholly)]
    _wait(OVERWRITTEN_IN_FLIGHT, copies, _STILL_IN_USE)


@OVERWRITTEN_IN_FLIGHT.before(*_all_but(catalog.IN_PLACE, _COPIES), when=in_flight(0) | in_flight(keyword="input"))
def wait_before_write(*args: Any, **kwargs: Any) -> None:
    if not _runs_on_device(args, kwargs):
        _wait_before_writing(access.writes(args, kwargs), wholly=_is_selective(args))


# It lingers because `out=` may also move the memory.
@OVERWRITTEN_IN_FLIGHT.before(*catalog.FUNCTIONS, when=in_flight(keyword="out"), lingers_while=LEDGER.is_busy)
def wait_before_out(*_: Any, out: Any = None, **__: Any) -> None:
    _wait_before_writing(access.tensors_in([out]))


@OVERWRITTEN_IN_FLIGHT.before("torch.Tensor.copy_", when=in_flight(0) & on_host())
def wait_before_copy_writes(*args: Any, **kwargs: Any) -> None:
    wait_before_write(*args, **kwargs)


@OVERWRITTEN_IN_FLIGHT.before("torch._foreach_copy_", when=in_flight(0, "self"))
def wait_before_copies_write(self: Any, src: Any, *_: Any, **__: Any) -> None:
    _wait_before_writing([destination for destination, source in _pairs(self, src) if source.is_cpu])


@OVERWRITTEN_IN_FLIGHT.before(*_STORAGE_WRITES, _STORAGE_COPY, when=in_flight(0) & on_host())
def wait_before_storage_write(storage: UntypedStorage, /, *args: Any, **kwargs: Any) -> None:
    others = filter(None, map(storages.untyped, (*args, *kwargs.values())))
    if all(other.device.type == "cpu" for other in others):
        _wait(OVERWRITTEN_IN_FLIGHT, LEDGER.copies_on(storage), _STILL_IN_USE)


# exported-in-flight

_exported: Watchlist[bool] = Watchlist()


def _exposed(position: int = -1, keyword: str | None = None) -> Trigger:
    return foreign(position, keyword) | watched(_exported.addresses, position, keyword)


@EXPORTED_IN_FLIGHT.before("torch.Tensor.numpy", *catalog.DLPACK_EXPORTS)
def wait_before_export(*args: Any, **kwargs: Any) -> None:
    for tensor in access.inputs(args, kwargs):
        if (storage := storage_of(tensor)) is not None and tensor.is_cpu:
            _exported.put(storage, True)
            copies = LEDGER.copies_meeting(tensor)
            _wait(EXPORTED_IN_FLIGHT, copies, "memory was exported while a copy of {bytes} bytes was still to use it")


@EXPORTED_IN_FLIGHT.before(*_UPLOADS, when=TRUE_FLAG & _exposed(0))
def stage_conversion(source: Tensor, /, *args: Any, **kwargs: Any) -> Followup | None:
    if is_non_blocking(args, kwargs) and _is_exposed(source) and _leaves_host(source, *args, **kwargs):
        return Followup(args=(_snapshot(source), *args))
    return None


@EXPORTED_IN_FLIGHT.before("torch.Tensor.copy_", when=TRUE_FLAG & on_device(0) & _exposed(1, "other"))
def stage_copy(destination: Tensor, /, other: Any, non_blocking: Any = False) -> Followup | None:
    if non_blocking and not destination.is_cpu and _is_exposed(other):
        return Followup(args=(destination, _snapshot(other), True), kwargs={})
    return None


@EXPORTED_IN_FLIGHT.before("torch._foreach_copy_", when=TRUE_FLAG & on_device() & _exposed())
def stage_copies(self: Any, src: Any, non_blocking: Any = False) -> Followup | None:
    pairs = _pairs(self, src)
    if not non_blocking or len(pairs) != len(src):
        return None
    sources = [_snapshot(source) if not to.is_cpu and _is_exposed(source) else source for to, source in pairs]
    return Followup(args=(self, sources, True), kwargs={})


def _is_exposed(source: Any) -> bool:
    """Whether code that no hook sees can write to this source, and a snapshot can stand in for it."""
    storage = storage_of(source)
    if type(source) is not Tensor or storage is None or not source.is_cpu or source.requires_grad or LEDGER.captures:
        return False
    if LEDGER.copies_meeting(source, only_arriving=True):
        return False  # its data is still on its way, ahead of this copy in the stream
    return bool(_exported.get(storage)) or storages.allocator_of(storage) == 0


def _snapshot(source: Tensor) -> Tensor:
    with unobserved():
        return torch.empty_like(source, pin_memory=streams.is_pinned(source)).copy_(source)
