"""Torch's native code that maps or overwrites a file by name, and so raises none of Python's audit events."""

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
