"""Values that a graph has saved are replaced before backward, and autograd is not told."""

from __future__ import annotations

import threading
import zlib
from collections import deque
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops import _hooks
from safetensorops._checking import causes
from safetensorops._checking.rule import Rule
from safetensorops._compat import autograd
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.triggers import held
from safetensorops._memory import entry_points
from safetensorops._memory.geometry import bytes_needed
from safetensorops._system import raw_memory

REPLACED_VALUES = Rule(
    "replaced-values",
    summary="Backward uses a tensor whose values were replaced by `.data =` after forward had saved it.",
    explanation="An in-place op bumps a version, so that backward can tell. `.data =` does not, and torch's own "
    "vector_to_parameters and Module.to use it. This rule takes a checksum at the assignment, and compares it "
    "when backward needs the tensor: swapping values out and back in stays allowed.",
    remedy="run backward first, or put the old values back before it",
    strict=True,
    unsupported=autograd.why_no_saved_tensors,
)


class _Replacement(NamedTuple):
    thread: threading.Thread
    sequence_number: int
    checksum: object
    place: str | None


_TENSORS_REMEMBERED, _REPLACEMENTS_REMEMBERED = 50_000, 8
# An entry may outlive its tensor. That is harmless: a later tensor at its address is only saved by later nodes.
_replacements: dict[int, deque[_Replacement]] = {}


@REPLACED_VALUES.before(entry_points.SET_DATA, when=held("tensor"))
def remember_values(tensor: Tensor, value: Any, /) -> None:
    history = _replacements.pop(autograd.identity(tensor), None) or deque(maxlen=_REPLACEMENTS_REMEMBERED)
    _replacements[autograd.identity(tensor)] = history
    moment = threading.current_thread(), autograd.next_sequence_number()
    if not history or history[-1][:2] != moment:  # otherwise no node has seen the present values
        history.append(_Replacement(*moment, _checksum(tensor), causes.here()))
    if len(_replacements) > _TENSORS_REMEMBERED:
        _replacements.pop(next(iter(_replacements)), None)


@REPLACED_VALUES.before(autograd.RUN_BACKWARD)
def watch_backward(_: Any, tensors: Any, *__: Any, **___: Any) -> None:
    if _replacements:  # hooks may still swap values, in either direction, before a node runs
        check = REPLACED_VALUES.as_callback(partial(_check_saved_values, threading.current_thread()))
        autograd.before_nodes(filter(autograd.saved_by, autograd.nodes_behind(tensors)), check, _hooks.on_call_exit)


def _check_saved_values(thread: threading.Thread, node: autograd.Node) -> None:
    """Sequence numbers order a node only against the assignments of its own thread, which is taken to call backward."""
    for tensor in autograd.saved_by(node):
        history = list(_replacements.get(autograd.identity(tensor), ()))
        first = next(
            (
                entry
                for entry in history
                if entry.thread is thread and entry.sequence_number > autograd.sequence_number(node)
            ),
            None,
        )
        is_complete = len(history) < _REPLACEMENTS_REMEMBERED or first is not history[0]
        if (
            first is not None
            and is_complete
            and first.checksum is not None
            and _checksum(tensor) not in (None, first.checksum)
        ):
            REPLACED_VALUES.report(
                f"{node.name()} needs a tensor of size {tuple(tensor.shape)} whose values are not those it saved",
                cause=first.place,
            )


def _checksum(tensor: Tensor) -> object:
    """None where the values cannot be read."""
    storage = storage_of(tensor)
    if storage is None or tensor.is_quantized or bytes_needed(tensor) > storage.nbytes():
        return None
    with no_modes_no_grad():
        values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        length = values.numel() * values.element_size()
        return values.shape, length and zlib.crc32(raw_memory.view(values.data_ptr(), length))
