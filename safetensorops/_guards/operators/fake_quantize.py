"""The fused observer of quantization-aware training, whose statistics are assumed to fit its input."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.integers import as_integer
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan, values_of
from safetensorops._compat import kernels
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.positional import count_differs, is_empty, outside

FAKE_QUANT_SHAPES = Rule(
    "fake-quant-shapes",
    summary="A fused fake quantizer has too few running statistics for the channels of its input.",
    explanation="The kernel sizes its running minimum and maximum on the first call, and from then on writes one "
    "entry for each channel without looking at their size again.",
    remedy="after changing the shape of a layer, prepare it for quantization again; give each weight its own quantizer",
)

_INPUT, _MINIMUM, _MAXIMUM = (0, "input"), (3, "running_min"), (4, "running_max")
_NAMES_AN_AXIS = outside(10, "ch_axis", -1, -1)  # per-tensor quantizers pass -1
_MISFIT = count_differs(_MINIMUM, _INPUT, 0) | count_differs(_MAXIMUM, _INPUT, 0)


@FAKE_QUANT_SHAPES.before(
    *kernels.FUSED_FAKE_QUANTIZE, when=is_empty(*_MINIMUM) | is_empty(*_MAXIMUM) | (_NAMES_AN_AXIS & _MISFIT)
)
def check_statistics(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Any,
    zero_point: Any,
    averaging_const: Any,
    quant_min: Any,
    quant_max: Any,
    ch_axis: Any,
    per_row_fake_quant: Any = False,
    symmetric_quant: Any = False,
) -> None:
    if any(storage_of(each) is None for each in (input, running_min, running_max)) or not input.numel():
        return
    needed = 0
    if not per_row_fake_quant:
        needed = int(_is_on(observer_on))
    elif running_min.numel() and input.dim() > 1:  # the kernel sizes both itself while the minimum is empty
        observed = input.size(0) if as_integer(ch_axis) == 0 and _is_on(observer_on) else 0
        needed = max(observed, running_min.numel() if _is_on(fake_quant_on) else 0)
    if min(running_min.numel(), running_max.numel()) < needed:
        FAKE_QUANT_SHAPES.report(
            f"input {tuple(input.shape)} needs statistics of size {needed}, "
            f"but running_min is {tuple(running_min.shape)} and running_max is {tuple(running_max.shape)}"
        )


def _is_on(switch: Tensor) -> bool:
    """A switch on a device cannot be read without waiting for it, and counts as off."""
    return can_scan(switch) and switch.is_cpu and switch.shape in ((), (1,)) and values_of(switch) not in (0, [0])
