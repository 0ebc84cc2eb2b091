"""The fused observer of quantization-aware training, whose statistics are assumed to fit its input."""

from __future__ import annotations

from torch import Tensor

from safetensorops._checking.rule import PASS_UNCACHED, Rule, Verdict
from safetensorops._checking.scanning import can_scan_on_host, values_of
from safetensorops._guards.operators.contracts.clauses import condition

FAKE_QUANT_SHAPES = Rule(
    "fake-quant-shapes",
    summary="A fused fake quantizer has too few running statistics for the channels of its input.",
    explanation="The kernel sizes its running minimum and maximum on the first call, and from then on writes one "
    "entry for each channel without looking at their size again.",
    remedy="after changing the shape of a layer, prepare it for quantization again; give each weight its own quantizer",
)


@condition(FAKE_QUANT_SHAPES)
def check_statistics(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    ch_axis: int,
    per_row_fake_quant: bool,
) -> Verdict:
    if not per_row_fake_quant:
        needs = [(1, observer_on)]
    elif running_min.numel() and input.dim() > 1:
        needs = [(input.size(0) if ch_axis == 0 else 0, observer_on), (running_min.numel(), fake_quant_on)]
    else:
        return None  # the kernel sizes both itself while the minimum is empty
    unmet = [(size, switch) for size, switch in needs if size > min(running_min.numel(), running_max.numel())]
    if not unmet or not input.numel():
        return None
    if not (needed := [size for size, switch in unmet if _is_on(switch)]):
        return PASS_UNCACHED
    return (
        f"input {tuple(input.shape)} needs statistics of size {max(needed)}, "
        f"but running_min is {tuple(running_min.shape)} and running_max is {tuple(running_max.shape)}"
    )


def _is_on(switch: Tensor) -> bool:
    """A switch on a device cannot be read without waiting for it, and counts as off."""
    return can_scan_on_host(switch) and switch.shape in ((), (1,)) and values_of(switch) not in (0, [0])
