"""Which nodes of dynamo's graph write in place, and what they have read. The nodes' examples say which share memory."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetensorops._compat import tracing
from safetensorops._operators import corrections

Node = Any

_AUGMENTED = frozenset("iadd iand ifloordiv ilshift imod imul ior ipow irshift isub itruediv ixor".split())
_KEEP_PLACES = frozenset("and_ bfloat16 clone contiguous detach double float half mod or_ to truediv type_as".split())
_SELECTIVE = re.compile(r"index_|gather|scatter|masked_|take|put_")


class Touch(NamedTuple):
    """A node's use of some tensor's memory."""

    storage: int
    view: Tensor
    """A meta tensor with the example's geometry."""
    is_selective: bool
    """Whether indices pick the elements within that view."""


def name_of(node: Node) -> str:
    name: str = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


def line_of(node: Node) -> str | None:
    """The innermost line of the program that made the node, as "file:line"."""
    places = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(places[-1]) if places else None


def storage_of(node: Node) -> int | None:
    return tracing.example_storage(node.meta.get("example_value"))


def placeholders(module: Any) -> list[Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def targets_of(node: Node) -> list[Node]:
    """The nodes whose memory this one writes."""
    name, targets = name_of(node) if node.op.startswith("call") else "", node.kwargs.get("out")
    is_in_place = name.endswith("_") and not name.endswith("__") and not hasattr(operator, name)
    if node.args and (is_in_place or name == "setitem" or name in _AUGMENTED or node.kwargs.get("inplace") is True):
        targets = node.args[0]
    found = targets if isinstance(targets, (list, tuple)) else [targets]
    return [each for each in found if isinstance(each, torch.fx.Node) and storage_of(each) is not None]


def writes_of(node: Node) -> Iterator[Touch]:
    for target in targets_of(node):
        if (touch := _touch(target, _is_selective(node))) is not None:
            is_slice = name_of(node) == "setitem" and not touch.is_selective
            yield touch._replace(view=touch.view[_index_of(node)]) if is_slice else touch


def reads_behind(node: Node, storage: int) -> Iterator[tuple[Touch, bool]]:
    """The views of a storage from which a node's operands were computed, and whether element for element."""
    operands: list[Node] = []
    torch.fx.node.map_arg((node.args, node.kwargs), operands.append)
    for target in targets_of(node):
        operands.remove(target)
    pending, seen = [(each, True, False) for each in operands], set()
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        source, is_aligned, is_selective = entry
        if storage_of(source) != storage:
            is_aligned = is_aligned and _is_elementwise(source)
            pending += [(each, is_aligned, _is_selective(source)) for each in source.all_input_nodes]
        elif (touch := _touch(source, is_selective)) is not None:
            yield touch, is_aligned


def _touch(node: Node, is_selective: bool) -> Touch | None:
    view, storage = tracing.example_view(node.meta.get("example_value")), storage_of(node)
    return None if view is None or storage is None else Touch(storage, view, is_selective)


def _index_of(node: Node) -> Any:
    return torch.fx.node.map_arg(node.args[1], lambda each: tracing.hint_of(each.meta.get("example_value")))


def _is_selective(node: Node) -> bool:
    if name_of(node) in ("getitem", "setitem"):
        return not corrections.is_basic(_index_of(node))
    return node.op.startswith("call") and bool(_SELECTIVE.match(name_of(node)))


def _is_elementwise(node: Node) -> bool:
    name = name_of(node).removeprefix("_foreach_")
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and node.op.startswith("call") else None
    overloads = (getattr(packet, overload) for overload in getattr(packet, "overloads", list)())
    return name in _KEEP_PLACES or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def argument_name(placeholder: Node) -> str:
    """Roughly what the program calls it: dynamo's name for the local `x` is "L_x_"."""
    return re.sub(r"^[LG]_|_$", "", str(placeholder.target))


def fixed_offset(placeholder: Node) -> int | None:
    """The example's storage offset, unless the graph takes that as a symbol."""
    example = placeholder.meta.get("example_value")
    offset = example.storage_offset() if isinstance(example, Tensor) else None
    return offset if type(offset) is int else None


def is_done_before_write(read: Node, written: Node) -> bool:
    """Whether no node uses the memory of one placeholder after the first write to that of another."""
    read_storage, written_storage, has_written = storage_of(read), storage_of(written), False
    for node in read.graph.nodes:
        if has_written and any(storage_of(each) == read_storage for each in node.all_input_nodes):
            return False
        has_written = has_written or any(storage_of(each) == written_storage for each in targets_of(node))
    return has_written and read_storage is not None
