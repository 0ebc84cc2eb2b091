"""Two faults inside torch's C++ that only the 2.1.0 development builds of spring 2023 appear to have."""

from __future__ import annotations

import re
import threading
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.access import tensors_in
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat.switches import is_cpu_autocast_on, is_onednn_enabled, set_onednn_enabled
from safetensorops._compat.tensors import inside_functional, is_functional


def unaffected() -> str | None:
    # A build from source carries no date, so it gets the benefit of both workarounds.
    if re.match(r"2\.1\.0(a0|\.dev20230[3-6])", str(torch.__version__)):
        return None
    return "only the 2.1.0 development builds up to June 2023 have this fault"


FUNCTIONAL_RESIZE = Rule(
    "functional-resize",
    summary="resize_ under functionalization reads the sizes of a freed tensor.",
    explanation="The affected builds replace the tensor inside the functional wrapper and then read the old "
    "one (pytorch/pytorch#101064). The guard keeps it alive across the call.",
    remedy="use a released version of torch",
    unneeded=unaffected,
)

BF16_MATMUL = Rule(
    "bf16-matmul",
    summary="A bfloat16 matrix product on the CPU reads strides that no longer exist.",
    explanation="The affected builds hand oneDNN a reference to a dead array (pytorch/pytorch#104331). The "
    "guard runs these products with torch.backends.mkldnn switched off.",
    remedy="use a released version of torch",
    unneeded=unaffected,
)


@FUNCTIONAL_RESIZE.before("torch.Tensor.resize_", "torch.Tensor.resize_as_")
def hold_inner_tensor(tensor: Tensor, /, *_: Any, **__: Any) -> Followup | None:
    if not is_functional(tensor):
        return None
    held = [inside_functional(tensor)]
    return Followup(after=lambda _: held.clear(), failed=lambda _: held.clear())


class _OneDnnPause:
    """The switch is global, so the last product to end is the one to restore it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._products = 0
        self._was_enabled = True

    def begin(self) -> None:
        with self._lock:
            if self._products == 0:
                self._was_enabled = is_onednn_enabled()
                set_onednn_enabled(False)
            self._products += 1

    def end(self, _: object) -> None:
        with self._lock:
            self._products -= 1
            if self._products == 0:
                set_onednn_enabled(self._was_enabled)


_pause = _OneDnnPause()
_PRODUCTS = "matmul mm bmm mv dot addmm addbmm baddbmm addmv".split()


@BF16_MATMUL.before(
    *(f"torch.{name}" for name in (*_PRODUCTS, "einsum", "tensordot", "nn.functional.linear", "linalg.matmul")),
    *(f"torch.Tensor.{name}" for name in (*_PRODUCTS, "__matmul__", "addmm_", "addbmm_", "baddbmm_", "addmv_")),
)
def avoid_onednn(*args: Any, **kwargs: Any) -> Followup | None:
    operands = [tensor for tensor in tensors_in([*args, *kwargs.values()]) if tensor.is_cpu]
    if not operands or not (is_cpu_autocast_on() or any(t.dtype is torch.bfloat16 for t in operands)):
        return None
    _pause.begin()
    return Followup(after=_pause.end, failed=_pause.end)
