"""Torch's switches: those of a thread, which hide our own calls, and global ones, without their public warnings."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from safetensorops._compat import private

Switch = Callable[[], AbstractContextManager[None]]


class _Switches:
    """Throws switches, each a guard class or (getter, setter, value), and restores them."""

    def __init__(self, *switches: Any) -> None:
        self._switches = switches
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        try:
            for switch in self._switches:
                if isinstance(switch, tuple):
                    get, put, value = switch
                    self._undo.append(partial(put, get()))
                    put(value)
                elif hasattr(guard := switch(), "__enter__"):
                    self._undo.append(partial(guard.__exit__, None, None, None))
                    guard.__enter__()
                else:  # on old releases a guard acts for as long as it lives
                    self._undo.append([guard].clear)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            while self._undo:
                self._undo[-1]()
                self._undo.pop()
        finally:
            if self._undo:
                self.__exit__()


Switches: Callable[..., AbstractContextManager[None]] = _Switches
"""The hooks put the native type here, which no signal handler can cut short."""


def _together(*switches: Any) -> Switch:
    present = tuple(filter(None, switches))
    return lambda: Switches(*present)


_FUNCTIONS = private.optional("torch._C.DisableTorchFunction")
_DISPATCH = private.optional("torch._C._DisableTorchDispatch")
_TRANSFORMS = private.optional("torch._C._DisableFuncTorch")
_set_grad_enabled = private.needed("torch._C._set_grad_enabled")
_inference_mode = private.needed("torch._C._InferenceMode")
_excluding, _key_set = private.needed("torch._C.ExcludeDispatchKeyGuard"), private.needed("torch._C.DispatchKeySet")

torch_function_guard: Switch = _FUNCTIONS or _together()
"""For C, in which no signal handler runs."""

torch_function_disabled = _together(_FUNCTIONS)

no_modes = _together(_FUNCTIONS, _DISPATCH, _TRANSFORMS)
"""Run torch ops that no mode or transform may see. It needs no private API, so it can be used during an import."""

no_modes_no_grad = _together(_FUNCTIONS, _DISPATCH, _TRANSFORMS, (torch.is_grad_enabled, _set_grad_enabled, False))
"""Run torch ops that no mode, transform or autograd graph may see. Reading metadata needs none of this."""

no_modes_with_grad = _together(_FUNCTIONS, _DISPATCH, _TRANSFORMS, partial(_inference_mode, False))
"""The same, but with autograd on, whatever the program has chosen."""

no_version_bump = _together(lambda: _excluding(_key_set(private.find("torch._C.DispatchKey.ADInplaceOrView"))))
"""Run in-place ops that leave version counters as they are."""

is_onednn_enabled = private.needed("torch._C._get_mkldnn_enabled")
set_onednn_enabled = private.needed("torch._C._set_mkldnn_enabled")


def is_cpu_autocast_on() -> bool:
    has_device_argument = hasattr(torch, "get_autocast_dtype")  # older releases have a function per device
    return torch.is_autocast_enabled("cpu") if has_device_argument else torch.is_autocast_cpu_enabled()
