"""Dotted paths of what touches a tensor's memory without being an operator."""

from __future__ import annotations

from safetensorops._system import frames

NUMPY = "torch.Tensor.numpy"
DLPACK_EXPORTS = ("torch._C._to_dlpack", "torch._C._to_dlpack_versioned")
EXPORTS = (NUMPY, "torch.Tensor.__deepcopy__", "torch.Tensor._reduce_ex_internal", *DLPACK_EXPORTS)
"""Ways for data to leave a tensor without an operation."""

SET_DATA = "torch.Tensor.data"
STORAGE_RESIZE = "torch.UntypedStorage.resize_"
SHARING = ("torch.UntypedStorage._share_fd_cpu_", "torch.UntypedStorage._share_filename_cpu_")

POINTER_USERS = (
    *(f"torch.Tensor.{name}" for name in ("data_ptr", "const_data_ptr", "new", "numpy")),
    *(f"torch.UntypedStorage.{name}" for name in ("_get_filename", "copy_", "data_ptr", "fill_", "is_shared")),
    *SHARING,
)
"""They ask a storage for its pointer, and are sound even if it has been freed."""

COMPILED_RESIZE = "inductor::resize_storage_bytes_"
"""The operator by which compiled code frees and regrows a storage."""

SAVE = "torch.serialization._check_save_filelike"
"""What torch.save calls before it opens its file. Programs hold and pickle torch.save itself, so it is left alone."""


def object_being_saved() -> object:
    frame = frames.innermost_of("torch.serialization")
    return None if frame is None else frame.f_locals.get("obj")
