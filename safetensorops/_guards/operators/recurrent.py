"""LSTM and GRU kernels that are given weights or states of the wrong shape. Plain RNN kernels check theirs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._checking.scanning import can_scan, values_of
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import UnsafeIndexError
from safetensorops._hooks.positional import more_dims, odd_recurrence, on_host, size_at_most

RNN_SHAPES = Rule(
    "rnn-shapes",
    summary="The weights, states and input of an LSTM or GRU do not fit one another.",
    explanation="The layers check only part of this, and less for packed input. The oneDNN kernel then reads and "
    "writes by the sizes of one tensor in the memory of another, and the plain kernel splits its gates into too "
    "few pieces and uses the missing ones.",
    remedy="give input of the layer's input_size, and states of shape (layers * directions, batch, hidden_size)",
)

_PADDED_SIGNATURE = (
    "input",
    "hx",
    "params",
    "has_biases",
    "num_layers",
    "dropout",
    "train",
    "bidirectional",
    "batch_first",
)
_PACKED_SIGNATURE = ("data", "batch_sizes", *_PADDED_SIGNATURE[1:-1])
_ONEDNN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _guard_cell(target: str, gates: int) -> None:
    too_few_rows = size_at_most(2, "w_ih", 0, gates * gates) | size_at_most(3, "w_hh", 0, gates * gates)

    @RNN_SHAPES.before(target, when=more_dims(1, "hx", 2) | (too_few_rows & on_host(0, "input")))
    def check_cell(input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *args: Any, **kwargs: Any) -> None:
        state = hx[0] if isinstance(hx, (tuple, list)) and hx else hx
        if not _are_dense(input, state, w_ih, w_hh):
            return
        if state.dim() > 2:
            RNN_SHAPES.report(
                f"the state reaches the cell with shape {tuple(state.shape)}, beside input {tuple(input.shape)}",
                remedy="give the input and the state a batch dimension each, or give neither one",
            )
        elif state.dim() == 2 and w_hh.dim() == 2 and w_hh.size(0) != gates * state.size(1):
            RNN_SHAPES.report(f"w_hh is {tuple(w_hh.shape)}, but the state needs {gates * state.size(1)} rows")


_guard_cell("torch.lstm_cell", gates=4)
_guard_cell("torch.gru_cell", gates=3)


@RNN_SHAPES.before("torch.lstm", when=on_host(0) & odd_recurrence(gates=4))
def check_lstm(*args: Any, **kwargs: Any) -> None:
    if (stack := _Stack.of(args, kwargs, states=2)) and (fault := stack.fault(4) or stack.onednn_fault()):
        RNN_SHAPES.report(fault, error=UnsafeIndexError)  # as torch's own error is for some states


@RNN_SHAPES.before("torch.gru", when=on_host(0) & odd_recurrence(gates=3))
def check_gru(*args: Any, **kwargs: Any) -> None:
    if (stack := _Stack.of(args, kwargs, states=1)) and (fault := stack.fault(3)):
        RNN_SHAPES.report(fault)


def _are_dense(*values: Any) -> bool:
    return all(storage_of(value) is not None for value in values)


class _Stack:
    """One call of a stack of recurrent layers."""

    def __init__(self, call: dict[str, Any], input: Tensor, states: Sequence[Tensor]) -> None:
        self.call, self.input, self.states = call, input, states
        self.directions = 2 if call["bidirectional"] else 1
        self.output_size, self.hidden_size = states[0].size(-1), states[-1].size(-1)
        self.is_projected = self.output_size != self.hidden_size
        step = 2 + 2 * bool(call["has_biases"]) + self.is_projected
        params = call["params"][: step * self.directions * call["num_layers"]]
        self.layers = [params[start : start + step] for start in range(0, len(params) - step + 1, step)]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any], states: int) -> _Stack | None:
        """None if the call is not on the host, or is so malformed that torch will reject it."""
        is_packed = isinstance(args[3], (tuple, list)) if len(args) > 3 else "batch_first" not in kwargs
        names = _PACKED_SIGNATURE if is_packed else _PADDED_SIGNATURE
        call = dict(zip(names, args, strict=False), **kwargs)
        if call.keys() != set(names) or type(call["num_layers"]) is not int:
            return None
        input, params = call[names[0]], call["params"]
        hx = call["hx"] if isinstance(call["hx"], (tuple, list)) else [call["hx"]]
        if not _are_dense(input) or not input.is_cpu or input.dim() < (2 if is_packed else 3):
            return None
        if len(hx) != states or not isinstance(params, (tuple, list)):
            return None
        if not all(isinstance(each, Tensor) for each in (*hx, *params)):
            return None
        return cls(call, input, hx) if all(state.dim() >= 3 for state in hx) else None

    def fault(self, gates: int) -> str | None:
        if any(state.dim() > 3 for state in self.states):
            return f"the state is {tuple(self.states[0].shape)}, but must have three dimensions"
        if len(self.states[-1]) < len(self.states[0]):
            return f"h_0 is {tuple(self.states[0].shape)}, but c_0 is {tuple(self.states[-1].shape)}"
        rows, width = gates * self.hidden_size, self.input.size(-1)
        for index, (w_ih, w_hh, *_) in enumerate(self.layers):
            layer = index // self.directions
            columns = self.output_size * self.directions if layer else width
            for name, weight, needed in (
                ("weight_ih", w_ih, (rows, columns)),
                ("weight_hh", w_hh, (rows, self.output_size)),
            ):
                if weight.shape != needed:
                    return (
                        f"{name} of layer {layer} is {tuple(weight.shape)}, but input of {width} features and "
                        f"a state of {self.hidden_size} need {needed}"
                    )
        return None

    def onednn_fault(self) -> str | None:
        """What only the oneDNN kernel gets wrong. The plain one broadcasts, or raises."""
        batch = self._even_batch()
        has_onednn = torch.backends.mkldnn.enabled and torch.backends.mkldnn.is_available()
        suits_onednn = self.input.dtype in _ONEDNN_DTYPES and not self.is_projected and self.input.numel() > 0
        if batch is None or not (has_onednn and suits_onednn):
            return None
        if self.input.dim() > 3:
            return f"the input is {tuple(self.input.shape)}, but must have three dimensions"
        for state in self.states:
            if state.size(1) != batch:
                return f"the input has a batch of {batch}, but a state is {tuple(state.shape)}"
        for _, _, *biases in self.layers:
            if biases and max(bias.numel() for bias in biases) < 4 * self.hidden_size:
                return f"a bias is {tuple(biases[0].shape)}, but the gates need {4 * self.hidden_size} entries"
        return None

    def _even_batch(self) -> int | None:
        """The number of sequences, if all are equally long."""
        if "batch_first" in self.call:
            return self.input.size(0 if self.call["batch_first"] else 1)
        batch_sizes = self.call["batch_sizes"]
        if not can_scan(batch_sizes) or not batch_sizes.is_cpu or batch_sizes.dim() != 1:
            return None
        sizes = values_of(batch_sizes)
        return sizes[0] if sizes and sizes[0] == sizes[-1] else None
