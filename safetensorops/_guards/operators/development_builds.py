"""Two faults inside torch's C++ that only the 2.1.0 development builds of spring 2023 appear to have."""

from __future__ import annotations

import re
import threading
from functools import partial

import torch
from torch import Tensor

from safetensorops import _hooks
from safetensorops._checking.guards import aten
from safetensorops._checking.rule import Rule
from safetensorops._compat.switches import is_cpu_autocast_on, is_onednn_enabled, set_onednn_enabled
from safetensorops._compat.tensors import inside_functional, is_functional
from safetensorops._operators.call import Call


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


@FUNCTIONAL_RESIZE.before(*aten("resize_ resize_as_"))
def hold_inner_tensor(input: Tensor) -> None:
    if is_functional(input) and not FUNCTIONAL_RESIZE.goes_unrepaired("the kernel will read the tensor that it frees"):
        _hooks.on_call_exit([inside_functional(input)].clear)


class _OneDnnPause:
    """The switch is global, so the last product to end is the one to restore it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may multiply too
        self._products: set[Call] = set()
        self._was_enabled = False

    def begin(self, product: Call) -> None:
        with self._lock:
            self._products.add(product)
            if is_onednn_enabled():
                self._was_enabled = True
                set_onednn_enabled(False)

    def end(self, product: Call) -> None:
        """Harmless to repeat, and after a `begin` that was cut short."""
        with self._lock:
            self._products.discard(product)
            if self._was_enabled and not self._products:
                set_onednn_enabled(True)
                self._was_enabled = False


_pause = _OneDnnPause()


@BF16_MATMUL.before(
    *aten("matmul linalg_matmul mm bmm mv dot einsum tensordot linear"),
    *aten("addmm addmm_ addbmm addbmm_ baddbmm baddbmm_ addmv addmv_"),
)
def avoid_onednn(call: Call, /) -> None:
    is_affected = (each.is_cpu and (each.dtype is torch.bfloat16 or is_cpu_autocast_on()) for each in call.tensors())
    if not any(is_affected) or BF16_MATMUL.goes_unrepaired("oneDNN may be handed strides that no longer exist"):
        return
    if _hooks.on_call_exit(partial(_pause.end, call)):
        _pause.begin(call)
