"""The schemas of what torch binds to Python by hand, where no operator of the same name describes it."""

from __future__ import annotations

from typing import Any

import torch

from safetensorops._operators import graphs

_FORMAT = "MemoryFormat? memory_format=None"
_FLAGS = f"bool non_blocking=False, bool copy=False, *, {_FORMAT}"
_OPTIONS = "ScalarType? dtype=None, Device? device=None"
_CASTS = {
    **{name: getattr(torch, name) for name in "bfloat16 bool cdouble cfloat double float half int long short".split()},
    "byte": torch.uint8,
    "char": torch.int8,
}
_SPARSE_PARTS = {
    "coo": "Any indices",
    **dict.fromkeys(("csr", "bsr"), "Any crow_indices, Any col_indices"),
    **dict.fromkeys(("csc", "bsc"), "Any ccol_indices, Any row_indices"),
    "compressed": "Any compressed_indices, Any plain_indices",
}

Binding = tuple[str, tuple[str, ...], dict[str, Any]]
"""The operator, the parameters of each overload, and the arguments that are implied."""

BY_HAND: dict[str, Binding] = {
    "to": (
        "aten::to",
        (
            f"Tensor(a) self, Device? device=None, ScalarType? dtype=None, {_FLAGS}",
            f"Tensor(a) self, ScalarType dtype, {_FLAGS}",
            f"Tensor(a) self, Tensor other, {_FLAGS}",
        ),
        {},
    ),
    **{name: ("aten::to", (f"Tensor(a) self, *, {_FORMAT}",), {"dtype": dtype}) for name, dtype in _CASTS.items()},
    **{
        kind: (
            "aten::to",
            (f"Tensor(a) self, Device? device=None, bool non_blocking=False, *, {_FORMAT}",),
            {"device_type": kind},
        )
        for kind in ("cpu", "cuda", "xpu", "mtia", "ipu")
    },
    "type": ("aten::to", (f"Tensor(a) self, t? dtype=None, bool non_blocking=False, *, {_FORMAT}",), {}),
    "as_tensor": ("aten::as_tensor", (f"Any self, {_OPTIONS}",), {}),
    "asarray": ("aten::as_tensor", (f"Any self, *, {_OPTIONS}, bool? copy=None",), {}),
    "tensor": ("aten::as_tensor", (f"Any self, *, {_OPTIONS}",), {"copy": True}),
    "new_tensor": ("aten::new_tensor", (f"Tensor self, Any data, *, {_OPTIONS}",), {}),
    **{
        f"sparse_{layout}_tensor": (
            f"aten::sparse_{layout}_tensor",
            (f"{parts}, Any values, t? size=None", "t size"),
            {},
        )
        for layout, parts in _SPARSE_PARTS.items()
    },
    "tolist": ("aten::tolist", ("Tensor self",), {}),
    "apply_": ("aten::apply_", ("Tensor(a!) self, t callable",), {}),
    "map_": ("aten::map_", ("Tensor(a!) self, Tensor other, t callable",), {}),
    "map2_": ("aten::map2_", ("Tensor(a!) self, Tensor x, Tensor y, t callable",), {}),
    "__getitem__": ("aten::__getitem__", ("Tensor(a) self, Any index",), {}),
    "__setitem__": ("aten::__setitem__", ("Tensor(a!) self, Any index, Any value",), {}),
    "compile": (
        graphs.INPUT,
        tuple(f"{kind} self, t size, t stride, t? name=None" for kind in ("Tensor(a!)", "Tensor(a!)[]")),
        {},
    ),
}

RENAMED = {
    **{f"__{name}__": name for name in "add sub mul div eq ne lt le gt ge matmul".split()},
    **{f"__i{name}__": f"{name}_" for name in "add sub mul div".split()},
    **{f"__{name}__": "item" for name in "float complex int long index".split()},
    **{f"__r{name}__": f"__{name}__" for name in "and or xor".split()},
    "__radd__": "add",
    "__rmul__": "mul",
    "__truediv__": "div",
    "__floordiv__": "floor_divide",
    "__ifloordiv__": "floor_divide_",
    "__mod__": "remainder",
    "__imod__": "remainder_",
    "__invert__": "bitwise_not",
    "__bool__": "is_nonzero",
    "__nonzero__": "is_nonzero",
    "dsmm": "mm",
    "spmm": "mm",
    "hsmm": "hspmm",
    "saddmm": "sspaddmm",
}
"""The ATen operators behind other names."""

KEYWORDS = {
    "self": ("input", "x", "a", "x1", "data", "obj"),
    "input": ("x", "a", "x1"),
    "dim": ("axis",),
    "keepdim": ("keepdims",),
    "other": ("x2", "tensor"),
    "src": ("other",),
    "non_blocking": ("async",),
}
"""What else Python's argument parser calls a parameter."""

EXTRA_KEYWORDS = frozenset(
    "out requires_grad dtype layout device pin_memory names check_invariants as_tuple is_coalesced".split()
)
"""Those that a binding may take beyond its operator's."""
