"""What the dispatcher knows of an operator that is not torch's own: its declaration, and its fake kernel."""

from __future__ import annotations

import logging
import re
import sys
import threading
from collections.abc import Collection, Sequence
from itertools import count
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat import loop, private
from safetensorops._findings.interruptions import tolerating

TORCHS_NAMESPACES = frozenset(
    "_c10d_functional _c10d_functional_autograd _dtensor _inductor_debug _inductor_test _native _quantized _test ao "
    "aten bucketing c10d c10d_functional cuda debug_mode_ops debugprims device_mesh export flex_lib fsdp inductor "
    "inductor_prims mempool mkl mkldnn mkldnn_prepacked onednn onnx onnx_symbolic pippy prepacked prim prims profiler "
    "quantization quantized quantized_decomposed rngprims semi_structured sparse static_runtime streams symm_mem "
    "torch_attn triton".split()
)

_has_kernel = private.needed("torch._C._dispatch_has_kernel_for_dispatch_key")
_is_in_dispatcher = private.needed("torch._C._dispatch_has_kernel")
_flatten = private.needed("torch.utils._pytree.tree_flatten")
_map = private.needed("torch.utils._pytree.tree_map")
_without_modes = private.needed("torch.utils._python_dispatch._disable_current_modes")
_PLAIN = (Tensor, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


def is_custom(operator: str) -> bool:
    return operator.partition("::")[0] not in TORCHS_NAMESPACES


def is_opaque(name: str) -> bool:
    """Whether the compiler must take the overload at its word. It traces through a composite."""
    return bool(_is_in_dispatcher(name)) and not _has_kernel(name, "CompositeImplicitAutograd")


def overload_of(operator: str, overload: str) -> Any:
    namespace, _, name = operator.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def results_of(overload: Any, result: Any) -> list[tuple[int, Tensor]]:
    """Each tensor that a call has returned, after its position in the schema."""
    results = result if len(overload._schema.returns) > 1 else [result]
    leaves = ((index, leaf) for index, each in enumerate(results) for leaf in _flatten(each)[0])
    return [(index, leaf) for index, leaf in leaves if isinstance(leaf, Tensor)]


def may_return_alias(overload: Any, position: int) -> bool:
    return overload._schema.returns[position].alias_info is not None


def true_schema(overload: Any, written: Collection[str], viewed: dict[int, str]) -> str:
    """Its schema, with these arguments marked as written, and the results at these positions as views of those."""
    head, _, returns = str(overload._schema).rpartition(" -> ")
    taken = set(re.findall(r"Tensor\((\w+)", head))
    letters = (f"{letter}{number or ''}" for number in count() for letter in ascii_lowercase)
    free = (letter for letter in letters if letter not in taken)
    marks = {}
    for name in dict.fromkeys([*written, *viewed.values()]):
        if found := re.search(rf"Tensor(?:\((\w+)(!?)[^)]*\))?(?=[?\[\]]* {name}\b)", head):
            marks[name] = f"Tensor({found[1] or next(free)}{'!' if name in written or found[2] else ''})"
            head = head[: found.start()] + marks[name] + head[found.end() :]
    items = returns.split(", ")
    for position, name in viewed.items():
        items[position] = items[position].replace("Tensor", marks.get(name, "Tensor"), 1)
    return f"{head} -> {', '.join(items)}"


def fake_results(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[int, Tensor]] | None:
    """What the fake kernel returns. None if there is none, if it needs the data, or if the compiler is not loaded."""
    # Without a kernel at this key, which `register_fake` fills, torch would run the real one on null pointers.
    if "torch._dynamo" not in sys.modules or loop.is_autocast_on() or not _has_kernel(overload.name(), "Meta"):
        return None
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return None
    if not overload._schema.returns or not all(isinstance(leaf, _PLAIN) for leaf in _flatten((args, kwargs))[0]):
        return None
    mode = private.find("torch._subclasses.fake_tensor.FakeTensorMode")(allow_fallback_kernels=False)
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()

    def is_another_threads(record: logging.LogRecord) -> bool:
        return record.thread != thread

    def as_fake(value: Any) -> Any:
        return mode.from_tensor(value.detach()) if isinstance(value, Tensor) else value

    try:
        logger.addFilter(is_another_threads)  # torch logs a fake kernel's error before it raises it
        with tolerating(Exception), _without_modes(), torch.no_grad():
            args, kwargs = _map(as_fake, (args, kwargs))
            with mode:
                return results_of(overload, overload(*args, **kwargs))
    finally:
        logger.removeFilter(is_another_threads)
    return None


def dropped_operator(target: Any) -> Any:
    """The overload that a node of a graph calls, if the compiler sees no reason to keep the call."""
    if len(getattr(target, "_overload_names", ())) == 1:
        target = getattr(target, target._overload_names[0] or "default")
    schema = getattr(target, "_schema", None)
    if schema is None or schema.returns or schema.is_mutable or not is_custom(schema.name):
        return None
    is_impure = private.find("torch._library.utils.is_impure")
    kept = is_impure is None or is_impure(target) or is_impure(target.overloadpacket)
    return target if not kept and is_opaque(target.name()) else None


def tensor_parameters(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments if "Tensor" in str(argument.type)]
