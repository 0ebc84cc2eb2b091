"""The kernels beneath recurrent layers."""

from __future__ import annotations

from typing import Any

import torch

from safetensorops._checking.rule import PASS_UNCACHED
from safetensorops._guards.operators.contracts.clauses import (
    Arguments,
    Clause,
    contiguous,
    contract,
    entries,
    misfit,
    nonempty,
    only_if,
    shapes,
    within,
)
from safetensorops._guards.operators.contracts.rules import OPERAND_SHAPES
from safetensorops._guards.operators.recurrent import check_gru, check_lstm
from safetensorops._guards.operators.sequences import check_there_are_steps

_LSTM = 2


def _onednn_layer(w_ih: str, w_hh: str, b_ih: str, b_hh: str, cell: str) -> tuple[Clause, ...]:
    gates, state = "4*hidden_size", "#N*hidden_size"
    return (
        within("mode", _LSTM, _LSTM),
        within("hidden_size", 1),
        shapes(input="_ N I", **{w_ih: f"{gates} I", w_hh: f"{gates} hidden_size", "hx_": state, cell: state}),
        only_if(lambda has_biases: has_biases, shapes(**{b_ih: f"#{gates}", b_hh: f"#{gates}"})),
        nonempty("input"),
        contiguous(f"input hx_ {cell}"),
    )


contract("mkldnn_rnn_layer", *_onednn_layer("weight0", "weight1", "weight2", "weight3", "cx_"))
contract(
    "mkldnn_rnn_layer_backward",
    *_onednn_layer("weight1", "weight2", "weight3", "weight4", "cx_tmp"),
    shapes(
        input="T N _",
        **dict.fromkeys(("output", "grad_output"), "T N hidden_size"),
        **dict.fromkeys(("hy_", "cy_", "grad_hy", "grad_cy"), "#N*hidden_size"),
    ),
)

# They split the gates into so many pieces, and use each.
contract(
    "_thnn_differentiable_gru_cell_backward", shapes(hx="N H ...", input_gates="N 3*H ...", hidden_gates="N 3*H ...")
)
contract(
    "_thnn_differentiable_lstm_cell_backward", shapes(cx="N H ...", input_gates="N 4*H ...", hidden_gates="N 4*H ...")
)
contract("quantized_lstm_cell quantized::quantized_lstm_cell_dynamic", entries("hx", 2))


def _packs_gates(count: int, bias_name: str) -> Clause:
    def check(arguments: Arguments) -> Any:
        state = arguments["hx"]
        state = next(iter(state), None) if isinstance(state, (tuple, list)) else state
        if state is None or state.dim() != 2:
            return None if state is None else misfit("hx", state, "have 2 dimensions")
        needed = count * state.size(1)
        # Unpacking copies the weight. The bias is not used, but a cell gives it an element for each row.
        if (bias := arguments[bias_name]) is not None and bias.numel() == needed:
            return None
        for name in ("w_ih", "w_hh"):
            if len(weight := torch.ops.quantized.linear_unpack(arguments[name])[0]) != needed:
                return misfit(name, weight, f"have {needed} rows", f"hx {tuple(state.shape)}")
        return PASS_UNCACHED

    return Clause(OPERAND_SHAPES, ("hx", "w_ih", "w_hh", bias_name), check)


contract("quantized::quantized_gru_cell_dynamic", shapes(input="_ _"), _packs_gates(3, "b_ih"))
contract("quantized::quantized_lstm_cell_dynamic", shapes(input="_ _"), _packs_gates(4, "bias_ih"))

contract("lstm", check_lstm)
contract("gru", check_gru)
contract("lstm.data gru.data rnn_tanh.data rnn_relu.data", check_there_are_steps, contiguous("batch_sizes"))
