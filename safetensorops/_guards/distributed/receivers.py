"""One tensor is given to a collective as several receivers."""

from __future__ import annotations

from safetensorops._checking.guards import Operator
from safetensorops._checking.rule import PASS_UNCACHED, Rule
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.triggers import WRITTEN, may_overlap
from safetensorops._memory import sharing
from safetensorops._memory.sharing import Operand
from safetensorops._operators.call import Call

REPEATED_RECEIVER = Rule(
    "repeated-receiver",
    summary="Several of a collective's receivers are the same memory.",
    explanation="`[torch.empty(n)] * world_size` is one tensor many times over. Each rank's part overwrites the one "
    "before, so all the entries end up equal.",
    remedy="make a tensor for each rank: [torch.empty(n) for _ in range(world_size)]",
)

_GATHERS = "allgather_ allgather_coalesced_ allgather_into_tensor_coalesced_ alltoall_ gather_"


@REPEATED_RECEIVER.before(
    *(Operator(f"c10d::{name}") for name in _GATHERS.split()), when=may_overlap(WRITTEN), cache_by_signature=True
)
def check_receivers(call: Call, /) -> object:
    strided = [(position, tensor) for position, tensor in enumerate(call.writes) if storage_of(tensor) is not None]
    receivers = [Operand.of("receiver", position, tensor, is_written=True) for position, tensor in strided]
    for first, second in sharing.neighbours(receivers):
        if first.region.overlaps(second.region):
            REPEATED_RECEIVER.flag(f"`{first}` and `{second}` share memory, so one rank's part overwrites another's")
            return PASS_UNCACHED
    return None
