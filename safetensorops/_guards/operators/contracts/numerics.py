"""Transforms, solvers, reductions and generators."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetensorops._checking.rule import Fault
from safetensorops._compat.tensors import is_dense
from safetensorops._guards.operators.contracts.clauses import (
    clause,
    contiguous,
    contract,
    dimension,
    entries,
    misfit,
    nonempty,
    only_if,
    shapes,
    within,
    written_flat,
)
from safetensorops._guards.operators.contracts.rules import (
    ARGUMENT_RANGE,
    OPERAND_SHAPES,
)
from safetensorops._hooks.triggers import is_true


@clause(OPERAND_SHAPES)
def _holds_half_the_spectrum(self: Tensor, dim: tuple[int, ...], last_dim_size: int) -> Fault | None:
    if dim and 0 <= dim[-1] < self.dim() and self.size(dim[-1]) != last_dim_size // 2 + 1:
        return misfit("self", self, f"have {last_dim_size // 2 + 1} frequencies", f"last_dim_size={last_dim_size}")
    return None


contract("_fft_c2c", dimension("dim", of="self"))
contract("_fft_r2c", dimension("dim", of="self"), entries("dim", 1))
contract("_fft_c2r", dimension("dim", of="self"), entries("dim", 1), _holds_half_the_spectrum)


@clause(OPERAND_SHAPES)
def _has_real_coefficients(input: Tensor, coefficients: Tensor) -> str | None:
    if not coefficients.is_quantized and coefficients.element_size() < input.element_size() // (1 + input.is_complex()):
        return f"coefficients has dtype {coefficients.dtype}, but input has {input.dtype}"
    return None


contract("_cholesky_solve_helper", shapes(A="*B N N", self="*B N _"))
contract("_compute_linear_combination", shapes(input="K ...", coefficients="_ K"), _has_real_coefficients)
contract(
    "_cummax_helper _cummin_helper",
    shapes(self="*S", values="*S", indices="*S"),
    nonempty("self"),
    dimension("dim", of="self"),
)
contract(
    "median.dim median.dim_values nanmedian.dim nanmedian.dim_values",
    only_if(
        lambda self, dim: -self.dim() <= dim < self.dim() and self.size(dim) > 1 and self.stride(dim) == 0,
        contiguous("self"),
    ),
)


@clause(ARGUMENT_RANGE)
def _step_survives(step: Any, dtype: Any = None, out: Any = None) -> str | None:
    dtype = dtype if out is None else out.dtype
    if (
        isinstance(step, float)
        and 0 < abs(step) < 1
        and dtype is not None
        and not (dtype.is_floating_point or dtype.is_complex)
    ):
        return f"step is {step}, which is 0 in {dtype}"
    return None


contract("range.step range.out", _step_survives)


@clause(OPERAND_SHAPES)
def _writes_its_own_dtype(self: Tensor, out: Tensor) -> str | None:
    if out.dtype == self.dtype or self.is_quantized:
        return None
    return f"out has dtype {out.dtype}, but self has {self.dtype}"


contract("_logcumsumexp.out", _writes_its_own_dtype)

_NOISE = shapes(self="#N", noise="#N", out="#N"), written_flat("noise", test=is_dense)
contract(
    "rrelu_with_noise rrelu_with_noise_",
    *(only_if(lambda training: training, each) for each in _NOISE),
    when=is_true("training"),
)

_SOBOL_BITS, _SOBOL_DIMENSIONS = 30, 21201
_DIRECTIONS = f"dimension {_SOBOL_BITS}"


@clause(ARGUMENT_RANGE)
def _sequence_lasts(n: int, num_generated: int) -> Fault | None:
    if num_generated < 0 or num_generated + n >= 1 << _SOBOL_BITS:
        message = f"{n} more points after {num_generated} lie outside a sequence of 2**{_SOBOL_BITS}"
        return Fault(message, remedy="reset() the engine, or make another with a new seed")
    return None


contract("_sobol_engine_draw", shapes(quasi="dimension", sobolstate=_DIRECTIONS), _sequence_lasts)
contract("_sobol_engine_ff_", shapes(self="dimension", sobolstate=_DIRECTIONS), _sequence_lasts)
contract("_sobol_engine_initialize_state_", shapes(self=_DIRECTIONS), within("dimension", 1, _SOBOL_DIMENSIONS))
contract("_sobol_engine_scramble_", shapes(self=_DIRECTIONS, ltm=f"{_DIRECTIONS} {_SOBOL_BITS}"))
