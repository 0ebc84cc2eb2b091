"""Pivots, values that are not numbers, empty operands, and arithmetic that wraps round or traps."""

import torch
import torch.nn.functional as F
from torch import nn, tensor

from safetensorops._guards.operators import division
from tests.cases import holds, lookalike, refused, repaired

NAN, INF = float("nan"), float("inf")
LOWEST, HIGHEST = -(2**63), 2**63 - 1
ENGINES = torch.backends.quantized.supported_engines


def pivots(*values):
    return tensor(values, dtype=torch.int32)


def sample(value, padding_mode, **options):
    image, grid = torch.ones(1, 1, 8, 8, requires_grad=True), torch.full((1, 3, 3, 2), value)
    return F.grid_sample(image, grid, padding_mode=padding_mode, align_corners=False, **options)


@refused("linalg-pivots")
def pivots_of_one_matrix_for_a_batch():
    factors, rows = torch.linalg.lu_factor(torch.eye(2).flip(0).expand(3, 2, 2))
    holds(torch.lu_unpack(factors, rows[0])[0], torch.eye(2).flip(0).expand(3, 2, 2))


@refused("linalg-pivots")
def block_pivot_without_its_partner():
    holds(torch.linalg.ldl_solve(torch.eye(3), pivots(1, -3, 3), torch.ones(3, 1)), torch.ones(3, 1))


@repaired("linalg-pivots")
def factors_broadcast_over_more_right_hand_sides():
    factors, rows = torch.linalg.ldl_factor(torch.eye(3).expand(2, 3, 3))
    holds(torch.linalg.ldl_solve(factors, rows, torch.ones(400, 2, 3, 1)), torch.ones(400, 2, 3, 1))


@lookalike("linalg-pivots")
def pivots_as_the_factorisations_return_them():
    swaps = torch.eye(4).flip(0).expand(2, 4, 4)
    holds(torch.linalg.ldl_solve(*torch.linalg.ldl_factor(swaps), swaps), torch.eye(4).expand(2, 4, 4))
    assert torch.lu_unpack(*torch.linalg.lu_factor(torch.eye(4)[:, :2]))[0].shape == (4, 4)
    assert torch.lu_unpack(torch.eye(4), pivots(), unpack_pivots=False)[1].shape == (4, 4)


@refused("nonfinite-matrix")
def matrix_of_nan():
    torch.linalg.eigvals(torch.full((4, 4), NAN))


@refused("nonfinite-matrix", latent=True)
def infinity_in_one_matrix_of_a_batch():
    torch.linalg.eigvals(torch.stack([torch.eye(4), torch.full((4, 4), INF)]))


@lookalike("nonfinite-matrix")
def finite_matrix_whose_sum_is_not():
    assert torch.linalg.eigvals(torch.diag(torch.full((4,), 3e38))).isfinite().all()


@refused("nonfinite-grid")
def infinite_position_reflected():
    sample(INF, "reflection").sum().backward()


@refused("nonfinite-grid")
def diverged_affine_transform():
    theta = torch.full((1, 2, 3), NAN, requires_grad=True)
    grid = F.affine_grid(theta, (1, 1, 8, 8), align_corners=True)
    F.grid_sample(torch.ones(1, 1, 8, 8), grid, padding_mode="border", align_corners=True).sum().backward()


@lookalike("nonfinite-grid")
def positions_that_the_kernels_cope_with():
    sample(NAN, "border")
    for result in sample(NAN, "zeros"), sample(NAN, "border", mode="nearest"), sample(-INF, "border"):
        result.sum().backward()


@refused("empty-pdist")
def distances_within_an_empty_selection():
    points = torch.ones(3, 2, requires_grad=True)
    torch.pdist(points[points[:, 0] < 0], p=1).sum().backward()


@lookalike("empty-pdist")
def distances_without_pairs():
    assert F.pdist(torch.ones(0, 2, requires_grad=True)).numel() == 0
    for size in (1, 2), (3, 0):
        F.pdist(torch.ones(size, requires_grad=True)).sum().backward()


@refused("fold-overflow")
def unfold_padding_wraps():
    assert not nn.Unfold(2, padding=1 << 62)(torch.zeros(1, 1, 4, 4)).any(), "the patches are unwritten memory"


@refused("fold-overflow", hangs=True)
def fold_count_of_patches_wraps():
    F.fold(torch.ones(1, 4, 9), 4, 2, padding=1 << 31)


@lookalike("fold-overflow")
def huge_strides_and_paddings_that_fit():
    image = torch.arange(16.0).view(1, 1, 4, 4)
    holds(F.unfold(image, 2, stride=HIGHEST), [[[0], [1], [4], [5]]])
    assert F.unfold(image, 2, padding=1 << 40, stride=1 << 41).shape == (1, 4, 4)
    holds(F.fold(F.unfold(image, 1, dilation=HIGHEST), 4, 1, dilation=HIGHEST), image)


@refused("pad-sizes")
def replicated_size_wraps():
    F.pad(torch.ones(1, 1, 4, 4), (HIGHEST, HIGHEST, 0, 0), mode="replicate")


@refused("pad-sizes")
def circle_of_cropped_elements():
    holds(F.pad(torch.ones(1, 1, 4000), (-4000, 3000), mode="circular"), torch.ones(1, 1, 3000))


@lookalike("pad-sizes")
def padding_that_crops():
    row = torch.arange(4.0).view(1, 1, 4)
    holds(F.pad(row, (-1, 2), mode="circular"), [[[1, 2, 3, 1, 2]]])
    holds(F.pad(row, (1 << 30, -(1 << 30)), mode="replicate"), [[[0, 0, 0, 0]]])


@refused("quantized-conv", needs="qnnpack" in ENGINES)
def transposed_convolution_without_a_stride():
    torch.backends.quantized.engine = "qnnpack"
    image = torch.quantize_per_tensor(torch.ones(1, 2, 5, 5), 1.0, 0, torch.quint8)
    torch.ao.nn.quantized.ConvTranspose2d(2, 2, 3, stride=0)(image)


@refused("quantized-conv", needs="fbgemm" in ENGINES)
def functional_convolution_without_a_stride():
    torch.backends.quantized.engine = "fbgemm"
    image = torch.quantize_per_tensor(torch.ones(1, 2, 5, 5), 1.0, 0, torch.quint8)
    weight = torch.quantize_per_tensor(torch.ones(2, 2, 3, 3), 1.0, 0, torch.qint8)
    torch.ao.nn.quantized.functional.conv2d(image, weight, None, stride=(1, 0))


@lookalike("quantized-conv")
def strided_and_dilated_convolution():
    signal = torch.quantize_per_tensor(torch.ones(1, 2, 9), 1.0, 0, torch.quint8)
    assert torch.ao.nn.quantized.Conv1d(2, 2, 3, stride=2, dilation=2)(signal).shape == (1, 2, 3)


@refused("division-overflow")
def converted_nan_divided_in_place():
    tensor([NAN, 1]).int().div_(-1, rounding_mode="trunc")


@refused("division-overflow")
def lowest_number_divided_by_a_narrow_tensor():
    torch.divide(input=tensor([LOWEST]), other=tensor([[2], [-1]], dtype=torch.int8), rounding_mode="trunc")


@refused("division-overflow")
def least_common_multiple_of_the_lowest():
    torch.lcm(tensor([LOWEST]), tensor([HIGHEST]))


@refused("division-overflow")
def window_whose_sum_is_the_lowest():
    F.avg_pool3d(torch.full((1, 1, 1, 2), LOWEST // 2), (1, 1, 2), divisor_override=-1)


@refused("division-overflow", needs=division.FLOOR_DIVISION_TRAPS)
def floor_division_operator():
    tensor([LOWEST]) // -1


@refused("division-overflow", needs=division.REMAINDER_TRAPS)
def remainder_operator():
    tensor([LOWEST]) % tensor([-1])


@lookalike("division-overflow")
def lowest_and_minus_one_that_do_not_meet():
    holds(torch.div(tensor([LOWEST, 6]), tensor([2, -1]), rounding_mode="trunc"), [LOWEST // 2, -6])
    holds(torch.div(tensor([-(2**31)], dtype=torch.int32), tensor([-1]), rounding_mode="trunc"), [2**31])
    holds(tensor([LOWEST]) / -1, [2.0**63])
