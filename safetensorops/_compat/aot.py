"""AOTAutograd, through which inductor and `aot_eager` compile a graph, and what it decides about its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat import private

_WRAPPERS = "torch._functorch._aot_autograd.runtime_wrappers"

COMPILE = "torch._dynamo.backends.common:aot_module_simplified"
"""Given dynamo's graph and its example arguments, it returns the function to call in the graph's place."""

# These run inside COMPILE, whether or not the result comes from a cache.
WRAP_FOR_RUNTIME = f"{_WRAPPERS}:RuntimeWrapper.post_compile"
WRAP_DUPLICATES = f"{_WRAPPERS}:AOTDedupeWrapper.post_compile"
WRAP_ALIASES = f"{_WRAPPERS}:AOTSyntheticBaseWrapper.post_compile"
FINISH_KERNELS = "torch._inductor.output_code:CompiledFxGraph.post_compile"


def why_no_compiler() -> str | None:
    return "this torch compiles graphs in another way" if torch.__version__ < "2.6" else None


def takes_plain_arguments(module: Any) -> bool:
    """Whether the compiled function takes just what the module does, one argument for each placeholder."""
    return isinstance(module, torch.fx.GraphModule) and not [*module.parameters(), *module.buffers()]


def written_positions(runtime_metadata: Any) -> list[int]:
    return [index for index, info in enumerate(runtime_metadata.input_info) if info.mutates_data]


def changes_arguments(wrapper: Any) -> bool:
    return bool(wrapper.needs_post_compile)


def merged_arguments(wrapper: Any) -> list[list[int]] | None:
    """For each argument beneath WRAP_ALIASES, the positions of those that it stands for. None if it does not say."""
    if not hasattr(wrapper, "base_groups"):
        return None
    merged = [list(group) for _, group in sorted(wrapper.base_groups.items())]
    return merged + [[index] for index in wrapper.other_arg_indices]


def source_of(kernels: Any) -> str:
    return getattr(kernels, "source_code", None) or ""


def backward_nodes(results: Iterable[Any], arguments: Iterable[Any]) -> set[Any]:
    """The node of a compiled call, if autograd has recorded one."""
    nodes = {each.grad_fn for each in results if isinstance(each, Tensor)}
    nodes -= {each.grad_fn for each in arguments if isinstance(each, Tensor)}
    return {node for node in nodes if type(node).__name__ == "CompiledFunctionBackward"}


def extend_cache_keys(text: str) -> Callable[[], None]:
    """Have the compile caches count this text too, until the function that is returned is called."""
    config = private.find("torch.compiler.config")
    undo = ExitStack()
    if hasattr(config, "cache_key_tag"):
        undo.enter_context(config.patch(cache_key_tag=f"{config.cache_key_tag} {text}"))
    return undo.close
