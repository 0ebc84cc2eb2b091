"""Native code that maps or overwrites a file, and so raises none of Python's audit events."""

from safetensorops._system import frames

MAPPERS = ("torch.UntypedStorage.from_file", "torch.from_file")
"""Each takes `filename` and `shared`."""

WRITERS = (
    "torch._C.PyTorchFileWriter.__init__",
    "torch._C.ScriptModule.save",
    "torch._C.ScriptModule._save_for_mobile",
    "torch._C.ScriptFunction.save",
    "torch._C._save_jit_module",
    "torch._C._save_mobile_module",
    "torch._C._save_parameters",
)
"""Each takes the file's name second, or as `filename` or `file_name`."""


def length_of_array_being_saved() -> int:
    """In bytes, if the call that is being checked comes from np.save; otherwise 0."""
    frame = frames.of_hooked_call()
    is_numpys = frame is not None and frame.f_code.co_name == "write_array"
    return getattr(frame.f_locals.get("array"), "nbytes", 0) if frame is not None and is_numpys else 0


def start_of_array_being_saved() -> list[int]:
    """Its address, if np.save is opening its file; otherwise nothing."""
    frame = frames.of_hooked_call()
    if frame is None or frame.f_code.co_name != "save" or not str(frame.f_globals.get("__name__")).startswith("numpy."):
        return []
    array = frame.f_locals.get("arr")
    is_array = isinstance(array, frame.f_globals["np"].ndarray)
    return [array.__array_interface__["data"][0]] if is_array and array.size else []  # type: ignore[union-attr]
