"""A custom operator does not do what its schema and its fake kernel have promised the compiler."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.relations import by_relations
from safetensorops._checking.rule import Followup, Rule
from safetensorops._checking.scanning import can_scan_on_host
from safetensorops._compat import custom_operators
from safetensorops._compat.custom_operators import results_of, true_schema
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import is_real, storage_of, version_of
from safetensorops._findings import context
from safetensorops._guards.compiled.compilations import COMPILATIONS, Compiled, Graph, around_graphs, before_first_call
from safetensorops._hooks.training import storage_key
from safetensorops._operators import dataflow
from safetensorops._operators.call import Call, tensors_in
from safetensorops._operators.schemas import Role, Schema

OPERATOR_DECLARATION = Rule(
    "operator-declaration",
    summary="A custom operator writes, aliases or returns something else than it has declared.",
    explanation="Autograd and the compiler believe an operator's schema and its fake kernel. If it writes an argument "
    "that is not marked, returns a view of one, or gives another size, strides or dtype than its fake kernel, compiled "
    "code drops or reorders the call, reuses memory that is still alive, or reads the result wrongly.",
    remedy="correct the declaration, or have the kernel work on a clone(); torch.library.opcheck tests both",
    needs=(COMPILATIONS,),
)

_MOST_BYTES = 64 << 20  # of one operand that the strict tier copies


class _Operand(NamedTuple):
    name: str
    tensor: Tensor
    version: int | None
    contents: Tensor | None


def _is_custom(schema: Schema) -> bool:
    return custom_operators.is_custom(schema.operator) and custom_operators.is_opaque(str(schema))


@OPERATOR_DECLARATION.before(EVERY_OPERATOR, overload_filter=_is_custom, cache_by_signature=True)
@by_relations(first_signatures=64)
def watch_call(call: Call, /) -> Followup | None:
    if not call.has_plain_integers or not all(is_real(each) and not each.is_nested for each in call.tensors()):
        return None
    overload = custom_operators.overload_of(call.operator, call.schema.overload)
    # Views share their version, so a write to one that is declared shows in the others.
    declared = set(map(storage_key, call.tensors(Role.MUTATED))) - {0}
    operands = [
        _Operand(
            name,
            tensor,
            *((None, None) if storage_key(tensor) in declared else (version_of(tensor), _bytes_of(tensor))),
        )
        for name in call.schema.operands
        for tensor in tensors_in([call[name]])
    ]
    promised = custom_operators.fake_results(overload, call.args, call.kwargs)
    return Followup(after=partial(_judge, overload, operands, promised))


def _bytes_of(tensor: Tensor) -> Tensor | None:
    """A kernel that writes through a pointer leaves the version as it was."""
    if not context.policies().strict or not can_scan_on_host(tensor) or tensor.is_quantized:
        return None
    if not 0 < tensor.numel() * tensor.element_size() <= _MOST_BYTES:
        return None
    with no_modes_no_grad():
        return tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8)


def _is_written(operand: _Operand) -> bool:
    if operand.version is not None and version_of(operand.tensor) != operand.version:
        return True
    if operand.contents is None or (contents := _bytes_of(operand.tensor)) is None:
        return False
    with no_modes_no_grad():
        return not torch.equal(contents, operand.contents)


def _judge(overload: Any, operands: list[_Operand], promised: list[tuple[int, Tensor]] | None, result: Any) -> None:
    results = results_of(overload, result)
    written = [*dict.fromkeys(each.name for each in operands if _is_written(each))]
    viewed = {
        position: operand.name
        for position, tensor in results
        if not custom_operators.may_return_alias(overload, position) and storage_of(tensor) is not None
        for operand in operands
        if storage_key(operand.tensor) == storage_key(tensor) and tensor.numel()
    }
    if written or viewed:
        deeds = [*(f"writes {name}" for name in written), *(f"returns a view of {name}" for name in {*viewed.values()})]
        schema = true_schema(overload, written, viewed)
        OPERATOR_DECLARATION.flag(f"{overload.name()} {' and '.join(deeds)}, so its schema should be `{schema}`")
    elif promised is not None and (fault := next(_differences(results, promised), None)):
        remedy = "make the fake kernel and the real one agree; torch.library.opcheck compares them"
        OPERATOR_DECLARATION.flag(f"{overload.name()} {fault}", remedy=remedy)


def _differences(results: list[tuple[int, Tensor]], promised: list[tuple[int, Tensor]]) -> Iterator[str]:
    if [position for position, _ in results] != [position for position, _ in promised]:
        return  # a kernel in C++ gives None for a result that is not needed, where a fake one gives an empty tensor
    for (position, real), (_, fake) in zip(results, promised, strict=True):
        if storage_of(real) is not None and fake.layout == torch.strided:
            for (name, got), wanted in zip(_metadata(real).items(), _metadata(fake).values(), strict=True):
                if got != wanted:
                    shown = (real.stride(), fake.stride()) if name == "strides" else (got, wanted)
                    yield f"gives result {position} the {name} {shown[0]}, but its fake kernel says {shown[1]}"


def _metadata(tensor: Tensor) -> dict[str, object]:
    used = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]
    return {"size": tuple(tensor.shape), "dtype": tensor.dtype, "strides": used}


@around_graphs(OPERATOR_DECLARATION)
def _find_dropped_calls(graph: Graph, compiled: Compiled) -> Compiled | None:
    """Such a call is never made, so its schema must be judged by itself."""
    for node in graph.module.graph.nodes:
        if (overload := custom_operators.dropped_operator(node.target)) is None:
            continue
        names = custom_operators.tensor_parameters(overload)
        fault = f"{overload.name()} returns nothing and declares no write, so the compiler has dropped the call"
        if names:
            fault += f"; if it writes {names[0]}, its schema should be `{true_schema(overload, names[:1], {})}`"
        remedy = "mark what it writes, or register it with torch.fx.node.has_side_effect"
        flag = partial(OPERATOR_DECLARATION.flag, fault, cause=dataflow.line_of(node), remedy=remedy)
        return before_first_call(OPERATOR_DECLARATION, compiled, flag)
    return None
