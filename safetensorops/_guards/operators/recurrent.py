"""LSTM and GRU kernels that are given weights or states of the wrong shape. Plain RNN kernels check theirs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from safetensorops._checking.relations import PASS_AT_THESE_SIZES, by_relations
from safetensorops._checking.rule import PASS_UNCACHED, Fault, Rule, Verdict
from safetensorops._checking.scanning import can_scan_on_host, values_of
from safetensorops._findings import UnsafeIndexError
from safetensorops._guards.operators.contracts.clauses import condition
from safetensorops._operators.call import Call

RNN_SHAPES = Rule(
    "rnn-shapes",
    summary="The weights, states and input of an LSTM or GRU do not fit one another.",
    explanation="The layers check only part of this, and less for packed input. The oneDNN kernel then reads and "
    "writes by the sizes of one tensor in the memory of another, and the plain kernel splits its gates into too "
    "few pieces and uses the missing ones.",
    remedy="give input of the layer's input_size, and states of shape (layers * directions, batch, hidden_size)",
)

_LSTM_GATES, _GRU_GATES = 4, 3
_ONEDNN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@RNN_SHAPES.requires("aten::lstm_cell", "aten::gru_cell")
def check_cell(input: Tensor, hx: Tensor | Sequence[Tensor], w_ih: Tensor, w_hh: Tensor) -> str | Fault | None:
    states, gates = ([hx], _GRU_GATES) if isinstance(hx, Tensor) else (hx, _LSTM_GATES)
    if not states or not isinstance(states[0], Tensor):
        return None
    if (state := states[0]).dim() > 2:
        return Fault(
            f"the state reaches the cell with shape {tuple(state.shape)}, beside input {tuple(input.shape)}",
            remedy="give the input and the state a batch dimension each, or give neither one",
        )
    if not input.is_cpu or (state.dim(), w_ih.dim(), w_hh.dim()) != (2, 2, 2):
        return None
    # Only so few rows can be split into fewer pieces than there are gates.
    if min(w_ih.size(0), w_hh.size(0)) <= gates * gates and w_hh.size(0) != gates * state.size(1):
        return f"w_hh is {tuple(w_hh.shape)}, but the state needs {gates * state.size(1)} rows"
    return None


@condition(RNN_SHAPES)
@by_relations("params")
def check_gru(call: Call, /, hx: Tensor) -> Verdict:
    if not (stack := _Stack.of(call, [hx])):
        return None
    if fault := stack.fault(_GRU_GATES):
        return Fault(fault, error=UnsafeIndexError)  # as torch's own error is for some weights
    return None if stack.layers else PASS_AT_THESE_SIZES


@condition(RNN_SHAPES)
@by_relations("params")
def check_lstm(call: Call, /, hx: Sequence[Tensor]) -> Verdict:
    if len(hx) != 2 or not (stack := _Stack.of(call, hx)):
        return None
    if not (fault := stack.fault(_LSTM_GATES)):
        if not (fault := stack.onednn_fault()):
            is_plain = stack.layers and stack.batch_sizes is None and hx[0].shape == hx[1].shape
            return None if is_plain else PASS_AT_THESE_SIZES
        if not stack.reaches_onednn():
            return PASS_UNCACHED
    return Fault(fault, error=UnsafeIndexError)  # as torch's own error is for some states


def _short_bias(biases: Sequence[Tensor], rows: int) -> str | None:
    is_short = biases and max(bias.numel() for bias in biases) < rows
    return f"a bias is {tuple(biases[0].shape)}, but the gates need {rows} entries" if is_short else None


class _Stack:
    """One call of a stack of recurrent layers."""

    def __init__(self, call: Call, input: Tensor, states: Sequence[Tensor]) -> None:
        self.call, self.input, self.states = call, input, states
        self.batch_sizes: Tensor | None = call.arguments.get("batch_sizes")
        self.directions = 2 if call["bidirectional"] else 1
        self.output_size, self.hidden_size = states[0].size(-1), states[-1].size(-1)
        self.is_projected = self.output_size != self.hidden_size
        step = 2 + 2 * bool(call["has_biases"]) + self.is_projected
        params = call["params"][: step * self.directions * call["num_layers"]]
        self.layers = [params[start : start + step] for start in range(0, len(params) - step + 1, step)]

    @classmethod
    def of(cls, call: Call, states: Sequence[Tensor]) -> _Stack | None:
        """None if the call is not on the host, or is so malformed that torch will reject it."""
        input, dims = (call["data"], 2) if "data" in call.arguments else (call["input"], 3)
        if not all(isinstance(each, Tensor) for each in (input, *states, *call["params"])):
            return None
        is_plausible = input.is_cpu and input.dim() >= dims and all(state.dim() >= 3 for state in states)
        return cls(call, input, states) if is_plausible else None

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
        if self.input.dtype not in _ONEDNN_DTYPES or self.is_projected or not self.input.numel():
            return None
        if self.batch_sizes is None:
            batch = self.input.size(0 if self.call["batch_first"] else 1)
        else:
            batch, remainder = divmod(self.input.size(0), self.batch_sizes.numel() or 1)
            if remainder:
                return None  # it takes only sequences of equal length
        if self.input.dim() > 3:
            return f"the input is {tuple(self.input.shape)}, but must have three dimensions"
        for state in self.states:
            if state.size(1) != batch:
                return f"the input has a batch of {batch}, but a state is {tuple(state.shape)}"
        faults = (_short_bias(biases, _LSTM_GATES * self.hidden_size) for _, _, *biases in self.layers)
        return next(filter(None, faults), None)

    def reaches_onednn(self) -> bool:
        if not (torch.backends.mkldnn.enabled and torch.backends.mkldnn.is_available()):
            return False
        if self.batch_sizes is None:
            return True
        sizes = (
            values_of(self.batch_sizes) if can_scan_on_host(self.batch_sizes) and self.batch_sizes.dim() == 1 else []
        )
        return bool(sizes) and sizes[0] == sizes[-1]
