"""Fused optimizers walk their tensors as flat arrays, and do not tell autograd that they have written."""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor

from safetensorops._checking.guards import Operator
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd
from safetensorops._compat.tensors import is_dense, storage_of
from safetensorops._guards.autograd.needed_values import Moment, check_at_use
from safetensorops._hooks.triggers import held, nonempty, watched
from safetensorops._memory.geometry import Geometry
from safetensorops._memory.watchlist import Watchlist

_FUSED = [f"aten::_fused_{name}_" for name in ("adam", "adamw", "sgd", "adagrad")]

FUSED_LAYOUT = Rule(
    "fused-layout",
    summary="A fused optimizer is given a parameter, gradient and state that differ in shape or strides.",
    explanation="The fused kernels pair elements by their place in memory. After a parameter has grown, or the "
    "model has switched to channels_last in mid-training, they overrun the state or update each weight with "
    "another's moments.",
    remedy="rebuild the optimizer after changing shapes or memory format, or convert its state likewise",
)

EARLY_FUSED_STEP = Rule(
    "early-fused-step",
    summary="Backward uses parameters that a fused optimizer has updated since forward.",
    explanation="An ordinary optimizer step makes such a backward raise. A fused one bumps no version, so the "
    "gradient is computed from the new weights without a word. This rule bumps the versions of parameters "
    "that a graph may still hold.",
    remedy="call backward before optimizer.step(), or run forward again after it",
    unsupported=autograd.why_no_version_bumps,
)


# fused-layout


@FUSED_LAYOUT.requires(*_FUSED)
def same_layouts(
    self: list[Tensor],
    grads: list[Tensor],
    exp_avgs: Any = (),
    exp_avg_sqs: Any = (),
    max_exp_avg_sqs: Any = (),
    momentum_buffer_list: Any = (),
    state_sums: Any = (),
) -> str | None:
    walked_in_step = {
        "gradient": grads,
        "exp_avg": exp_avgs,
        "exp_avg_sq": exp_avg_sqs,
        "max_exp_avg_sq": max_exp_avg_sqs,
        "momentum_buffer": momentum_buffer_list,
        "sum": state_sums,
    }
    for name, tensors in walked_in_step.items():
        for parameter, other in zip(self, tensors, strict=False):
            if parameter is not None and other is not None and not _pair_up(parameter, other):
                return (
                    f"a parameter of size {tuple(parameter.shape)} and stride {parameter.stride()} cannot be walked "
                    f"in step with its {name}, of size {tuple(other.shape)} and stride {other.stride()}"
                )
    return None


def _pair_up(left: Tensor, right: Tensor) -> bool:
    if left.numel() != right.numel():
        return False
    if left.is_contiguous() and right.is_contiguous():
        return True
    a, b = Geometry.of(left), Geometry.of(right)
    same_order = all(size == 1 or x == y for size, x, y in zip(a.sizes, a.strides, b.strides, strict=False))
    return a.sizes == b.sizes and same_order and is_dense(left)


# early-fused-step


_stepped: Watchlist[Moment] = Watchlist()  # by storage, because a graph often saves a view of a weight

# A parameter is owned by its Python object and its accumulator. A third owner may be a graph that has saved it.
_MAY_BE_SAVED = held("self", owners=2)


@EARLY_FUSED_STEP.after(*map(Operator, _FUSED), when=_MAY_BE_SAVED)
def note_step(self: list[Tensor]) -> None:
    if not self or storage_of(self[0]) is None:
        return
    if EARLY_FUSED_STEP.refuses():
        autograd.bump_versions(list(self))
    if not autograd.why_no_saved_tensors():
        step = Moment.now()
        for parameter in self:
            _stepped.put(parameter.untyped_storage(), step)


@EARLY_FUSED_STEP.after(*map(Operator, _FUSED), when=watched(_stepped.addresses, "self") & ~_MAY_BE_SAVED)
def forget_steps(self: list[Tensor]) -> None:
    """No graph from before an earlier step is left."""
    for storage in map(storage_of, self):
        if storage is not None:
            _stepped.discard(storage)


@EARLY_FUSED_STEP.failed(autograd.RUN_BACKWARD, when=nonempty(_stepped.addresses))
def explain_version_error(error: BaseException, _: Any, tensors: Any, /, *__: Any, **___: Any) -> None:
    if autograd.is_version_error(error):
        for node in autograd.nodes_behind(tensors):
            _report(threading.current_thread(), node, detail=f" ({error})")


@EARLY_FUSED_STEP.before(autograd.RUN_BACKWARD, when=nonempty(_stepped.addresses))
def watch_backward(_: Any, tensors: Any, *__: Any, **___: Any) -> None:
    """Where no version may be bumped, the graph is searched for what torch would have objected to."""
    if not EARLY_FUSED_STEP.refuses():
        latest = max((step.sequence_number for _, step in _stepped.items()), default=0)
        older = (node for node in autograd.nodes_behind(tensors) if autograd.sequence_number(node) < latest)
        check_at_use(EARLY_FUSED_STEP, older, _report)


def _report(caller: threading.Thread, node: autograd.Node, detail: str = "") -> None:
    for tensor in autograd.saved_by(node):
        storage = storage_of(tensor)
        step = None if storage is None else _stepped.get(storage)
        if step is not None and step.follows(node, caller) and step.surely_follows(node):
            name, size = node.name(), tuple(tensor.shape)
            message = f"{name} needs a weight of size {size} that a fused step has since updated{detail}"
            EARLY_FUSED_STEP.report(message, cause=step.place)
