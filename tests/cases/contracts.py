"""Backward and low-level operators that trust their arguments, and kernels that ignore strides or alignment."""

import struct

import torch
import torch.nn.functional as F
from torch import ones, tensor

from tests.cases import BIG, holds, lookalike, refused, rejected, repaired

aten = torch.ops.aten
WILD = 1 << 40
HAS_FLASH = hasattr(aten, "_scaled_dot_product_flash_attention_for_cpu")
HAS_GROUPS = torch.__version__ >= "2.5"


# operand-shapes


@refused("operand-shapes")
def pool_gradient_with_a_larger_batch():
    aten.avg_pool2d_backward(ones(BIG, 1, 1, 1), ones(1, 1, 2, 2), [2, 2], [2, 2], [0, 0], False, True, None)


@refused("operand-shapes")
def custom_function_saves_the_wrong_statistics():
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            result, mean, rstd = torch.native_layer_norm(rows, [2], None, None, 1e-5)
            ctx.save_for_backward(rows, mean[:0].clone(), rstd)
            return result

        @staticmethod
        def backward(ctx, grad):
            rows, mean, rstd = ctx.saved_tensors
            return aten.native_layer_norm_backward(grad, rows, [2], mean, rstd, None, None, [True, False, False])[0]

    Norm.apply(ones(4, 2, requires_grad=True)).sum().backward()


@refused("operand-shapes")
def evaluation_gradient_without_running_statistics():
    image = ones(2, 3, 4)
    aten.native_batch_norm_backward(image, image, None, None, None, ones(3), ones(3), False, 1e-5, [True, False, False])


@refused("operand-shapes")
def distances_of_a_stack_without_columns():
    aten._pdist_forward(ones(4, 5, 0), 2.0)


@refused("operand-shapes", needs=HAS_FLASH)
def flash_attention_with_a_smaller_batch_of_keys():
    keys = ones(1, 1, 4, 8)
    aten._scaled_dot_product_flash_attention_for_cpu(ones(BIG // 8, 1, 1, 8), key=keys, value=keys)


@refused("operand-shapes", needs=HAS_GROUPS)
def grouped_attention_without_key_heads():
    F.scaled_dot_product_attention(ones(1, 2, 3, 8), ones(1, 0, 3, 8), ones(1, 2, 3, 8), enable_gqa=True)


@lookalike("operand-shapes", "index-range", "operand-strides", "argument-range")
def backward_operators_called_as_autograd_calls_them():
    for image in (torch.rand(2, 4, 6, 6), torch.rand(4, 6, 6), torch.rand(0, 4, 6, 6)):
        image.requires_grad_()
        pooled, where = F.max_pool2d(image, 3, 2, 1, return_indices=True)
        by_hand = aten.max_pool2d_with_indices_backward(pooled, image, [3, 3], [2, 2], [1, 1], [1, 1], False, where)
        assert torch.equal(by_hand, torch.autograd.grad(pooled, image, pooled)[0])
        padded = F.pad(image, (2, -1, 0, 5), "reflect")
        by_hand = aten.reflection_pad2d_backward(padded, image, [2, -1, 0, 5])
        assert torch.equal(by_hand, torch.autograd.grad(padded, image, padded)[0])


@lookalike("operand-shapes", "index-range", "operand-strides")
def per_sample_gradients_and_second_derivatives():
    layers = torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 3, padding=1, padding_mode="replicate"),
        torch.nn.GroupNorm(2, 4),
        torch.nn.AdaptiveMaxPool2d(3),
        torch.nn.LayerNorm(3),
        torch.nn.LogSoftmax(1),
    ).double()
    images = torch.rand(3, 1, 2, 4, 4, dtype=torch.float64)
    assert torch.vmap(torch.func.grad(lambda image: layers(image).sum()))(images).shape == images.shape
    assert torch.func.hessian(lambda image: layers(image).sum())(images[0]).isfinite().all()


@lookalike("operand-shapes", "index-range")
def bags_of_every_mode_with_empty_ones():
    table, words = torch.rand(5, 3, requires_grad=True), tensor([4, 0, 2, 2])
    for mode in ("sum", "mean", "max"):
        for offsets, has_end in ((tensor([0, 0, 3, 4]), False), (tensor([0, 1, 1, 4]), True)):
            for padding in (None, 2):
                bags = F.embedding_bag(
                    words, table, offsets, mode=mode, include_last_offset=has_end, padding_idx=padding
                )
                bags.sum().backward()


@lookalike("operand-shapes", "rnn-shapes", "fake-quant-shapes")
def none_for_a_tensor_is_left_to_torch():
    on, vector = tensor([1]), ones(1)
    rejected(lambda: aten.fused_moving_avg_obs_fake_quant(vector, on, on, None, vector, vector, on, 0.1, 0, 255, -1))


def nested(*shapes):
    return torch.nested.nested_tensor([ones(shape) for shape in shapes])


@refused("operand-shapes")
def nested_gradient_of_a_sum_that_was_not_summed():
    rows = nested((BIG // 64, 64), (3, 64))
    aten._nested_sum_backward(rows, rows, [-1], True)


@lookalike("operand-shapes")
def nested_gradients_as_autograd_makes_them():
    rows = nested((2, 3), (4, 3), (0, 3)).requires_grad_()
    rows.sum(-1, keepdim=True).backward(nested((2, 1), (4, 1), (0, 1)))
    holds(aten._nested_sum_backward(nested((2, 1), (4, 1), (0, 1)), rows.detach(), [-1], True).unbind()[1], ones(4, 3))
    holds(aten._nested_select_backward(ones(2, 3), nested((2, 3), (4, 3)), 0, 0).unbind()[0], ones(2, 3))
    holds(aten._nested_select_backward(nested((3,), (3,)), nested((1, 3), (1, 3)), 1, 0).unbind()[0], ones(1, 3))


def packed(rows, columns):
    return torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(ones(rows, columns), 0.1, 0, torch.qint8), None)


@refused("operand-shapes")
def quantized_cell_with_weights_for_one_gate():
    weight = packed(1, 1)
    torch.ops.quantized.quantized_gru_cell_dynamic(ones(1, 1), ones(1, 1), weight, weight, ones(1), ones(1))


@lookalike("operand-shapes")
def quantized_cells_with_any_bias():
    for cell in (torch.nn.GRUCell(3, 2), torch.nn.LSTMCell(3, 2)):
        torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(cell))(ones(4, 3))
    unused = ones(0)
    torch.ops.quantized.quantized_gru_cell_dynamic(ones(4, 3), ones(4, 2), packed(6, 3), packed(6, 2), unused, unused)


@refused("operand-shapes")
def quantized_bag_with_a_weight_for_each_bag():
    table = torch.ops.quantized.embedding_bag_byte_prepack(ones(8, 8))
    ids, offsets = torch.zeros(BIG, dtype=torch.long), tensor([0, 2])
    torch.ops.quantized.embedding_bag_byte_rowwise_offsets(table, ids, offsets, per_sample_weights=ones(2))


@lookalike("operand-shapes")
def quantized_bag_with_a_weight_for_each_index():
    table = torch.ops.quantized.embedding_bag_byte_prepack(ones(8, 2))
    bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    holds(bags(table, tensor([1, 2, 3]), tensor([0, 2]), per_sample_weights=ones(3)), [[2, 2], [1, 1]])


@refused("operand-shapes")
def functional_copy_into_a_compressed_tensor():
    aten.copy(ones(5, 5).to_sparse_csr(), ones(5, 5).to_sparse_csr())


@lookalike("operand-shapes")
def copy_into_a_compressed_tensor_in_place():
    holds(ones(2, 2).to_sparse_csr().copy_((2 * ones(2, 2)).to_sparse_csr()).to_dense(), [[2, 2], [2, 2]])


@refused("operand-shapes")
def projections_with_a_narrower_bias():
    holds(torch._transform_bias_rescale_qkv(ones(1, 1, 6), ones(6, dtype=torch.half), 1)[2], [[[[2, 2]]]])


@refused("operand-shapes", needs=hasattr(aten, "_nested_compute_contiguous_strides_offsets"))
def strides_for_no_components():
    aten._nested_compute_contiguous_strides_offsets(ones(0, 8, dtype=torch.long))


# argument-range


@refused("argument-range")
def nnpack_convolution_without_a_stride():
    torch._nnpack_spatial_convolution(ones(1, 1, 5, 5), ones(1, 1, 3, 3), None, [0, 0], [1, 0])


@refused("argument-range")
def transform_along_a_wild_dimension():
    aten._fft_c2c.default(ones(4, 4, dtype=torch.complex64), [WILD], 0, True)


@refused("argument-range")
def attention_with_no_heads():
    torch._transform_bias_rescale_qkv(ones(1, 2, 12), ones(12), num_heads=0)


@refused("argument-range")
def integer_range_with_a_step_below_one():
    aten.range.out(0, 2, 0.5, out=tensor([0]))


@refused("argument-range")
def nearest_pixel_at_a_vanishing_scale():
    aten.upsample_nearest1d.default(ones(1, 1, 4, dtype=torch.uint8), [6], 1e-30)


@refused("argument-range")
def sparse_row_repeated_no_times():
    aten._sparse_broadcast_to(ones(1, 3).to_sparse(), [0, 3])


@lookalike("argument-range")
def scales_and_repeats_at_their_edges():
    holds(aten.upsample_nearest1d.default(tensor([[[1.0, 2]]]), [3], 1e-9), [[[1, 2, 2]]])
    holds(aten.upsample_nearest1d.default(tensor([[[1.0, 2]]]), [1], 1e-30), [[[1]]])
    assert aten._sparse_broadcast_to(ones(2, 3).to_sparse(), [1, 2, 3]).shape == (1, 2, 3)


@lookalike("argument-range")
def public_transforms_take_negative_dimensions():
    signal = torch.rand(3, 4, 5, requires_grad=True)
    again = torch.fft.irfftn(torch.fft.rfftn(signal, dim=(-1, 0)), s=(5, 3), dim=(-1, 0))
    again.backward(torch.rand(3, 4, 5))
    assert torch.allclose(again, signal, atol=1e-5)
    assert torch.quasirandom.SobolEngine(3, scramble=True).fast_forward(5).draw(4).shape == (4, 3)


# index-range


@refused("index-range")
def maxima_that_no_forward_found():
    where = torch.full((1, 1, 2, 2), WILD)
    aten.max_pool2d_with_indices_backward(ones(1, 1, 2, 2), ones(1, 1, 4, 4), [2], [2], [0], [1], False, where)


@refused("index-range")
def rows_beyond_the_matrix():
    torch._convert_indices_from_coo_to_csr(tensor([0, WILD]), 4)


@refused("index-range")
def diagonal_that_misses_the_matrix():
    matrix = torch.sparse.spdiags(ones(2, 3), tensor([0, 4]), (3, 3))
    holds(matrix.to_dense(), torch.eye(3))


@lookalike("index-range")
def ignored_labels_and_diagonals_in_the_corners():
    scores = torch.rand(3, 4)
    grad = aten.nll_loss_backward(ones(3), scores, tensor([3, -100, 0]), None, 0, -100, tensor(0.0))
    holds(grad.sum(1), [-1, 0, -1])
    holds(
        torch.sparse.spdiags(ones(4, 3), tensor([2, -2, 3, -3]), (3, 3)).to_dense(), [[0, 0, 1], [0, 0, 0], [1, 0, 0]]
    )


# operand-strides


@repaired("operand-strides")
def median_along_an_expanded_dimension():
    column = tensor([[3.0, 9, 9], [1, 9, 9]])[:, :1]
    holds(column.expand(2, 3).median(dim=1).values, [3, 1])


@repaired("operand-strides")
def batch_norm_with_a_column_for_its_weight():
    features, gains = torch.rand(8, 4), torch.rand(4, 2) + tensor([0, 5])
    grads = []
    for weight in (gains[:, 0], gains[:, 0].clone()):
        leaf = features.clone().requires_grad_()
        F.batch_norm(leaf, None, None, weight, training=True).pow(3).sum().backward()
        grads.append(leaf.grad)
    assert torch.allclose(*grads, atol=1e-4)


@repaired("operand-strides")
def concatenated_ctc_targets_from_a_column():
    scores, labels = torch.rand(6, 2, 5).log_softmax(2), tensor([[1, 4], [2, 4], [3, 4], [1, 4]])[:, 0]
    assert F.ctc_loss(scores, labels, (6, 6), (2, 2)) == F.ctc_loss(scores, labels.clone(), (6, 6), (2, 2))


@repaired("operand-strides")
def saved_maxima_of_a_volume_in_another_order():
    volume = torch.rand(2, 4, 4, 4, 4)
    pooled, where = F.adaptive_max_pool3d(volume, 2, return_indices=True)
    reordered = where.transpose(0, 1).contiguous().transpose(0, 1)
    holds(*(aten.adaptive_max_pool3d_backward(pooled, volume, each) for each in (reordered, where)))


@refused("operand-strides")
def noise_written_to_an_expanded_tensor():
    aten.rrelu_with_noise(-ones(BIG), ones(1).expand(BIG), 0.1, 0.3, True)


@lookalike("operand-strides")
def strides_that_the_kernels_follow():
    holds(tensor([[3.0], [1], [2]]).expand(3, 2).median(0).values, [2, 2])
    gains = torch.rand(4, 2)[:, 0]
    F.batch_norm(torch.rand(8, 4), None, None, gains, training=True)
    F.batch_norm(torch.rand(2, 4, 3, requires_grad=True), None, None, gains, training=True).sum().backward()
    F.ctc_loss(torch.rand(6, 2, 5), tensor([[1, 2], [3, 4]]).t(), (6, 6), (2, 2))
    heads = torch.rand(2, 5, 3, 8, requires_grad=True).transpose(1, 2)
    F.scaled_dot_product_attention(heads, heads, heads).sum().backward()


@repaired("operand-strides", needs=torch.backends.mkldnn.is_available())
def onednn_convolution_with_an_expanded_bias():
    bias = torch.arange(4.0)[:1].expand(4)
    holds(
        torch.mkldnn_convolution(ones(1, 1, 1, 1), ones(4, 1, 1, 1), bias, [0, 0], [1, 1], [1, 1], 1), ones(1, 4, 1, 1)
    )


# view-bounds


@refused("view-bounds")
def alias_longer_than_its_storage():
    aten._reshape_alias_copy(ones(6), [4], [WILD])


@lookalike("view-bounds")
def alias_beyond_its_base_but_within_the_storage():
    holds(aten._reshape_alias(torch.arange(6.0)[1:2], [2, 2], [2, 1]), [[1, 2], [3, 4]])
    holds(ones(1).as_strided_([1], [WILD]), [1])


# unsafe-operators


@refused("unsafe-operators", needs=hasattr(aten, "_unsafe_masked_index"))
def more_unsafe_indices_than_dimensions():
    aten._unsafe_masked_index(ones(0), tensor([False]), [tensor([0])] * 5000, 0)


@lookalike("unsafe-operators", needs=hasattr(aten, "_unsafe_masked_index"))
def masked_index_out_of_range():
    holds(aten._unsafe_masked_index(tensor([1.0, 2]), tensor([True, False]), [tensor([1, 99])], 7), [2, 7])


# misaligned-memory


def complex_numbers_after(header):
    record = bytearray(bytes(header) + struct.pack("6d", 1, 2, 3, 4, 5, 6))
    return torch.frombuffer(record, dtype=torch.complex128, offset=header)


@repaired("misaligned-memory")
def complex_numbers_after_a_short_header():
    numbers = complex_numbers_after(8)
    holds(
        torch.stack([numbers, numbers.conj()]).sum(0) + numbers.abs().sum() * 0 + numbers.clone(),
        [3 + 2j, 9 + 4j, 15 + 6j],
    )
    holds(numbers.exp().log().real.round(), [1, 3, 5])


@refused("misaligned-memory")
def misaligned_complex_numbers_written():
    complex_numbers_after(3)[:1].acosh_()


@refused("misaligned-memory", latent=True)
def misaligned_complex_numbers_conjugated():
    complex_numbers_after(8).conj_physical_()


@lookalike("misaligned-memory")
def odd_offsets_that_do_no_harm():
    holds(complex_numbers_after(16) * 2, [2 + 4j, 6 + 8j, 10 + 12j])
    holds(complex_numbers_after(3)[1:].real * 2, [6, 10])
    holds(torch.frombuffer(bytearray(b"\0" + struct.pack("2f", 1, 2)), dtype=torch.float32, offset=1).add_(1), [2, 3])
