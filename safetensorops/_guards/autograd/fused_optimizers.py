"""Fused optimizers walk their tensors as flat arrays, and do not tell autograd that they have written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from safetensorops._checking import causes
from safetensorops._checking.access import tensors_in
from safetensorops._checking.geometry import Geometry
from safetensorops._checking.rule import Followup, Rule
from safetensorops._checking.watchlist import Watchlist
from safetensorops._compat import autograd
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.triggers import held, nonempty, other_layout

_ADAM = ("torch._fused_adam_", "torch._fused_adamw_")
_SGD, _ADAGRAD = "torch._fused_sgd_", "torch._fused_adagrad_"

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
    unsupported=autograd.without_version_bumps,
)


# fused-layout

_FIRST_TWO_DIFFER = other_layout(1, "grads") | other_layout(2)


@FUSED_LAYOUT.before(*_ADAM, when=_FIRST_TWO_DIFFER | other_layout(3) | other_layout(4))
def check_adam(
    self: Any, grads: Any, exp_avgs: Any, exp_avg_sqs: Any, max_exp_avg_sqs: Any, *_: Any, **__: Any
) -> None:
    _check(self, gradient=grads, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs, max_exp_avg_sq=max_exp_avg_sqs)


@FUSED_LAYOUT.before(_SGD, when=_FIRST_TWO_DIFFER)
def check_sgd(self: Any, grads: Any, momentum_buffer_list: Any, **_: Any) -> None:
    _check(self, gradient=grads, momentum_buffer=momentum_buffer_list)


@FUSED_LAYOUT.before(_ADAGRAD, when=_FIRST_TWO_DIFFER)
def check_adagrad(self: Any, grads: Any, state_sums: Any, *_: Any, **__: Any) -> None:
    _check(self, gradient=grads, sum=state_sums)


def _check(parameters: Any, **companions: Any) -> None:
    for role, tensors in companions.items():
        for parameter, companion in zip(tensors_in([parameters]), tensors_in([tensors]), strict=False):
            if (
                storage_of(parameter) is not None
                and storage_of(companion) is not None
                and not _pair_up(parameter, companion)
            ):
                FUSED_LAYOUT.report(
                    f"a parameter of size {tuple(parameter.shape)} and stride {parameter.stride()} cannot be walked "
                    f"in step with its {role}, of size {tuple(companion.shape)} and stride {companion.stride()}"
                )
                return


def _pair_up(left: Tensor, right: Tensor) -> bool:
    if left.numel() != right.numel():
        return False
    if left.is_contiguous() and right.is_contiguous():
        return True
    a, b = Geometry.of(left), Geometry.of(right)
    same_order = all(size == 1 or x == y for size, x, y in zip(a.sizes, a.strides, b.strides, strict=False))
    return a.sizes == b.sizes and same_order and a.gapless_end - a.offset == left.numel()


# early-fused-step


@dataclass
class _Step:
    time: int = 0
    place: str | None = None


_stepped: Watchlist[_Step] = Watchlist()  # by storage, because a graph often saves a view of a weight
_latest = _Step()


# A parameter is owned by its Python object and its accumulator. A third owner may be a graph that has saved it.
@EARLY_FUSED_STEP.after(*_ADAM, _SGD, _ADAGRAD, when=held(0, owners=2))
def note_step(_: None, parameters: Any, /, *__: Any, **___: Any) -> None:
    stepped = tensors_in([parameters])
    if EARLY_FUSED_STEP.refuses():
        autograd.bump_versions(stepped)
    if not stepped or storage_of(stepped[0]) is None or autograd.without_saved_tensors():
        return
    _latest.time, _latest.place = autograd.clock(), causes.here()
    for parameter in stepped:
        storage = parameter.untyped_storage()
        if (step := _stepped.get(storage)) is None:
            _stepped.put(storage, step := _Step())
        step.time, step.place = _latest.time, _latest.place


@EARLY_FUSED_STEP.failed(autograd.RUN_BACKWARD, when=nonempty(_stepped.addresses))
def explain_version_error(error: BaseException, _: Any, tensors: Any, /, *__: Any, **___: Any) -> None:
    if autograd.is_version_error(error):
        for node in autograd.nodes_behind(tensors):
            _object(node, detail=f" ({error})")


@EARLY_FUSED_STEP.before(autograd.RUN_BACKWARD, when=nonempty(_stepped.addresses))
def check_old_loss(_: Any, tensors: Any, *__: Any, **___: Any) -> Followup | None:
    """Where no version may be bumped, the graph is walked, but only from a loss older than the step."""
    if EARLY_FUSED_STEP.refuses() or all(autograd.birth(root) >= _latest.time for root in autograd.roots(tensors)):
        return None
    nodes = [node for node in autograd.nodes_behind(tensors) if any(_outdated(node))]
    remove_hooks = autograd.before_nodes(nodes, EARLY_FUSED_STEP.deferred(_object))
    return Followup(after=remove_hooks, failed=remove_hooks)


def _outdated(node: autograd.Node) -> Iterator[tuple[Tensor, _Step]]:
    for tensor in autograd.saved_by(node):
        storage = storage_of(tensor)
        step = None if storage is None else _stepped.get(storage)
        if step is not None and step.time > autograd.birth(node):
            yield tensor, step


def _object(node: autograd.Node, detail: str = "") -> None:
    for tensor, step in _outdated(node):
        EARLY_FUSED_STEP.report(
            f"{node.name()} needs a weight of size {tuple(tensor.shape)} that a fused step has since updated{detail}",
            cause=step.place,
        )
