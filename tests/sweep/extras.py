"""Valid calls of public functions for which torch's database has no entry."""

from functools import partial, reduce

import torch
import torch.nn.functional as F

from tests.sweep.calls import Call


def x(*shape):
    return torch.rand(shape).add(0.5).requires_grad_()


def c(*shape):
    return x(*shape).detach()


def i(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def q(*shape):
    return torch.quantize_per_tensor(c(*shape), 0.1, 0, torch.quint8)


def given(*args, **kwargs):
    return args, kwargs


def _cell(gates, state):
    return [given(x(2, 3), state, x(4 * gates, 3), x(4 * gates, 4), x(4 * gates), x(4 * gates))]


def _layer(gates, state):
    options = [x(4 * gates, 3), x(4 * gates, 4), x(4 * gates), x(4 * gates)], True, 1, 0.0, True, False
    return [given(x(5, 2, 3), state, *options, False), given(x(5, 3), i(2, 2, 1), state, *options)]


def _observer(channels):
    statistics = c(channels), c(channels) + 2, c(channels), torch.zeros(channels, dtype=torch.int32)
    return [given(x(3, 4), i(1), i(1), *statistics, 0.01, 0, 255, 0, channels > 1, False)]


def _sparse():
    return torch.eye(3, 4).to_sparse()


def _densely(make):
    return lambda *args, **kwargs: make(*args, **kwargs).to_dense()


# A path below torch, and what makes the arguments of its samples.
ARGUMENTS = {
    "Tensor.copy_": lambda: [given(c(3, 4), c(3, 4)), given(q(3, 4), c(3, 4))],
    "Tensor.fill_diagonal_": lambda: [given(c(5, 3), 1.0, True), given(c(3, 3, 3), 1.0)],
    "Tensor.random_": lambda: [given(i(1, 2), 0, 5), given(c(3), 5)],
    "Tensor.sparse_mask": lambda: [given(x(3, 4), _sparse())],
    "Tensor.to_sparse_bsr": lambda: [given(c(4, 6), (2, 3)), given(c(4, 6).to_sparse_csr(), (2, 3))],
    "Tensor.to_sparse_bsc": lambda: [given(c(4, 6), (2, 3)), given(c(4, 6).to_sparse(), (2, 3))],
    "Tensor.to_sparse_csr": lambda: [given(c(2, 4, 6), 1)],
    "affine_grid_generator": lambda: [given(x(2, 2, 3), [2, 1, 4, 5], True)],
    "batch_norm": lambda: [given(x(2, 3, 4), x(3), x(3), c(3), c(3), t, 0.1, 1e-5, False) for t in (True, False)],
    "batch_norm_update_stats": lambda: [given(c(2, 3, 4), c(3), c(3), 0.1)],
    "binomial": lambda: [given(c(3) * 50, c(3) / 2)],
    "choose_qparams_optimized": lambda: [given(c(16), 16, 20, 0.16, 4)],
    "conv_tbc": lambda: [given(x(5, 2, 3), x(3, 3, 4), x(4), 1)],
    "convolution": lambda: [
        given(x(2, 4, 5, 5), x(4, 4 // groups, 3, 3), x(4), [1, 2], [0, 0], [1, 1], transposed, [0, 0], groups)
        for transposed in (False, True)
        for groups in (1, 2)
    ],
    "embedding_bag": lambda: [given(x(5, 3), i(0, 4, 2), i(0, 2), False, mode) for mode in range(3)],
    "embedding_renorm_": lambda: [given(c(5, 3), i(0, 4), 1.0, 2.0)],
    "fake_quantize_per_channel_affine": lambda: [given(x(2, 3), c(3), i(0, 1, 2, dtype=torch.int32), 1, 0, 255)],
    "fake_quantize_per_tensor_affine": lambda: [
        given(x(2, 3), 0.1, 1, 0, 255),
        given(x(2, 3), c(1), i(1, dtype=torch.int32), 0, 255),
    ],
    "fft.fftfreq": lambda: [given(5, 0.5)],
    "fused_moving_avg_obs_fake_quant": lambda: _observer(1) + _observer(3),
    "group_norm": lambda: [given(x(2, 4, 3), 2, x(4), x(4))],
    "gru": lambda: _layer(3, x(1, 2, 4)),
    "gru_cell": lambda: _cell(3, x(2, 4)),
    "hann_window": lambda: [given(5, True)],
    "hspmm": lambda: [given(_sparse(), c(4, 2))],
    "instance_norm": lambda: [given(x(2, 3, 4), x(3), x(3), c(3), c(3), t, 0.1, 1e-5, False) for t in (True, False)],
    "kaiser_window": lambda: [given(5, True, 12.0)],
    "lstm": lambda: _layer(4, [x(1, 2, 4), x(1, 2, 4)]),
    "lstm_cell": lambda: _cell(4, [x(2, 4), x(2, 4)]),
    "mkldnn_convolution": lambda: [given(c(2, 4, 5, 5), c(4, 2, 3, 3), c(4), [1, 1], [1, 2], [1, 1], 2)],
    "native_channel_shuffle": lambda: [given(c(2, 4, 3, 3), 2)],
    "native_dropout": lambda: [given(x(2, 3), 0.5, True)],
    "nn.functional.affine_grid": lambda: [given(x(2, 2, 3), [2, 1, 4, 5]), given(x(2, 3, 4), [2, 1, 3, 4, 5])],
    "nn.functional.fold": lambda: [given(x(2, 8, 12), (4, 5), (2, 2), 1, 0, 1)],
    "nn.functional.gumbel_softmax": lambda: [given(x(2, 3), 1.0, True, dim=1)],
    "nn.functional.lp_pool2d": lambda: [given(x(1, 2, 5, 5), 2.0, 2, 1)],
    "nn.grad.conv2d_input": lambda: [given((2, 4, 5, 5), c(6, 2, 3, 3), c(2, 6, 3, 3), 2, 1, 1, 2)],
    "nn.grad.conv2d_weight": lambda: [given(c(2, 4, 5, 5), (6, 2, 3, 3), c(2, 6, 3, 3), 2, 1, 1, 2)],
    "nn.utils.rnn.pack_padded_sequence": lambda: [given(x(4, 3, 2), i(4, 2, 1), False, True)],
    "nn.utils.rnn.pad_sequence": lambda: [given([x(4, 2), x(2, 2)], True, 0.0)],
    "norm_except_dim": lambda: [given(x(2, 3, 4), 2, 1)],
    "poisson": lambda: [given(c(3) * 20)],
    "quantize_per_channel": lambda: [given(c(2, 3), c(3), i(0, 1, 2), 1, torch.quint8)],
    "quantize_per_tensor": lambda: [
        given(c(2, 3), 0.1, 1, torch.quint8),
        given([c(2, 3), c(2)], c(2), i(0, 1), torch.quint8),
    ],
    "quantize_per_tensor_dynamic": lambda: [given(c(2, 3), torch.quint8, False)],
    "quantized_batch_norm": lambda: [given(q(2, 3, 4, 4), c(3), c(3), c(3), c(3), 1e-5, 0.1, 2)],
    "quantized_max_pool2d": lambda: [given(q(1, 2, 5, 5), [2, 2], [1, 1], [1, 1], [1, 1], False)],
    "randperm": lambda: [given(5)],
    "range": lambda: [given(0, 5, 2), given(0.0, 5.0, 0.5)],
    "rnn_tanh": lambda: _layer(1, x(1, 2, 4)),
    "rnn_tanh_cell": lambda: _cell(1, x(2, 4)),
    "smm": lambda: [given(_sparse(), c(4, 2))],
    "sparse.addmm": lambda: [given(x(3, 2), s, x(4, 2)) for s in (_sparse(), _sparse().to_sparse_csr())],
    "sparse.softmax": lambda: [given(_sparse(), 1)],
    "sparse.spdiags": lambda: [given(c(2, 3), i(0, -1), (3, 3))],
    "sparse.sum": lambda: [given(_sparse(), [1])],
    "sspaddmm": lambda: [given(torch.eye(3, 2).to_sparse(), _sparse(), c(4, 2))],
    "unsafe_split_with_sizes": lambda: [given(x(5, 2), [2, 3], 0)],
}

# Calls that take more than one step, or that a path does not name.
PROGRAMS = {
    "sparse_coo_tensor": (_densely(torch.sparse_coo_tensor), lambda: [given(i([0, 1], [2, 0]), c(2), (2, 3))]),
    "sparse_csr_tensor": (_densely(torch.sparse_csr_tensor), lambda: [given(i(0, 1, 2), i(2, 0), c(2), (2, 3))]),
    "quantized.adaptive_avg_pool2d": (F.adaptive_avg_pool2d, lambda: [given(q(1, 2, 5, 5), (2, 3))]),
    "quantized.avg_pool2d": (F.avg_pool2d, lambda: [given(q(1, 2, 5, 5), (2, 3), (1, 2), (1, 1), True, True, 2)]),
    "quantized.cat": (torch.cat, lambda: [given([q(1, 2, 3, 3), q(1, 2, 3, 3)], 1)]),
    "quantized.interpolate": (
        F.interpolate,
        lambda: [given(q(1, 2, 4, 4), (3, 7), mode=mode) for mode in ("nearest", "bilinear")],
    ),
    "quantized.pad": (F.pad, lambda: [given(q(1, 2, 4, 4), (1, 2, 1, 0), mode) for mode in ("constant", "reflect")]),
    "weight_norm": (torch._weight_norm, lambda: [given(x(3, 4), x(3, 1), 0), given(x(3, 4), x(1, 4), 1)]),
    "nn.functional.interpolate.antialias": (
        partial(F.interpolate, antialias=True),
        lambda: [
            given(image, mode=mode, **target)
            for image in (x(1, 3, 6, 9), c(1, 3, 6, 9).mul(100).byte())
            for mode in ("bilinear", "bicubic")
            for target in ({"size": (4, 5)}, {"scale_factor": (0.6, 1.7)})
        ],
    ),
}


def extras():
    """The same as `samples.database`, for these functions."""
    found = {
        path: (reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch), make)
        for path, make in ARGUMENTS.items()
    }
    return {name: partial(_samples, *entry) for name, entry in (found | PROGRAMS).items() if entry[0] is not None}


def _samples(function, make_arguments, seed):
    torch.default_generator.manual_seed(seed)
    return {f"#{index}": Call(function, *arguments) for index, arguments in enumerate(make_arguments())}
