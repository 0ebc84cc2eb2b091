"""Values other than indices that a device's kernels assert. On the host torch checks them itself, and raises."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from safetensorops._checking.rule import Fault
from safetensorops._checking.scanning import DEVICE_VALUES, entry, first
from safetensorops._findings.interruptions import tolerating
from safetensorops._hooks.triggers import NEVER

_requires = partial(DEVICE_VALUES.requires, when=NEVER)


def _first_unless(holds: Callable[[Tensor], Tensor], name: str, values: Tensor, contract: str) -> str | None:
    """NaN satisfies no comparison, and so is found too."""
    stray = first(~holds(values)) if values.is_floating_point() else None
    return None if stray is None else f"{entry(name, values, stray)}, but {contract}"


def _improbable(name: str, values: Tensor) -> str | None:
    return _first_unless(lambda each: (each >= 0) & (each <= 1), name, values, "a probability lies between 0 and 1")


@_requires("aten::binary_cross_entropy", reads_values=("self", "target"))
def check_probabilities(input: Tensor, target: Tensor) -> Fault | str | None:
    if (fault := _improbable("input", input)) is not None:
        return Fault(fault, "pass logits to binary_cross_entropy_with_logits, or find where a NaN arose")
    return _improbable("target", target)


@_requires("aten::bernoulli.default", "aten::bernoulli.out", reads_values="self")
def check_chances(input: Tensor) -> str | None:
    return _improbable("input", input)


@_requires("aten::bernoulli_.Tensor", "aten::bernoulli.Tensor", reads_values="p")
def check_given_chances(p: Tensor) -> str | None:
    return _improbable("p", p) if isinstance(p, Tensor) else None


@_requires("aten::poisson", reads_values="self")
def check_rates(input: Tensor) -> str | None:
    return _first_unless(lambda each: each >= 0, "input", input, "a rate is 0 or more")


@_requires("aten::multinomial", reads_values="self", remedy="leave each row a finite logit, and find where a NaN arose")
def check_weights(input: Tensor) -> str | None:
    if input.dim() not in (1, 2) or not input.numel() or not input.is_floating_point():
        return None
    fault = _first_unless(lambda each: (each >= 0) & (each < torch.inf), "input", input, "weights are finite, from 0")
    if fault is None and (row := first(~(input > 0).any(-1))) is not None:
        return f"all weights of input{list(row) if row else ''} are 0"
    return fault


@_requires(
    "aten::masked_scatter",
    "aten::masked_scatter_",
    reads_values="mask",
    remedy="give the source an element for each that the mask selects",
)
def check_source_suffices(input: Tensor, mask: Tensor, source: Tensor) -> str | None:
    with tolerating(RuntimeError):  # torch is about to reject the shapes
        selected = int(torch.broadcast_tensors(mask, input)[0].count_nonzero())
        if selected > source.numel():
            return f"the mask selects {selected} elements, but the source has {source.numel()}"
    return None
