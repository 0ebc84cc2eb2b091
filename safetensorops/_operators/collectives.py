"""The arguments of collectives, made to look alike on every route.

The methods of ProcessGroup and Backend take a tensor where their operator takes a list of one, and an object of
options where it takes arguments. Through `torch.ops`, groups and reductions arrive boxed.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from safetensorops._compat import private
from safetensorops._findings.interruptions import tolerating

C10D = "torch._C._distributed_c10d"


class Method(NamedTuple):
    """Under the names of its operator's parameters."""

    operator: str
    operands: dict[str, int]
    """With the number of lists round the tensors of each."""
    positional: tuple[str, ...] = ()
    """What may follow them in place of the options."""


def _lists(outputs: int, inputs: int) -> dict[str, int]:
    return {"output_tensors": outputs, "input_tensors": inputs}


_IN_PLACE, _SINGLE, _COALESCED = {"tensors": 1}, {"output_tensor": 0, "input_tensor": 0}, {"outputs": 1, "inputs": 1}
_SPLITS = ("output_split_sizes", "input_split_sizes")

METHODS = {
    name: method
    for names, method in {
        "broadcast": Method("broadcast_", _IN_PLACE, ("root_rank",)),
        "allreduce": Method("allreduce_", _IN_PLACE, ("reduce_op",)),
        "allreduce_coalesced": Method("allreduce_coalesced_", _IN_PLACE),
        "reduce": Method("reduce_", _IN_PLACE, ("root_rank", "reduce_op")),
        "allgather": Method("allgather_", _lists(2, 1)),
        "_allgather_base all_gather_single": Method("_allgather_base_", _SINGLE),
        "allgather_coalesced": Method("allgather_coalesced_", {"output_lists": 2, "input_list": 1}),
        "allgather_into_tensor_coalesced all_gather_single_coalesced": Method(
            "allgather_into_tensor_coalesced_", _COALESCED
        ),
        "gather": Method("gather_", _lists(2, 1), ("root_rank",)),
        "scatter": Method("scatter_", _lists(1, 2), ("root_rank",)),
        "reduce_scatter": Method("reduce_scatter_", _lists(1, 2), ("reduce_op",)),
        "_reduce_scatter_base reduce_scatter_single": Method("_reduce_scatter_base_", _SINGLE),
        "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced": Method(
            "reduce_scatter_tensor_coalesced_", _COALESCED
        ),
        "alltoall": Method("alltoall_", _lists(1, 1)),
        "alltoall_base all_to_all_single": Method("alltoall_base_", {"output": 0, "input": 0}, _SPLITS),
        "send": Method("send", _IN_PLACE, ("dst", "tag")),
        "recv": Method("recv_", _IN_PLACE, ("src", "tag")),
        "recv_anysource": Method("recv_any_source_", _IN_PLACE, ("tag",)),
    }.items()
    for name in names.split()
}
OPERATORS = {f"c10d::{method.operator}": method for method in METHODS.values()}

KEYWORDS = {
    "tensors": ("tensor",),
    "output_tensors": ("output_tensor", "output"),
    "input_tensors": ("input_tensor", "input"),
    "output_tensor": ("output", "outputTensor"),
    "input_tensor": ("input", "inputTensor"),
    "output": ("output_tensor",),
    "input": ("input_tensor",),
    "root_rank": ("root",),
    "reduce_op": ("op",),
    "dst": ("dstRank",),
    "src": ("srcRank",),
}
"""What else the methods call a parameter."""

_OPTIONS = {
    "root_rank": ("rootRank", 0),
    "root_tensor": ("rootTensor", 0),
    "reduce_op": ("reduceOp", 0),
    "async_op": ("asyncOp", True),
    "timeout": ("timeout", -1),
}
"""Each parameter's field in the options, and its default."""


def schema_of(operator: str, parameters: Iterable[str]) -> str:
    """That of the methods of an operator which has these parameters."""
    _, operands, positional = OPERATORS[operator]
    others = [name for name in parameters if name not in ("process_group", *operands, *positional)]
    optional = [name if name == "*" else f"t? {name}=None" for name in (*positional, *["*"] * bool(others), *others)]
    return f"{operator}({', '.join(['t process_group', *(f'Any {name}' for name in operands), *optional])}) -> t"


def translate_method_call(operator: str, arguments: dict[str, Any], given: Iterable[Any]) -> None:
    """Give a method's arguments the form that its operator will see. `given` are all that the caller passed."""
    for name, depth in OPERATORS[operator].operands.items():
        for _ in range(_lists_missing(arguments[name], depth)):
            arguments[name] = [arguments[name]]
    options = timeout = None
    for value in given:
        if isinstance(value, timedelta):
            timeout = value
        elif type(value).__name__.endswith("Options"):
            options = value
    for name in arguments.keys() & _OPTIONS:
        field, default = _OPTIONS[name]
        value = getattr(options, field, timeout if name == "timeout" else arguments[name])
        if isinstance(value, timedelta):
            value = value // timedelta(milliseconds=1)
        arguments[name] = default if value is None else value


def unbox(arguments: dict[str, Any]) -> None:
    """Leave a ProcessGroup or a Backend, and a ReduceOp, under their names."""
    arguments["process_group"] = group_of(arguments) or arguments["process_group"]
    reduction, kind = arguments.get("reduce_op"), private.find(f"{C10D}.ReduceOp")
    if isinstance(reduction, torch.ScriptObject) and hasattr(reduction, "op"):
        reduction = reduction.op()
    if isinstance(reduction, (int, kind.RedOpType)):
        with tolerating(RuntimeError):  # a sum with a factor cannot be made without the factor
            arguments["reduce_op"] = kind(kind.RedOpType(int(reduction)))


def _lists_missing(value: Any, depth: int) -> int:
    while isinstance(value, (list, tuple)) and value:
        value, depth = value[0], depth - 1
    return depth if isinstance(value, torch.Tensor) else 0


def as_the_method_took(operator: str, name: str, given: Any, value: Any) -> Any:
    """Another value for an argument, without the lists that were put round the one that was given."""
    for _ in range(_lists_missing(given, OPERATORS[operator].operands.get(name, 0))):
        (value,) = value
    return value


def group_of(arguments: Mapping[str, Any]) -> Any:
    """For an operator of c10d or a functional collective. None if torch will reject it, or cannot unbox it."""
    group = arguments.get("process_group", arguments.get("group_name"))
    with tolerating(RuntimeError, ValueError):
        if isinstance(group, str):
            group = private.optional(f"{C10D}._resolve_process_group", lambda name: None)(group)
        elif isinstance(group, torch.ScriptObject):
            group = private.optional(f"{C10D}.ProcessGroup.unbox", lambda boxed: None)(group)
        return group if hasattr(group, "rank") else None
    return None


def host_backend(group: Any) -> str | None:
    """The name of what would carry this group's host tensors, such as "gloo"."""
    with tolerating(RuntimeError):  # there is none
        backend = group._get_backend(torch.device("cpu")) if hasattr(group, "_get_backend") else group
        if type(backend).__name__ == "FakeProcessGroup":  # which has no name() in torch 2.6
            return "fake"
        return None if backend is None else str(backend.name())
    return None


def name_of(group: Any) -> str | None:
    """None for a Backend, and for a group that torch.distributed has not made."""
    with tolerating(RuntimeError, AttributeError):
        return str(group.group_name)
    return None


def why_no_group_stores() -> str | None:
    has_stores = hasattr(private.find(f"{C10D}.ProcessGroup"), "get_group_store")
    return None if has_stores else "this torch does not show a group's store"


def calls_so_far(group: Any) -> int:
    """How many collectives and messages the host's backend has begun, also for callers in C++."""
    return int(group._get_backend(torch.device("cpu"))._get_sequence_number_for_group())


def receives_broadcast(arguments: Mapping[str, Any]) -> bool:
    group = group_of(arguments)
    return _has_peers(group) and bool(group.rank() != arguments.get("root_rank", arguments.get("src")))


def receiving_in_batch(arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    return [tensor for kind, tensor in zip(arguments["op_list"], arguments["tensors"], strict=False) if kind == "irecv"]


def stores_reduction(arguments: Mapping[str, Any]) -> bool:
    """A lone rank has nothing to add, but it does divide for a mean."""
    group = group_of(arguments)
    if _has_peers(group):
        return True
    reduction = arguments["reduce_op"]
    is_mean = reduction == ("avg" if isinstance(reduction, str) else private.find(f"{C10D}.ReduceOp.AVG"))
    return bool(is_mean) and host_backend(group) == "gloo"


def _has_peers(group: Any) -> bool:
    """Those of the fake process group send nothing."""
    return group is not None and group.size() > 1 and host_backend(group) != "fake"
