"""Runtime guards for PyTorch. Importing this package does not import torch.

PYTEST_DONT_REWRITE: the variable can load this package before pytest does, which would make pytest warn.
"""

from safetensorops._findings import Finding, UnsafeOperationError, UnsafeOperationWarning
from safetensorops._findings.reporting import findings
from safetensorops._findings.subscribers import subscribe
from safetensorops._runtime.activation import drain, install, is_installed, uninstall
from safetensorops._runtime.precondition import precondition
from safetensorops._runtime.read_only import read_only
from safetensorops._runtime.scope import guard

__version__ = "0.2.0"

__all__ = [
    "Finding",
    "UnsafeOperationError",
    "UnsafeOperationWarning",
    "__version__",
    "drain",
    "findings",
    "guard",
    "install",
    "is_installed",
    "precondition",
    "read_only",
    "subscribe",
    "uninstall",
]
