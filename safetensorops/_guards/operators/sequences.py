"""Labels and lengths of sequences, which kernels use as addresses."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from safetensorops._checking.relations import by_relations
from safetensorops._checking.rule import Fault, Rule
from safetensorops._checking.scanning import entry, first
from safetensorops._findings import UnsafeIndexError
from safetensorops._guards.operators.contracts.clauses import condition
from safetensorops._hooks.triggers import Trigger, holds_beyond, holds_outside, is_true, out_of_order
from safetensorops._operators.integers import INT64_MAX, as_integers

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

Lengths = Tensor | tuple[int, ...]


@condition(
    CTC_LABELS,
    reads_values=("targets", "input_lengths", "target_lengths"),
    when=holds_beyond("targets", "log_probs", -1),
)
def check_labels(log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> str | None:
    if log_probs.dim() < 2 or not targets.numel() or targets.dim() not in (1, 2) or targets.is_complex():
        return None
    classes, labels = log_probs.size(-1), targets.long()
    least, largest = labels.aminmax()
    if least.item() >= 0 and largest.item() < classes:
        return None
    used = _labels_in_use(labels, _listed(input_lengths), _listed(target_lengths))
    if used is None or (stray := first(used & ((labels < 0) | (labels >= classes)))) is None:
        return None
    return f"{entry('targets', targets, stray)}, but there are {classes} classes"


def _listed(lengths: Lengths) -> tuple[int, ...] | None:
    return as_integers(lengths.reshape(-1).tolist() if isinstance(lengths, Tensor) else lengths)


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
    return holds_beyond("lengths", "input", dim, as_lengths=True)


@PACKED_SEQUENCE.requires(
    "aten::_pack_padded_sequence",
    reads_values="lengths",
    when=(is_true("batch_first") & _too_long(1)) | (~is_true("batch_first") & _too_long(0)),
)
def check_lengths(input: Tensor, lengths: Tensor, batch_first: bool) -> Fault | None:
    if input.dim() < 2 or not _is_host_vector(lengths):
        return None
    longest, steps = max(lengths.tolist(), default=0), input.size(1 if batch_first else 0)
    if longest <= steps:
        return None
    fault = f"a length is {longest}, but the padded input {tuple(input.shape)} has {steps} steps"
    return Fault(fault, error=UnsafeIndexError)


@PACKED_SEQUENCE.requires(
    "aten::_pad_packed_sequence",
    reads_values="batch_sizes",
    when=holds_outside("batch_sizes", 0, INT64_MAX) | out_of_order("batch_sizes", ascending=False),
)
def check_batch_sizes(batch_sizes: Tensor) -> str | None:
    sizes = batch_sizes.tolist() if _is_host_vector(batch_sizes) else []
    for step, (earlier, size) in enumerate(pairwise([INT64_MAX, *sizes])):
        if not 0 <= size <= earlier:
            return f"batch_sizes[{step}] is {size}, but batch sizes can only shrink, and stop at 0"
    return None


@condition(PACKED_SEQUENCE)
@by_relations()
def check_there_are_steps(batch_sizes: Tensor) -> str | None:
    return "batch_sizes is empty" if _is_host_vector(batch_sizes) and not batch_sizes.numel() else None


def _is_host_vector(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 1 and tensor.dtype == torch.int64
