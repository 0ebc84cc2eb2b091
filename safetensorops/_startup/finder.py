"""Waits for `import torch`, and then starts the guards.

setup.py copies this text into safetensorops.pth, which runs it at start-up if the variable is set. So it imports
nothing that the interpreter has not loaded already, not even the package around it, and annotations are quoted.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class TorchFinder:
    """It stays on sys.meta_path for good: taking it off could derail another thread's import."""

    starts_safetensorops = True

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.origin is not None:  # a mere folder named torch has none
                    spec.loader = StartingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class StartingLoader:
    """Stands in for torch's loader until it is used. A program may ask for the spec and never import it."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        start()


def start() -> None:
    try:
        import safetensorops._startup
    except ModuleNotFoundError as error:
        if error.name not in ("safetensorops", "safetensorops._startup"):  # else the hook outlived its package
            raise
    else:
        safetensorops._startup.start()


def wait_for_torch() -> None:
    """A second call is harmless, also from another copy of this text."""
    if "torch" in sys.modules:
        start()
    elif not any(hasattr(finder, "starts_safetensorops") for finder in sys.meta_path):
        sys.meta_path.insert(0, TorchFinder())
