"""Finding the modules that hold a tensor, and naming it as their user would. Nothing here keeps one alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Self

from safetensorops._compat import loop
from safetensorops._hooks.training import live_instances


class Slot(NamedTuple):
    """Where a module keeps a parameter."""

    module: weakref.ref[nn.Module]
    name: str

    @classmethod
    def of(cls, module: nn.Module, name: str) -> Self:
        return cls(weakref.ref(module), name)

    @property
    def parameter(self) -> Tensor | None:
        module = self.module()
        return None if module is None else loop.own_parameters(module).get(self.name)


class Census:
    """The modules and optimizers that are alive. Taking it walks the heap, so it is for a suspicion that is rare."""

    def __init__(self) -> None:
        found = live_instances(nn.Module, Optimizer)
        self.is_complete = any(each is nn.Module for each in found)
        """False if `gc.freeze` has hidden a part of the heap."""
        self.modules: list[nn.Module] = [each for each in found if issubclass(type(each), nn.Module)]
        self.optimizers: list[Optimizer] = [each for each in found if issubclass(type(each), Optimizer)]
        self._parents = {
            id(child): (module, name) for module in self.modules for name, child in loop.children(module).items()
        }

    def parameters(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for module in self.modules:
            members = list(loop.own_parameters(module).items())
            yield from ((module, name, each) for name, each in members if isinstance(each, Tensor))

    def buffers(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for module in self.modules:
            members = list(loop.own_buffers(module).items())
            yield from ((module, name, each) for name, each in members if isinstance(each, Tensor))

    def root_of(self, module: nn.Module) -> nn.Module:
        return self._path_to(module)[0]

    def name_of(self, module: nn.Module, member: str) -> str:
        """Such as "Decoder.layers.0.weight"."""
        root, names = self._path_to(module)
        return ".".join(map(str, (type(root).__name__, *names, member)))

    def _path_to(self, module: nn.Module) -> tuple[nn.Module, list[str]]:
        names, seen = list[str](), {id(module)}
        while (parent := self._parents.get(id(module))) is not None and id(parent[0]) not in seen:
            module, name = parent
            names.insert(0, name)
            seen.add(id(module))
        return module, names
