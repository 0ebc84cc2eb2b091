"""What is compared: the guards, and other ways to watch torch. Those run no check, so theirs is a lower bound."""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
import wrapt
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import safetensorops

PLAIN, DEFAULT, STRICT, CONTROL = "plain", "default tier", "strict tier", "plain again"

WRAPPED = {
    torch.Tensor: "to copy_ resize_ set_ numpy add_ __getitem__ __setitem__",
    torch: "add div from_numpy _fused_adam_",
    torch.nn.functional: "max_pool2d cross_entropy",
    torch.nn.MaxPool2d: "__init__",
}


@contextmanager
def installed(**options):
    safetensorops.install(**options)
    try:
        yield
    finally:
        safetensorops.uninstall()


def _delegate(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs)


@contextmanager
def wrapt_wrappers():
    """An empty wrapper on each callable that the tables name."""
    data = torch.Tensor.data
    with ExitStack() as patches:
        for owner, names in WRAPPED.items():
            for name in names.split():
                wrapper = wrapt.FunctionWrapper(getattr(owner, name), _delegate)
                patches.enter_context(mock.patch.object(owner, name, wrapper))
        setter = wrapt.FunctionWrapper(data.__set__, _delegate)
        patches.enter_context(mock.patch.object(torch.Tensor, "data", property(data.__get__, setter)))
        yield


class FunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def detect_anomaly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is slow
        return torch.autograd.detect_anomaly()


SETUPS = {
    PLAIN: nullcontext,
    DEFAULT: installed,
    STRICT: partial(installed, strict=True),
    "wrapt": wrapt_wrappers,
    "function mode": FunctionMode,
    "dispatch mode": DispatchMode,
    "detect_anomaly": detect_anomaly,
    CONTROL: nullcontext,
}
COSTLY = ("function mode", "dispatch mode", "detect_anomaly")
