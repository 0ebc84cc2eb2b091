"""An AOTInductor package is called with other tensors than it was built for."""

from __future__ import annotations

import weakref
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._compat import private
from safetensorops._compat.tensors import is_real
from safetensorops._findings import UnsafeValueError
from safetensorops._findings.interruptions import tolerating
from safetensorops._operators import packages
from safetensorops._operators.packages import LOADER, Input, value_of

PACKAGE_INPUTS = Rule(
    "package-inputs",
    summary="An AOTInductor package is given another dtype, device, size or layout than it was built for.",
    explanation="Its kernels take bare pointers, and have the dtypes, sizes and strides of the examples built in. They "
    "read another layout in the wrong order, and read and write past the end of a smaller tensor.",
    remedy="convert the input with to() or contiguous(), or export the model with dynamic_shapes",
    unsupported=lambda: private.lacking(LOADER),
)

_MOST_SIGNATURES = 256


class _Package(NamedTuple):
    loader: weakref.ref[Any]
    inputs: list[Input]
    passed: set[object]


_loaded: dict[int, _Package] = {}
"""By the id of the loader."""


@PACKAGE_INPUTS.after(f"{LOADER}.__init__")
def note_inputs(_: None, loader: Any, path: Any, model: str = "model", /, *__: Any) -> None:
    with tolerating(OSError, zipfile.BadZipFile):
        reference = weakref.ref(loader, partial(_loaded.pop, id(loader)))
        _loaded[id(loader)] = _Package(reference, packages.inputs_of(str(path), model), set())


@PACKAGE_INPUTS.before(f"{LOADER}.run", f"{LOADER}.boxed_run")
def check_inputs(loader: Any, inputs: Any = (), *_: Any, **__: Any) -> None:
    if (package := _loaded.get(id(loader))) is None or not isinstance(inputs, (list, tuple)):
        return
    if not all(is_real(each) and not each.is_nested and each.layout == torch.strided for each in inputs):
        return
    if (signature := tuple((each.dtype, each.device, each.shape, each.stride()) for each in inputs)) in package.passed:
        return
    if (fault := next(_misfits(package.inputs, inputs), None)) is not None:
        PACKAGE_INPUTS.report(fault, error=UnsafeValueError)
    elif len(package.passed) < _MOST_SIGNATURES:
        package.passed.add(signature)


def _misfits(expected: Sequence[Input], tensors: Sequence[Tensor]) -> Iterator[str]:
    if expected and len(tensors) <= expected[-1].position:
        yield f"there are {len(tensors)} tensors, but the package was built for at least {expected[-1].position + 1}"
    pairs = [(each, tensors[each.position]) for each in expected]
    symbols: dict[str, int] = {}
    for each, tensor in pairs:
        for term, size in zip(each.sizes, tensor.shape, strict=False):
            if term is not None and term.isidentifier():
                symbols.setdefault(term, size)
    for each, tensor in pairs:
        for got, wanted in _misfits_of(each, tensor, symbols):
            yield f"input {each.position} has {got}, but the package was built for {wanted}"


def _misfits_of(expected: Input, tensor: Tensor, symbols: dict[str, int]) -> Iterator[tuple[str, str]]:
    if tensor.dtype != getattr(torch, expected.dtype or "", tensor.dtype):
        yield f"dtype {tensor.dtype}", f"torch.{expected.dtype}"
    if expected.device not in (None, tensor.device.type):
        yield f"device {tensor.device}", str(expected.device)
    sizes, strides = ([value_of(term, symbols) for term in terms] for terms in (expected.sizes, expected.strides))
    if len(sizes) != tensor.dim() or any(
        size not in (None, own) for size, own in zip(sizes, tensor.shape, strict=True)
    ):
        yield f"size {tuple(tensor.shape)}", _spelled(sizes)
    for dim, bounds in expected.bounds.items():
        # Export says that every dynamic size is at least 2, yet its graphs take 0 and 1.
        if tensor.size(dim) >= bounds.stop or (tensor.size(dim) < bounds.start and _has_own_minimum(expected, dim)):
            limit = f"at most {bounds.stop - 1}" if tensor.size(dim) >= bounds.stop else f"at least {bounds.start}"
            yield f"size {tuple(tensor.shape)}", f"{limit} in dimension {dim}"
    layout = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if tensor.numel() and any(size > 1 and stride not in (None, own) for size, own, stride in layout):
        yield f"strides {tensor.stride()}", _spelled(strides)


def _has_own_minimum(expected: Input, dim: int) -> bool:
    return expected.bounds[dim].start > 2 and (expected.sizes[dim] or "").isidentifier()


def _spelled(numbers: Sequence[int | None]) -> str:
    return f"({', '.join('*' if number is None else str(number) for number in numbers)}{',' * (len(numbers) == 1)})"
