"""Copies of tensors that end where readable memory ends, so that the smallest overrun is fatal."""

import ctypes
import mmap

import torch

PENS = 24
PEN_BYTES = 1 << 20
PROT_NONE = 0


class Fences:
    """Pens of ordinary memory, each followed by as much that cannot be touched."""

    def __init__(self):
        self._memory = mmap.mmap(-1, 2 * PENS * PEN_BYTES, flags=mmap.MAP_PRIVATE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._used = 0
        libc = ctypes.CDLL(None, use_errno=True)
        for pen in range(PENS):
            if libc.mprotect(ctypes.c_void_p(self._address + _end_of(pen)), ctypes.c_size_t(PEN_BYTES), PROT_NONE):
                raise OSError(ctypes.get_errno(), "mprotect failed")

    def release(self):
        self._used = 0

    def copy(self, tensor, gap=0):
        """A leaf with the same values and geometry: `gap` bytes before a fence if it can be, or else on the heap."""
        source = tensor.detach().resolve_conj().resolve_neg()
        if source.numel() and self._used < PENS and source.untyped_storage().nbytes() + gap <= PEN_BYTES:
            return self._pen_in(source, gap).requires_grad_(tensor.requires_grad)
        return source.clone().requires_grad_(tensor.requires_grad)

    def _pen_in(self, source, gap):
        storage = source.untyped_storage()
        start = _end_of(self._used) - storage.nbytes() - gap
        self._used += 1
        ctypes.memmove(self._address + start, storage.data_ptr(), storage.nbytes())
        count = storage.nbytes() // source.element_size()
        flat = torch.frombuffer(self._memory, dtype=source.dtype, count=count, offset=start)
        return flat.as_strided(source.shape, source.stride(), source.storage_offset()).detach()


def _end_of(pen):
    return (2 * pen + 1) * PEN_BYTES
