"""`.data =` changes a parameter's shape while autograd still has the old one on record."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking import causes
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.triggers import held, other_shape
from safetensorops._memory import entry_points

STALE_GRADIENT_SHAPE = Rule(
    "stale-gradient-shape",
    summary="A gradient is summed down to the shape that its parameter had before `.data =`.",
    explanation="As long as any graph that used a parameter is alive, such as last step's loss, autograd "
    "remembers the parameter's shape. If `.data =` has since grown it along an axis of length 1, each new "
    "gradient is taken for a broadcast one and summed to the old shape.",
    remedy="drop every old loss and output before changing the shape, or make a new Parameter",
)

_CAUSE = "safetensorops.reshaped_at"


@STALE_GRADIENT_SHAPE.before(
    entry_points.SET_DATA, when=held("tensor") & other_shape("tensor", "value"), runs_on_fallback=True
)
def watch_accumulator(tensor: Tensor, value: Any, /) -> None:
    if not (tensor.requires_grad and tensor.is_leaf and isinstance(value, Tensor)):
        return
    # An empty placeholder may stand between two shapes of which one broadcasts to the other.
    if (
        storage_of(tensor) is None
        or value.is_nested
        or not (tensor.numel() == 0 or _is_summed(tensor.shape, value.shape))
    ):
        return
    accumulator = autograd.accumulator_of(tensor)
    if _CAUSE not in accumulator.metadata:
        accumulator.register_prehook(STALE_GRADIENT_SHAPE.as_callback(_check_incoming))
    accumulator.metadata[_CAUSE] = causes.here()


def _check_incoming(gradients: tuple[Tensor | None, ...]) -> None:
    accumulator = autograd.current_node()
    _check(gradients[0], accumulator.variable, accumulator.metadata[_CAUSE])


@STALE_GRADIENT_SHAPE.after(autograd.RUN_BACKWARD, when=held("inputs", owners=0))
def check_returned_gradients(
    gradients: Any,
    engine: Any,
    /,
    tensors: Any,
    grad_tensors: Any,
    keep_graph: Any,
    create_graph: Any,
    inputs: Any = (),
    *_: Any,
    **__: Any,
) -> None:
    """torch.autograd.grad hands its results over without running the accumulators."""
    for gradient, tensor in zip(gradients or (), inputs, strict=False):
        if isinstance(tensor, Tensor) and storage_of(gradient) is not None and gradient.shape != tensor.shape:
            _check(gradient, tensor, None)


def _check(gradient: Tensor | None, parameter: Tensor, cause: str | None) -> None:
    if gradient is not None and _is_summed(gradient.shape, parameter.shape):
        STALE_GRADIENT_SHAPE.report(
            f"a parameter of size {tuple(parameter.shape)} got a gradient of its former size {tuple(gradient.shape)}",
            cause=cause,
        )


def _is_summed(recorded: tuple[int, ...], actual: tuple[int, ...]) -> bool:
    """Whether autograd would sum a gradient of the actual shape to the recorded one, rather than raise."""
    if recorded == actual or len(recorded) > len(actual) or 0 in actual:
        return False
    return all(old in (1, new) for old, new in zip(reversed(recorded), reversed(actual), strict=False))
