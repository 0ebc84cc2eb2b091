"""Outputs that lie on an operand, on each other or on themselves, and outputs whose strides a kernel ignores."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from tests.cases import holds, lookalike, refused, rejected, repaired

ALL = "overlapping-write", "overlapping-results", "strided-output", "expanded-write"


def table(rows=4, columns=4):
    return torch.arange(1.0, rows * columns + 1).view(rows, columns)


# overlapping-write


@repaired("overlapping-write")
def rows_are_divided_by_their_first_entry():
    x = table()
    want = x / x[:, :1]
    x /= x[:, :1]
    holds(x, want)


@repaired("overlapping-write")
def labels_are_shifted_right():
    labels = torch.arange(12).view(2, 6)
    labels[..., 1:] = labels[..., :-1]
    holds(labels, [[0, 0, 1, 2, 3, 4], [6, 6, 7, 8, 9, 10]])


@repaired("overlapping-write")
def column_is_permuted_through_an_index():
    x = table()
    x[torch.tensor([1, 2, 3, 0]), 0] = x[:, 0]
    holds(x[:, 0], [13, 1, 5, 9])


@repaired("overlapping-write")
def product_is_written_over_a_factor():
    x, step = table()[None], torch.ones(1, 4, 4)
    want = x @ step
    assert torch.ops.aten.bmm.out(x, step, out=x) is x
    holds(x, want)


@repaired("overlapping-write")
def inverse_is_written_over_a_matrix_in_column_order():
    x = torch.tensor([[2.0, 0.0], [4.0, 4.0]]).t()
    holds(torch.linalg.inv(x, out=x), [[0.5, -0.5], [0, 0.25]])


@repaired("overlapping-write")
def sum_is_written_to_the_first_row():
    x = table()
    torch.sum(x, 0, out=x[0])
    holds(x[0], table().sum(0))


@repaired("overlapping-write")
def input_is_resized_before_it_is_read():
    t = torch.ones(30, 3)
    torch.mm(t, torch.ones(3, 300), out=t)
    holds(t, torch.full((30, 300), 3))


@lookalike("overlapping-write")
def members_of_lists_are_added_in_order():
    first, second = torch.ones(3), torch.full((3,), 2.0)
    torch._foreach_add_([first, second], [second, first])
    holds(second, [5] * 3)


@repaired("overlapping-write")
def two_storages_lie_over_one_array():
    array = np.ones(6, "float32")
    torch.from_numpy(array[1:]).add_(torch.from_numpy(array[:-1]))
    assert array.tolist() == [1, 2, 2, 2, 2, 2]


@repaired("overlapping-write")
def bytes_are_widened_where_they_lie():
    wide = torch.zeros(8, dtype=torch.int32)
    narrow = wide.view(torch.int8)[:16:2].copy_(torch.arange(1, 9))
    wide.copy_(narrow)
    holds(wide, range(1, 9))


@repaired("overlapping-write")
def gradient_is_that_of_separate_tensors():
    leaf = table(2, 3).requires_grad_()
    x = leaf * 1
    x -= x[:, :1]
    x.square().sum().backward()
    holds(leaf.grad, [[-6, 2, 4]] * 2)


@repaired("overlapping-write")
def tangent_is_that_of_separate_tensors():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(table(2, 3), table(2, 3).square())
        x -= x[:, :1]
        holds(forward_ad.unpack_dual(x).primal, [[0, 1, 2]] * 2)
        holds(forward_ad.unpack_dual(x).tangent, [[0, 3, 8], [0, 9, 20]])


@repaired("overlapping-write")
def graph_is_run_as_it_was_traced():
    def centre(x):
        return x.sub_(x[:, :1])

    holds(torch.fx.symbolic_trace(centre)(table(2, 3)), [[0, 1, 2]] * 2)


@lookalike(*ALL)
def disjoint_views_of_one_tensor():
    x = table()
    x[:, 2:] -= x[:, :2]
    x[::2] = x[1::2]
    x[[0, 2], 0] = x[1::2, 0]
    x.diagonal().add_(x[0, 3])
    torch.mm(x[:2, :2], x[2:, 2:], out=x[:2, 2:])
    for row in range(1, 4):
        x[row] = x[row - 1]
    holds(x[3], x[0])


@lookalike(*ALL)
def output_is_an_operand_that_the_kernel_allows():
    x = torch.full((2, 2), 2.0)
    x[0] *= x[0]
    x[torch.tensor(1)] += 2
    torch.where(x > 0, x, -x, out=x)
    torch.addmm(x, torch.eye(2), torch.zeros(2, 2), out=x)
    torch.cumsum(x, 0, out=x)
    torch.cummax(x, 0, out=(x, torch.empty(2, 2, dtype=torch.long)))
    torch._foreach_mul_(list(x), list(x))
    holds(x, [[16, 16], [64, 64]])
    z = torch.tensor([2 + 4j, 4 + 4j])
    holds(z.div_(z.real), [1 + 2j, 1 + 1j])


@lookalike(*ALL)
def part_of_a_tensor_is_spread_over_it():
    x = table()
    x[:, 2:] = x[:, 2:3]
    x[:] = x[1]
    x.masked_fill_(x > 6, x[0, 0])
    x[x > 5] = x[0, 0]
    holds(x, torch.full((4, 4), 5))
    holds(x.fill_(x[1, 1]), torch.full((4, 4), 5))


@lookalike(*ALL)
def tensor_is_indexed_by_its_own_elements():
    parents = torch.tensor([1, 2, 2])
    parents[parents[0]] = parents[0]
    holds(parents, [1, 1, 2])
    flags = torch.tensor([[True, True], [False, True], [True, True]])
    flags[:, 0][flags[:, 0]] = torch.tensor([False, True])
    holds(flags[:, 0], [False, False, True])


@lookalike(*ALL)
def optimizers_step_on_views_of_one_buffer():
    for options in ({"foreach": True}, {"fused": torch.__version__ >= "2.4"}):
        flat = torch.ones(2, 40)
        parameters = [torch.nn.Parameter(piece) for piece in flat[0].split(2)]
        for parameter, gradient in zip(parameters, flat[1].split(2), strict=True):
            parameter.grad = gradient
        torch.optim.AdamW(parameters, lr=0.5, weight_decay=0, eps=0, **options).step()
        assert torch.allclose(flat[0], torch.full((40,), 0.5))


@lookalike(*ALL)
def torch_refuses_what_it_sees_itself():
    x = table()
    rejected(lambda: x[1:].add_(x[:-1]))
    rejected(lambda: x.__setitem__(slice(1, None), x[:-1]))
    rejected(lambda: x.__setitem__(torch.arange(4), x))
    rejected(lambda: torch.index_select(x, 0, torch.arange(4), out=x))
    rejected(lambda: torch._foreach_add_([x[1:]], [x[:-1]]))
    rejected(lambda: x[0].expand(4, 4).add_(1))
    rejected(lambda: x.requires_grad_().sub_(x[:, :1]))
    holds(x, table())


@lookalike(*ALL)
def custom_operator_means_its_aliasing():
    def running_sum(target, source):
        assert target.data_ptr() == source.data_ptr() + 4

    library = torch.library.Library("overlap_cases", "DEF")
    library.define("running_sum(Tensor(a!) target, Tensor source) -> ()")
    library.impl("running_sum", running_sum, "CPU")
    x = table()
    torch.ops.overlap_cases.running_sum(x[:, 1:], x[:, :-1])


@lookalike(*ALL, needs=hasattr(torch, "_lazy_clone"))
def lazy_clone_has_its_source_as_operand():
    x = table()
    holds(torch._lazy_clone(x).sub_(x[:, :1]), [[0, 1, 2, 3]] * 4)


# overlapping-results


@refused("overlapping-results")
def values_and_indices_go_to_one_tensor():
    out = torch.zeros(3, dtype=torch.long)
    holds(torch.sort(torch.tensor([30, 10, 20]), out=(out, out)).values, [10, 20, 30])


@refused("overlapping-results", needs=torch.__version__ < "2.16")  # which refuses it itself
def one_empty_tensor_takes_both_bounds():
    out = torch.empty(0)
    least, greatest = torch.aminmax(table(), dim=0, out=(out, out))
    assert not torch.equal(least, greatest)


@lookalike(*ALL)
def results_go_to_the_columns_of_one_table():
    bounds = torch.zeros(4, 2)
    torch.aminmax(table(), dim=1, out=bounds.unbind(1))
    holds(bounds, table()[:, ::3])


@lookalike(*ALL)
def one_empty_tensor_stands_for_results_that_are_not_wanted():
    unused, pivots = torch.empty(0), torch.empty(0)
    torch.lu_unpack(*torch.linalg.lu_factor(torch.eye(2)), unpack_data=False, out=(pivots, unused, unused))
    holds(pivots, torch.eye(2))


@lookalike("overlapping-write")
def rows_are_picked_into_other_rows():
    x = table(10, 8)[:, :4]
    torch.index_select(x, 0, torch.tensor([1, 0]), out=x[8:])
    torch.gather(x, 0, torch.zeros(1, 4, dtype=torch.long), out=x[7:8])
    holds(x[7:], x[[0, 1, 0]])


@repaired("overlapping-write")
def rows_are_picked_into_each_other():
    x = table(2, 8)[:, :4]
    torch.index_select(x, 0, torch.tensor([1, 0]), out=x[:])
    holds(x[:, 0], [9, 1])


@lookalike("overlapping-write")
def index_of_the_programs_own_is_asked_once():
    class Cursor:
        asked = 0

        def __index__(self):
            self.asked += 1
            return self.asked - 1

    x, row, stop = table(), Cursor(), Cursor()
    x[row] = x[3]
    x[2, :stop] = x[3, :0]
    assert (x[:, 0].tolist(), row.asked, stop.asked) == ([13, 5, 9, 13], 1, 1)


# strided-output


@repaired("strided-output")
def pooling_into_channels_last():
    x = torch.arange(256.0).view(2, 2, 4, 4, 4)
    out = torch.zeros(2, 2, 2, 2, 2).contiguous(memory_format=torch.channels_last_3d)
    assert F.avg_pool3d(x, 2, out=out) is out
    holds(out, F.avg_pool3d(x, 2))


@repaired("strided-output", needs=torch.backends.mkldnn.is_available())
def gelu_into_a_column_spares_the_others():
    out = torch.zeros(4, 2)
    F.gelu(torch.full((4,), 10.0), out=out[:, 0])
    holds(out, [[10, 0]] * 4)


@repaired("strided-output")
def copy_of_a_slice_into_a_transposed_tensor():
    out = torch.zeros(4, 2).t()
    torch.narrow_copy(table(), 0, 1, 2, out=out)
    holds(out, table()[1:3])


@repaired("strided-output")
def factors_into_batches_in_another_order():
    matrices = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    want = torch.linalg.lu(matrices)
    outs = tuple(torch.zeros_like(each, memory_format=torch.channels_last) for each in want)
    got = torch.linalg.lu(matrices, out=outs)
    assert got.P is outs[0]
    for one, other in zip(outs, want, strict=True):
        assert torch.allclose(one, other)


@repaired("strided-output")
def causal_masks_into_heads_before_batches():
    scores = torch.arange(24.0).view(3, 2, 2, 2)
    for triangle in (torch.tril, torch.triu):
        out = torch.zeros(8, 3, 2, 2)[:2].transpose(0, 1)
        holds(triangle(scores, out=out), triangle(scores))


@repaired("strided-output")
def output_is_returned_for_a_subclass_input():
    class Image(torch.Tensor):
        pass

    out = torch.zeros(4, 2)
    result = torch.narrow_copy(table().as_subclass(Image), 0, 1, 2, out=out.T)
    holds(out.T, table()[1:3])
    assert type(result) is Image and result.data_ptr() == out.data_ptr()


@lookalike("strided-output")
def triangles_into_batches_with_one_stride():
    scores = torch.arange(24.0).view(3, 2, 2, 2)
    for out in (torch.zeros(3, 2, 2, 2).mT, torch.zeros(3, 2, 2, 4)[..., :2], torch.zeros(3, 4, 2, 2)[:, ::2]):
        holds(torch.tril(scores, out=out), scores.tril())


def normalized_into(out, images):
    statistics = torch.empty(3), torch.empty(3)
    torch.native_batch_norm(images, None, None, None, None, True, 0.1, 1e-5, out=(out, *statistics))
    assert torch.allclose(out, F.batch_norm(images, None, None, training=True), atol=1e-5)


def channels_last_images():
    return torch.arange(24.0).view(2, 2, 2, 3).permute(0, 3, 1, 2)


@lookalike("strided-output")
def channels_last_input_and_output():
    normalized_into(torch.empty_like(channels_last_images()), channels_last_images())


@repaired("operand-strides")
def channels_last_input_and_a_contiguous_output():
    normalized_into(torch.empty(2, 3, 2, 2), channels_last_images())


@repaired("operand-strides")
def transposed_convolution_of_channels_last_input_into_a_contiguous_output():
    convolve, weight = torch.ops.aten.slow_conv_transpose2d, torch.arange(6.0).view(3, 2, 1, 1)
    out = convolve.out(channels_last_images(), weight, [1, 1], out=torch.empty(2, 2, 2, 2))
    holds(out, convolve(channels_last_images().contiguous(), weight, [1, 1]))


@repaired("strided-output")
def inverse_transform_along_one_dimension():
    for out in (torch.zeros(4, 3, dtype=torch.cfloat), torch.zeros(3, 4, dtype=torch.cfloat).t()):
        holds(torch.fft.ihfftn(table(), dim=-1, out=out), torch.fft.ihfftn(table(), dim=-1))


@refused("out-spill")
def strided_output_of_the_wrong_shape_would_grow_over_its_neighbours():
    x = torch.zeros(4, 4)
    torch.narrow_copy(table(), 0, 0, 2, out=x[:, 0])
    holds(x[:, 1:], torch.zeros(4, 3))


@lookalike(*ALL)
def kernels_that_heed_strides():
    out = torch.zeros(4, 4).t()
    holds(torch.add(table(), 1, out=out), table() + 1)
    holds(torch.softmax(torch.zeros(4, 4), 1, out=out), torch.full((4, 4), 0.25))
    holds(F.gelu(table().t() + 10, out=out), table().t() + 10)
    assert out.stride() == (1, 4)
    rejected(lambda: torch.take(table().requires_grad_(), torch.arange(16).view(4, 4), out=out))


# expanded-write


@lookalike("expanded-write")
def one_value_is_set_through_an_expanded_view():
    mask = torch.zeros(3).expand(2, 3)
    mask[0, 1] = 1
    holds(mask[1], [0, 1, 0])


@refused("expanded-write")
def rows_of_an_expanded_table_are_set_by_index():
    table = torch.zeros(3).expand(2, 3)
    table[[0, 1], 1] = torch.tensor([1.0, 2.0])
    holds(table[:, 1], [1, 2])


@refused("expanded-write")
def expanded_positions_are_masked_by_row():
    positions = torch.arange(1, 4).expand(2, 3)
    positions.masked_fill_(torch.tensor([[False, False, True], [False] * 3]), 0)
    holds(positions[1], [1, 2, 3])


@refused("expanded-write")
def windows_that_share_their_ends_are_scaled():
    signal = torch.ones(6)
    signal.unfold(0, 4, 2).mul_(2)
    holds(signal, [2] * 6)


@lookalike(*ALL)
def all_rows_of_an_expanded_tensor_get_the_same():
    rows = torch.ones(3).expand(2, 3)
    rows.zero_()
    rows.masked_fill_(torch.tensor([True, False, False]).repeat(2, 1), 5)
    rows.index_fill_(1, torch.tensor([2]), 7)
    holds(rows, [[5, 0, 7]] * 2)
    torch.ones(6).unfold(0, 2, 2).mul_(2)
