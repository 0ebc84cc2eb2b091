"""Which operands of a call are indices, and the range that a device's kernel asserts for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetensorops._findings.interruptions import tolerating
from safetensorops._hooks.bounds import NOTED, indices_beyond, labels_beyond, positions_beyond, subscripts_beyond
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.triggers import Trigger, nonempty, on_device
from safetensorops._operators.call import Call
from safetensorops._operators.integers import as_integer

HAS_DEVICES = Flag()
"""Set once a device may be in use. Until then brackets need not be looked at."""

_IS_ON_DEVICE = (HAS_DEVICES.when_set | nonempty(NOTED)) & on_device("self")
_IGNORE_INDEX = -100
_MASKS = (torch.bool, torch.uint8)
_INDICES = (torch.int32, torch.int64)


class Indexing(NamedTuple):
    name: str
    values: Tensor
    size: float
    """Infinite if the call works it out from the values."""
    limit: str
    """The same in words: "the table has 100 rows"."""
    wraps: bool = False
    """Whether negative values count from the end."""
    ignored: int | None = None
    remedy: str | None = None

    def is_stray(self, value: Any) -> Any:
        """For a number, or for each element of a tensor."""
        is_outside = value < (-self.size if self.wraps else 0)
        if math.isfinite(self.size):
            is_outside |= value >= self.size
        return is_outside if self.ignored is None else is_outside & (value != self.ignored)


class Family(NamedTuple):
    """Operators that index alike."""

    operators: str
    argument: str
    """The one that holds the indices."""
    suspected: Trigger
    """Fires if what is known of them is out of range."""
    indexings: Callable[[Call], Iterator[Indexing]]
    """None is given for a call that torch rejects on the host, or for which it launches nothing."""


def _size_along(tensor: Tensor, dim: Any) -> int | None:
    """None if there is no such dimension, or nothing lies at each of its indices."""
    sizes = list(tensor.shape) or [1]
    if type(dim) is not int or not -len(sizes) <= dim < len(sizes):
        return None
    size = sizes.pop(dim)
    return size if all(sizes) else None


def _dimension(tensor: Tensor, dim: int) -> str:
    return f"dimension {dim % max(tensor.dim(), 1)} of a tensor of size {tuple(tensor.shape)} has"


def _rows(operators: str, table: str) -> Family:
    def indexings(call: Call) -> Iterator[Indexing]:
        if call[table].dim() == 2 and (size := _size_along(call[table], 0)) is not None:
            remedy = "give the table a row for each id, those of added tokens and of padding included"
            yield Indexing("indices", call["indices"], size, f"the table has {size} rows", remedy=remedy)

    return Family(operators, "indices", indices_beyond("indices", table, 0), indexings)


def _classes(call: Call) -> Iterator[Indexing]:
    scores, ignored = call["self"], call.arguments.get("ignore_index")
    if scores.dim() and (size := _size_along(scores, int(scores.dim() > 1))) is not None:
        limit = f"there are {size} classes" + ("" if ignored is None else f" and ignore_index is {ignored}")
        remedy = "count the classes from 0, and mark the labels that are to be skipped with ignore_index"
        yield Indexing("target", call["target"], size, limit, ignored=ignored, remedy=remedy)


def _along(operators: str, *, wraps: bool = False) -> Family:
    def indexings(call: Call) -> Iterator[Indexing]:
        if (size := _size_along(call["self"], call["dim"])) is not None:
            yield Indexing("index", call["index"], size, f"{_dimension(call['self'], call['dim'])} {size}", wraps)

    return Family(operators, "index", indices_beyond("index", "self", "dim", wraps=wraps), indexings)


def _flat(call: Call) -> Iterator[Indexing]:
    size = call["self"].numel()
    yield Indexing("index", call["index"], size, f"the tensor has {size} elements", wraps=True)


def _one_hot(call: Call) -> Iterator[Indexing]:
    if (size := call["num_classes"]) == -1:
        yield Indexing("tensor", call["self"], math.inf, "classes are counted from 0")
    else:
        yield Indexing("tensor", call["self"], size, f"num_classes is {size}")


def _subscripted(tensor: Tensor, subscripts: list[Any]) -> Iterator[Indexing]:
    """Each subscript is a tensor, a slice, an integer, or the one Ellipsis."""
    widths = [0 if each is ... else each.dim() if _is_mask(each) else 1 for each in subscripts]
    if tensor.is_cpu or sum(widths) > tensor.dim():
        return
    has_mask, dim, found = any(map(_is_mask, subscripts)), 0, []
    sizes_left = list(tensor.shape)
    for each, width in zip(subscripts, widths, strict=True):
        if isinstance(each, Tensor):
            sizes_left[dim : dim + width] = [each.numel()] * width
            # A single index is broadcast to what a mask selects, which may be nothing.
            if each.dtype in _INDICES and not (has_mask and each.numel() == 1):
                size = tensor.size(dim)
                found.append(Indexing("index", each, size, f"{_dimension(tensor, dim)} {size}", wraps=True))
        elif isinstance(each, slice):
            sizes_left[dim] = _length_of(each, sizes_left[dim])
        dim += tensor.dim() - sum(widths) if each is ... else width
    if all(sizes_left):
        yield from found


def _is_mask(subscript: Any) -> bool:
    return isinstance(subscript, Tensor) and subscript.dtype in _MASKS


def _length_of(part: slice, size: int) -> int:
    if not any(isinstance(end, Tensor) for end in (part.start, part.stop, part.step)):
        with tolerating(TypeError, ValueError):
            return len(range(size)[part])
    return 0


def _listed(call: Call) -> Iterator[Indexing]:
    return _subscripted(call["self"], [slice(None) if each is None else each for each in call["indices"]])


def _bracketed(call: Call) -> Iterator[Indexing]:
    index = call["index"]
    if isinstance(index, list) and any(as_integer(each) is None or isinstance(each, Tensor) for each in index[:32]):
        return  # whether this is one subscript or several depends on the release
    subscripts = [_as_subscript(each) for each in (index if isinstance(index, tuple) else [index]) if each is not None]
    if not any(each is None for each in subscripts) and sum(each is ... for each in subscripts) <= 1:
        yield from _subscripted(call["self"], subscripts)


def _as_subscript(item: Any) -> Any:
    """None for what is not understood."""
    if isinstance(item, Tensor):
        return item if item.dim() or _is_mask(item) else 0  # torch reads a scalar, and checks it on the host
    if item is ... or isinstance(item, slice) or (not isinstance(item, bool) and as_integer(item) is not None):
        return item
    with tolerating(TypeError, ValueError, RuntimeError):
        converted = torch.tensor(item, device="cpu")
        if converted.dtype is torch.bool or (converted.dtype is torch.uint8 and not isinstance(item, (list, tuple))):
            return converted
        return None if converted.is_floating_point() or converted.is_complex() else converted.long()
    return None


FAMILIES = (
    _rows("embedding embedding_bag _embedding_bag _embedding_bag_forward_only", "weight"),
    _rows("embedding_renorm_", "self"),
    Family(
        "cross_entropy_loss nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward",
        "target",
        labels_beyond("target", "self", "ignore_index", _IGNORE_INDEX),
        _classes,
    ),
    Family("multi_margin_loss", "target", indices_beyond("target", "self", -1), _classes),
    _along("gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_"),
    _along("index_select index_add index_add_ index_copy index_copy_ index_reduce index_reduce_"),
    _along("index_fill index_fill_", wraps=True),
    Family("take put put_", "index", positions_beyond("index", "self", wraps=True), _flat),
    Family("one_hot", "self", positions_beyond("self", "num_classes"), _one_hot),
    Family(
        "index _unsafe_index index_put index_put_ _index_put_impl_ _unsafe_index_put",
        "indices",
        _IS_ON_DEVICE & subscripts_beyond("indices", "self", in_brackets=False),
        _listed,
    ),
    Family(
        "__getitem__ __setitem__",
        "index",
        _IS_ON_DEVICE & subscripts_beyond("index", "self", in_brackets=True),
        _bracketed,
    ),
)
