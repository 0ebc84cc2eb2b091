"""Labels and lengths of sequences, which kernels use as addresses."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking import scanning
from safetensorops._checking.integers import INT64_MAX, as_integers
from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import entry, first, may_read, reads_values, values_of
from safetensorops._compat import kernels
from safetensorops._compat.tensors import storage_of, unobserved
from safetensorops._findings import UnsafeIndexError
from safetensorops._guards.operators.windows import per_axis
from safetensorops._hooks.positional import (
    TRUE_FLAG,
    Trigger,
    holds_beyond,
    holds_outside,
    is_empty,
    is_false,
    out_of_order,
)

CTC_LABELS = Rule(
    "ctc-labels",
    summary="A CTC target holds a label that is not one of the classes.",
    explanation="The kernel uses each label as an offset into the log-probabilities and their gradient, unchecked. "
    "A label that is one too large gives a plausible wrong loss; a wilder one crashes.",
    remedy="keep labels below log_probs.size(-1), which counts the blank, and padding beyond target_lengths",
)

PACKED_SEQUENCE = Rule(
    "packed-sequence",
    summary="The lengths or batch sizes of a packed sequence do not describe its data.",
    explanation="Packing accepts lengths beyond the padded input, and gives batch sizes that promise more data "
    "than there is. Unpacking writes past its list of lengths if batch sizes are negative or grow.",
    remedy="clamp the lengths to the padded length, and build packed sequences with pack_padded_sequence",
)


@reads_values(CTC_LABELS, *kernels.CTC_LOSS, of=(1, "targets"), when=holds_beyond((1, "targets"), (0, "log_probs"), -1))
def check_labels(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *args: Any, **kwargs: Any
) -> None:
    if storage_of(log_probs) is None or log_probs.dim() < 2 or not may_read(CTC_LABELS, targets):
        return
    classes = log_probs.size(-1)
    with unobserved():
        if not targets.numel() or targets.dim() not in (1, 2) or targets.is_complex():
            return
        labels = targets.long()
        least, largest = labels.aminmax()
        if least.item() >= 0 and largest.item() < classes:
            return
        used = _labels_in_use(labels, _lengths(input_lengths), _lengths(target_lengths))
        if used is not None and (stray := first(used & ((labels < 0) | (labels >= classes)))) is not None:
            scanning.report(CTC_LABELS, targets, f"{entry('targets', targets, stray)}, but there are {classes} classes")


def _lengths(given: Any) -> tuple[int, ...] | None:
    if isinstance(given, Tensor):
        return as_integers(given.reshape(-1).tolist()) if may_read(CTC_LABELS, given) else None
    return per_axis(given, len(given)) if isinstance(given, (tuple, list)) and given else None


def _labels_in_use(labels: Tensor, steps: tuple[int, ...] | None, counts: tuple[int, ...] | None) -> Tensor | None:
    """A mask that leaves out padding and the labels of empty inputs; None if torch will reject the lengths."""
    if not steps or not counts or len(steps) != len(counts) or min(counts) < 0 or max(counts) > labels.size(-1):
        return None
    has_input, lengths = torch.tensor(steps, device=labels.device) > 0, torch.tensor(counts, device=labels.device)
    if labels.dim() == 1 and len(counts) > 1:  # the targets are concatenated
        return has_input.repeat_interleave(lengths) if sum(counts) == len(labels) else None
    used = torch.arange(labels.size(-1), device=labels.device) < (lengths * has_input)[:, None]
    return used.view(labels.shape) if used.numel() == labels.numel() else None


def _too_long(dim: int) -> Trigger:
    return holds_beyond((1, "lengths"), (0, "input"), dim, as_lengths=True)


@PACKED_SEQUENCE.before(
    kernels.PACK_SEQUENCE, when=(TRUE_FLAG & _too_long(1)) | (is_false(2, "batch_first") & _too_long(0))
)
def check_lengths(input: Tensor, lengths: Tensor, batch_first: Any) -> None:
    if storage_of(input) is None or input.dim() < 2 or not _is_host_vector(lengths):
        return
    longest, steps = max(values_of(lengths), default=0), input.size(1 if batch_first else 0)
    if longest > steps:
        PACKED_SEQUENCE.report(
            f"a length is {longest}, but the padded input {tuple(input.shape)} has {steps} steps",
            error=UnsafeIndexError,
        )


@PACKED_SEQUENCE.before(
    kernels.UNPACK_SEQUENCE,
    when=holds_outside(1, "batch_sizes", 0, INT64_MAX) | out_of_order(1, "batch_sizes", ascending=False),
)
def check_batch_sizes(data: Tensor, batch_sizes: Tensor, *args: Any, **kwargs: Any) -> None:
    if not _is_host_vector(batch_sizes):
        return
    for step, (earlier, size) in enumerate(pairwise([INT64_MAX, *values_of(batch_sizes)])):
        if not 0 <= size <= earlier:
            PACKED_SEQUENCE.report(f"batch_sizes[{step}] is {size}, but batch sizes can only shrink, and stop at 0")
            return


@PACKED_SEQUENCE.before("torch.lstm", "torch.gru", "torch.rnn_tanh", "torch.rnn_relu", when=is_empty(1, "batch_sizes"))
def check_there_are_steps(data: Tensor, batch_sizes: Any, *args: Any, **kwargs: Any) -> None:
    # For padded input the second argument is a state, and so is no vector of integers.
    if _is_host_vector(batch_sizes) and not batch_sizes.numel():
        PACKED_SEQUENCE.report("batch_sizes is empty")


def _is_host_vector(value: Any) -> bool:
    return scanning.can_scan(value) and value.is_cpu and value.dim() == 1 and value.dtype == torch.int64
