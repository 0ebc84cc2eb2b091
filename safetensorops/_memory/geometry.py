"""How a tensor lies in its storage, in Python integers, which cannot wrap round."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from typing_extensions import Self

from safetensorops._compat import storage_flags
from safetensorops._compat.switches import no_modes_no_grad, no_version_bump
from safetensorops._compat.tensors import storage_of

_SUB_BYTE_DTYPES = (torch.quint4x2, torch.quint2x4)


class Geometry(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def after_failure(cls, tensor: Tensor) -> Self:
        """A failed call may leave a size below -2**62, which `shape` would take for a symbol's address."""
        aten = torch.ops.aten
        with no_modes_no_grad():
            return cls(tuple(aten.size(tensor)), tuple(aten.stride(tensor)), aten.storage_offset(tensor))

    @classmethod
    def contiguous(cls, sizes: Sequence[int], offset: int) -> Self:
        strides, stride = [], 1
        for size in reversed(sizes):
            strides.append(stride)
            stride *= max(size, 1)
        return cls(tuple(sizes), tuple(reversed(strides)), offset)

    @property
    def end(self) -> int:
        """One past the last element of the storage that is used; 0 for an empty tensor."""
        if 0 in self.sizes:
            return 0
        return self.offset + 1 + sum(map(operator.mul, self.sizes, self.strides)) - sum(self.strides)

    @property
    def gapless_end(self) -> int:
        """One past the last element that is reached from the first without crossing an unused one."""
        if 0 in self.sizes:
            return self.offset
        run = 1
        for stride, size in sorted(zip(self.strides, self.sizes, strict=True)):
            if stride <= run:
                run += (size - 1) * stride
        return self.offset + run

    def impose(self, tensor: Tensor, storage: UntypedStorage) -> None:
        """Give `tensor` this geometry on `storage`, and leave its version and its graph alone."""
        nbytes = storage.nbytes()
        storage_flags.unmark(storage)
        with no_modes_no_grad(), no_version_bump():
            tensor.set_(storage, self.offset, self.sizes, self.strides)
            if storage.nbytes() != nbytes:  # it had been freed on purpose, and set_ has regrown it
                storage.resize_(nbytes)


def bytes_needed(tensor: Tensor) -> int:
    """The size that the storage must have for this tensor."""
    return 0 if tensor.dtype in _SUB_BYTE_DTYPES else Geometry.of(tensor).end * tensor.element_size()


def is_in_memory(value: Any) -> bool:
    """Whether this is a real, strided tensor that its storage can hold."""
    return (storage := storage_of(value)) is not None and bytes_needed(value) <= storage.nbytes()
