"""One way in which a call touches memory."""

from __future__ import annotations

from enum import Flag, auto
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from safetensorops._compat import storages
from safetensorops._memory.regions import Region
from safetensorops._operators.call import Call


class Kind(Flag):
    READ = auto()
    WRITE = auto()
    MOVE = auto()
    """The storage gets other memory: it is resized, freed or shared."""
    EXPORT = auto()
    """The memory is handed to NumPy, DLPack or another process, whose reads and writes no hook sees."""
    POINTER = auto()
    """Its address is asked for, which is sound whatever state the memory is in."""


TOUCH = Kind.READ | Kind.WRITE | Kind.EXPORT
"""The kinds that need the bytes to be there."""


class Access(NamedTuple):
    kind: Kind
    """A single one. What a call updates in place is two accesses."""
    storage: UntypedStorage
    tensor: Tensor | None = None
    """None if the storage itself was passed."""
    call: Call | None = None
    """None unless it is an operator's."""
    new_nbytes: int | None = None
    """The size that a MOVE asks for, if it names one."""

    @property
    def region(self) -> Region:
        """The bytes of the storage that are touched, or among which some are if the access `is_selective`."""
        return Region(0, self.storage.nbytes()) if self.tensor is None else Region.of(self.tensor)

    @property
    def addresses(self) -> Region:
        """The same, counted from address 0, since several storages may lie over one block."""
        return self.region.shifted(storages.start_of(self.storage))

    @property
    def is_selective(self) -> bool:
        """Whether an index or a mask picks the elements, so that which they are is not known."""
        return self.call is not None and self.call.is_selective

    def __str__(self) -> str:
        if self.tensor is None:
            return f"a storage of {self.storage.nbytes()} bytes"
        return f"a tensor of size {tuple(self.tensor.shape)}"
