"""Ranks disagree on the length or the dtype of what passes between them.

The first rank to reach a call leaves its view in the group's store, and each later one compares its own with that.
Nobody waits for anybody, so a peer without the guards costs nothing.
"""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops._checking.guards import Operator
from safetensorops._checking.rule import Rule, Tracker
from safetensorops._findings.interruptions import tolerating
from safetensorops._operators import collectives, works
from safetensorops._operators.call import Call, tensors_in

_MOST_KEYS = 1024  # a peer that lags further behind than this is not compared with
_BYTES = ("torch.uint8", "torch.int8")
_MESSAGES = ("c10d::send", "c10d::recv_", "c10d::recv_any_source_")
_SHARED_OPERAND = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_"), "tensors"),
    **dict.fromkeys(("allgather_", "gather_", "reduce_scatter_"), "input_tensors"),
    **dict.fromkeys(("_allgather_base_", "_reduce_scatter_base_"), "input_tensor"),
    "scatter_": "output_tensors",
}
"""The argument that must be alike on all ranks."""


class _View(NamedTuple):
    rank: int
    dtype: str
    nbytes: int
    has_room_to_spare: bool = False
    """A message may be shorter than its receiver."""

    def __str__(self) -> str:
        return f"rank {self.rank} has {self.nbytes:,} bytes of {self.dtype}"


@dataclass
class _Calls:
    """What a group has done. Gloo numbers its calls, but counts messages too, which only two ranks know of."""

    messages: Counter[tuple[int, int, int]] = field(default_factory=Counter)
    """By sender, receiver and tag."""
    is_in_step: bool = True
    keys: deque[tuple[Any, str]] = field(default_factory=deque)
    """Those that this rank has put in a store."""


_groups: dict[str, _Calls] = {}


def _lose_count(*_: object) -> None:
    for calls in _groups.values():
        calls.is_in_step = False


COUNTING = Tracker("calls of groups", on_switch=_lose_count)
COUNTING.before(*map(Operator, works.FUNCTIONAL_MESSAGES), raw_args=True)(_lose_count)

RANKS_DISAGREE = Rule(
    "ranks-disagree",
    summary="Ranks give one collective or message tensors of different lengths or dtypes.",
    explanation="Gloo moves bytes. A longer message aborts its receiver, a shorter one leaves garbage, and floats that "
    "arrive in an integer tensor are taken for integers. Comparing costs each call a round trip to the group's store, "
    "so this is a strict rule.",
    remedy="send the size first and allocate to it, or pad to a size that all ranks know",
    strict=True,
    needs=(COUNTING,),
    unsupported=collectives.why_no_group_stores,
)


@COUNTING.before(works.GROUP_BEGINS)
def note_new_group(group_name: str, *_: Any, **__: Any) -> None:
    _groups[group_name] = _Calls()


@COUNTING.before(*works.GROUP_ENDS)
def note_end_of_groups(group_name: str | None = None) -> None:
    """Another group may take the name, and with it the keys."""
    for name in [each for each in _groups if group_name in (None, each)]:
        _delete_keys(_groups.pop(name), keep=0)


@COUNTING.before(*map(Operator, _MESSAGES))
def count_message(call: Call, /) -> None:
    group = collectives.group_of(call.arguments)
    if collectives.name_of(group) is None:  # a Backend does not say whose it is
        _lose_count()
    elif (calls := _calls_of(group, call)) is not None:
        calls.messages[_route_of(call, group.rank())] += 1


def _calls_of(group: Any, call: Call) -> _Calls | None:
    """None unless gloo carries the call, and none of the group's messages has gone unseen."""
    if (name := collectives.name_of(group)) is None or collectives.host_backend(group) != "gloo":
        return None
    calls = _groups.setdefault(name, _Calls(is_in_step=collectives.calls_so_far(group) == 0))
    calls.is_in_step &= all(each.is_cpu for each in call.tensors()) or call.operator not in _MESSAGES
    return calls if calls.is_in_step and all(each.is_cpu for each in call.tensors()) else None


def _route_of(call: Call, rank: int) -> tuple[int, int, int]:
    peer, tag = call.arguments.get("dst", call.arguments.get("src", -1)), call["tag"]
    return (rank, peer, tag) if call.operator == "c10d::send" else (peer, rank, tag)


@RANKS_DISAGREE.before(*map(Operator, collectives.OPERATORS))
def compare_with_peers(call: Call, /) -> None:
    group = collectives.group_of(call.arguments)
    if (calls := _calls_of(group, call)) is None or group.size() == 1:
        return
    for name, own in _views(call, group, calls):
        key = f"safetensorops/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/{name}"
        with tolerating(RuntimeError):  # the store has gone
            store = group.get_group_store()
            first = _parsed(store.compare_set(key, "", " ".join(map(str, own))).decode())
            if first.rank == own.rank:
                calls.keys.append((store, key))
                _delete_keys(calls, keep=_MOST_KEYS)
            elif not _agree(first, own):
                break
    else:
        return
    RANKS_DISAGREE.report(f"{own}, but {first}")


def _views(call: Call, group: Any, calls: _Calls) -> Iterator[tuple[str, _View]]:
    """Each with a name that is the same on the ranks that must agree on it."""
    rank, name = group.rank(), call.operator.removeprefix("c10d::")
    number = collectives.calls_so_far(group) - calls.messages.total()
    if call.operator in _MESSAGES:
        route = _route_of(call, rank)
        if (
            route[0] >= 0 and not calls.messages[-1, route[1], route[2]]
        ):  # a receiver for any source may have taken some
            yield from _view_of(f"{route}/{calls.messages[route]}", rank, call["tensors"], is_receiver=name != "send")
    elif name in _SHARED_OPERAND:
        yield from _view_of(f"{name}/{number}", rank, call[_SHARED_OPERAND[name]])
    elif name == "alltoall_base_":
        for side, pair in (("input", "{own}>{peer}"), ("output", "{peer}>{own}")):
            tensor, splits = call[side], call[f"{side}_split_sizes"]
            shares = splits or [1] * group.size()
            for peer, share in enumerate(shares):
                nbytes = tensor.numel() * tensor.element_size() * share // max(sum(shares), 1)
                yield f"{name}/{number}/{pair.format(own=rank, peer=peer)}", _View(rank, str(tensor.dtype), nbytes)


def _view_of(name: str, rank: int, operand: Any, *, is_receiver: bool = False) -> Iterator[tuple[str, _View]]:
    tensors: list[Tensor] = tensors_in([operand])
    if tensors and not any(each.is_sparse for each in tensors):
        nbytes = sum(each.numel() * each.element_size() for each in tensors)
        yield name, _View(rank, str(tensors[0].dtype), nbytes, is_receiver)


def _parsed(text: str) -> _View:
    rank, dtype, nbytes, has_room = text.split()
    return _View(int(rank), dtype, int(nbytes), has_room == "True")


def _agree(one: _View, other: _View) -> bool:
    larger = max(one, other, key=lambda view: view.nbytes)
    is_empty = not (one.nbytes and other.nbytes)
    is_same_type = one.dtype == other.dtype or one.dtype in _BYTES or other.dtype in _BYTES or is_empty
    return is_same_type and (one.nbytes == other.nbytes or larger.has_room_to_spare)


def _delete_keys(calls: _Calls, *, keep: int) -> None:
    while len(calls.keys) > keep:
        store, key = calls.keys.popleft()
        with tolerating(RuntimeError):
            store.delete_key(key)
            continue
        calls.keys.clear()  # the store has gone
