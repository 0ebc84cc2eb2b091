"""What a call of resize_, set_ or one with out= is about to do, or has done, to a storage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Size, Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Followup
from safetensorops._compat import prediction, storage_flags, storages
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import storage_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._memory import resizing
from safetensorops._memory.geometry import Geometry, bytes_needed
from safetensorops._operators import corrections
from safetensorops._operators.call import Call, tensors_in
from safetensorops._operators.schemas import Role

RESIZES, SET = aten(resizing.RESIZES), aten(resizing.SET)


def forbid_growth(
    outs: list[Tensor], must_stay: Callable[[UntypedStorage], bool], report: Callable[[UntypedStorage], None]
) -> Followup | None:
    """Have torch raise, rather than reallocate an `out=` whose memory must stay where it is.

    Only the kernel knows the size of its result, so the storage is not resizable for the length of the call.
    """
    frozen = []
    for tensor in outs if storage_flags.can_freeze() else ():
        if (storage := storage_of(tensor)) is not None and storage.resizable() and must_stay(storage):
            _hooks.on_call_exit(partial(storage_flags.set_resizable, storage, True))
            storage_flags.set_resizable(storage, False)
            frozen.append((tensor, storage))

    def explain(error: BaseException) -> None:
        if "not resizable" in str(error):
            report(next((s for tensor, s in frozen if bytes_needed(tensor) > s.nbytes()), frozen[0][1]))

    return Followup(failed=explain) if frozen else None


class Former(NamedTuple):
    """A tensor as it was before a call."""

    tensor: Tensor
    storage: UntypedStorage
    geometry: Geometry
    nbytes: int


def on_the_same_storage(snapshot: list[Any]) -> Iterator[Former]:
    """The tensors of the core's snapshot that have not been pointed at another storage."""
    for tensor, *geometry, nbytes, address in snapshot:
        if (storage := storage_of(tensor)) is not None and address == storages.address(storage):
            yield Former(tensor, storage, Geometry(*geometry), nbytes)


def predicted_shapes(call: Call) -> list[Size] | None:
    """The shapes that the call will give its `outs`; None if they depend on values. This takes about 100 µs."""
    with tolerating(Exception), no_modes_no_grad():  # meta kernels fail in every way there is
        outs = call.schema.having(Role.OUT)
        twins = {
            name: prediction.on_meta(call[name], emptied=name in outs)
            for name in call.slots
            if tensors_in([call[name]])
        }
        prediction.dry_run(call.route.native, *call.replacing(**twins))
        shapes = [twin.shape for twin in tensors_in(twins[name] for name in outs)]
        keeps_shape = call.operator in corrections.FILL_ANY_SHAPE and shapes[0].numel() == call.outs[0].numel()
        return [call.outs[0].shape] if keeps_shape else shapes
    return None
