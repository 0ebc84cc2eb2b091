"""Correct programs to record, for the functions that torch's databases lack."""

from functools import partial, reduce

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def x(*shape):
    return torch.rand(shape).add(0.5).requires_grad_()


def c(*shape):
    return x(*shape).detach()


def i(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def q(*shape):
    return torch.quantize_per_tensor(c(*shape), 0.1, 0, torch.quint8)


def nested(*shapes):
    return torch.nested.nested_tensor([c(*shape) for shape in shapes], requires_grad=True)


def opaque(*shape):
    return c(*shape).to_mkldnn().requires_grad_()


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


def _csr():
    return torch.eye(3, 4).to_sparse_csr().requires_grad_()


def _attention():
    return x(12, 4), x(12), x(4, 4), x(4)


def _fused_step(states, **options):
    steps = [] if "momentum" in options else [[torch.ones(())] * 2]
    return [given(*([c(3, 2), c(5)] for _ in range(2 + states)), *steps, lr=0.1, maximize=False, **options)]


def _adam():
    return _fused_step(3, beta1=0.9, beta2=0.99, weight_decay=0.1, eps=1e-8, amsgrad=True)


def _dense(make):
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
    "_add_relu": lambda: [given(c(2, 3), c(2, 3))],
    "ops.aten._cdist_forward": lambda: [given(x(2, 3, 4), x(2, 5, 4), 3.0, None)],
    "_compute_linear_combination": lambda: [given(c(3, 2, 2), c(4, 3))],
    "_convert_indices_from_coo_to_csr": lambda: [given(i(0, 1, 1, 3), 4)],
    "_convert_indices_from_csr_to_coo": lambda: [given(i(0, 1, 3), i(0, 0, 2))],
    "_fake_quantize_learnable_per_channel_affine": lambda: [given(x(2, 3), x(3), x(3), 1, 0, 255, 1.0)],
    "_fake_quantize_learnable_per_tensor_affine": lambda: [given(x(2, 3), x(1), x(1), 0, 255, 1.0)],
    "_fused_adagrad_": lambda: _fused_step(1, lr_decay=0.1, weight_decay=0.1, eps=1e-8),
    "_fused_adam_": _adam,
    "_fused_adamw_": _adam,
    "_fused_sgd_": lambda: _fused_step(
        1, weight_decay=0.1, momentum=0.9, dampening=0.0, nesterov=False, is_first_step=False
    ),
    "_grid_sampler_2d_cpu_fallback": lambda: [given(x(2, 3, 4, 5), x(2, 3, 2, 2) - 1, m, 0, False) for m in range(3)],
    "_masked_softmax": lambda: [given(x(2, 3, 4, 4), c(2, 3, 4, 4) > 1, 3, 2), given(x(2, 3, 4, 4), c(2, 4) > 1, 3, 1)],
    "_native_multi_head_attention": lambda: [given(*[c(2, 3, 4)] * 3, 4, 2, *_attention())],
    "_nested_from_padded": lambda: [given(x(2, 3, 4), i([2, 4], [3, 4]))],
    "_nested_tensor_from_mask": lambda: [given(c(2, 3, 4), i([1, 1, 0], [1, 1, 1]).bool())],
    "_nested_view_from_buffer": lambda: [given(x(20), i([2, 4], [3, 4]), i([4, 1], [4, 1]), i(0, 8))],
    "_sample_dirichlet": lambda: [given(x(2, 3))],
    "_sobol_engine_draw": lambda: [given(i(0, 0), 4, torch.ones(2, 30).long(), 2, 0, torch.float32)],
    "_sobol_engine_ff_": lambda: [given(i(0, 0), 4, torch.ones(2, 30).long(), 2, 0)],
    "_sobol_engine_initialize_state_": lambda: [given(torch.zeros(2, 30).long(), 2)],
    "_sobol_engine_scramble_": lambda: [given(torch.ones(2, 30).long(), torch.ones(2, 30, 30).long(), 2)],
    "_standard_gamma": lambda: [given(x(2, 3))],
    "_transform_bias_rescale_qkv": lambda: [given(c(2, 3, 12), c(12), 2)],
    "_weight_int8pack_mm": lambda: [given(c(2, 32), c(4, 32).char(), c(4))],
    "_weight_int4pack_mm_for_cpu": lambda: [given(c(2, 32), c(16, 16).byte(), 32, c(1, 16, 2))],
    "_convert_weight_to_int4pack_for_cpu": lambda: [given(c(16, 32).int(), 2)],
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
    "sparse_coo_tensor": (_dense(torch.sparse_coo_tensor), lambda: [given(i([0, 1], [2, 0]), c(2), (2, 3))]),
    "sparse_csr_tensor": (_dense(torch.sparse_csr_tensor), lambda: [given(i(0, 1, 2), i(2, 0), c(2), (2, 3))]),
    "quantized.adaptive_avg_pool2d": (F.adaptive_avg_pool2d, lambda: [given(q(1, 2, 5, 5), (2, 3))]),
    "quantized.avg_pool2d": (F.avg_pool2d, lambda: [given(q(1, 2, 5, 5), (2, 3), (1, 2), (1, 1), True, True, 2)]),
    "quantized.cat": (torch.cat, lambda: [given([q(1, 2, 3, 3), q(1, 2, 3, 3)], 1)]),
    "quantized.interpolate": (
        F.interpolate,
        lambda: [given(q(1, 2, 4, 4), (3, 7), mode=mode) for mode in ("nearest", "bilinear")],
    ),
    "quantized.pad": (F.pad, lambda: [given(q(1, 2, 4, 4), (1, 2, 1, 0), mode) for mode in ("constant", "reflect")]),
    "opaque.adaptive_avg_pool2d": (F.adaptive_avg_pool2d, lambda: [given(opaque(1, 2, 4, 4), 2)]),
    "opaque.avg_pool2d": (_dense(F.avg_pool2d), lambda: [given(opaque(1, 2, 4, 4), 2)]),
    "opaque.avg_pool3d": (_dense(F.avg_pool3d), lambda: [given(opaque(1, 2, 4, 4, 4), 2)]),
    "opaque.linear": (_dense(F.linear), lambda: [given(opaque(2, 3), x(4, 3), x(4))]),
    "opaque.max_pool2d": (_dense(F.max_pool2d), lambda: [given(opaque(1, 2, 4, 4), 2)]),
    "opaque.max_pool3d": (_dense(F.max_pool3d), lambda: [given(opaque(1, 2, 4, 4, 4), 2)]),
    "nested.matmul": (torch.matmul, lambda: [given(nested((2, 3), (4, 3)), nested((3, 2), (3, 5)))]),
    "nested.padded": (torch.nested.to_padded_tensor, lambda: [given(nested((2, 3), (4, 3)), 0.0, (2, 5, 3))]),
    "nested.softmax": (torch.softmax, lambda: [given(nested((2, 3), (4, 3)), 2)]),
    "padded_to_jagged": (aten._padded_dense_to_jagged_forward, lambda: [given(c(2, 3, 4), [i(0, 2, 5)], 5)]),
    "jagged_to_padded": (aten._jagged_to_padded_dense_forward, lambda: [given(c(5, 4), [i(0, 2, 5)], [3], 0.0)]),
    "sparse.mm.reduce": (torch.sparse.mm, lambda: [given(_csr(), x(4, 2), how) for how in ("sum", "mean", "amax")]),
    "sparse.log_softmax": (_dense(torch.sparse.log_softmax), lambda: [given(_sparse().requires_grad_(), 1)]),
    "sparse.softmax.backward": (_dense(torch.sparse.softmax), lambda: [given(_sparse().requires_grad_(), 1)]),
    "sparse.sum.backward": (_dense(torch.sparse.sum), lambda: [given(_sparse().requires_grad_(), [1])]),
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


def extra_programs():
    by_path = [(reduce(getattr, path.split("."), torch), make) for path, make in ARGUMENTS.items()]
    for function, make_arguments in (*by_path, *PROGRAMS.values()):
        for args, kwargs in make_arguments():
            yield partial(function, *args, **kwargs)


def vision_programs():
    from torchvision import ops

    boxes = torch.tensor([[0, 0.5, 1, 4, 3], [1, 1, 0, 5, 4.5]])
    for dtype in (torch.float32, torch.float64):
        for pool in (ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool):
            yield partial(pool, x(2, 4, 5, 6).to(dtype), boxes.to(dtype), 2)
            yield partial(pool, x(2, 4, 5, 6).to(dtype), boxes[:0].to(dtype), (1, 2), 0.5)
    yield partial(ops.roi_align, x(2, 4, 5, 6), boxes, (3, 2), 0.5, 2, True)
    yield partial(ops.roi_align, q(1, 4, 5, 6), torch.quantize_per_tensor(boxes[:1], 0.5, 0, torch.quint8), 2)
    yield partial(ops.nms, boxes[:, 1:], c(2), 0.5)
    yield partial(ops.nms, q(3, 4), q(3), 0.5)
    for mask in (None, x(2, 4, 3, 4)):
        yield partial(ops.deform_conv2d, x(2, 4, 4, 5), x(2, 8, 3, 4), x(6, 2, 2, 2), x(6), mask=mask)
    yield partial(ops.box_iou, c(2, 5), c(3, 5), "cxcywhr")
