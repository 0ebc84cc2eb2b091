"""Kernels that write memory where no hook sees it. Importing this needs Triton."""

import triton
import triton.language as tl


@triton.jit
def count_up(pointer):
    tl.store(pointer + tl.arange(0, 16), tl.arange(0, 16))
