"""Boundary values in convolutions, fake quantizers, samplers, solvers and scatters."""

import torch
import torch.nn.functional as F
from torch import nn, tensor

from tests.cases import BIG, holds, lookalike, refused, rejected, repaired

NAN = float("nan")
LOWEST, HIGHEST = -(2**63), 2**63 - 1
HAS_ONEDNN = torch.backends.mkldnn.is_available()


def observe(weight, minimum, maximum, *, per_row, observer=1, quantizer=1):
    scale, zero_point = torch.ones(len(minimum)), torch.zeros(len(minimum), dtype=torch.int32)
    switches = tensor([observer]), tensor([quantizer])
    return torch.fused_moving_avg_obs_fake_quant(
        weight, *switches, minimum, maximum, scale, zero_point, 0.5, 0, 255, 0 if per_row else -1, per_row
    )


@refused("conv-window")
def dilation_that_wraps_round():
    result = nn.Conv2d(1, 1, 3, dilation=HIGHEST)(torch.ones(1, 1, 5, 5))
    assert result.size(-1) <= 5, f"{result.size(-1)} columns came from 5"


@refused("conv-window")
def transposed_stride_that_wraps_round():
    signal, kernel = torch.ones(1, 1, 5).double(), torch.ones(1, 1, 3).double()
    result = F.conv_transpose1d(input=signal, weight=kernel, stride=2**62 + 1)
    assert result.size(-1) > 2**62, f"the result has {result.size(-1)} elements"


# Whether oneDNN picks the kernel with the table depends on the processor.
@repaired("conv-window", latent=True)
def backward_through_a_stride_beyond_the_image():
    image = torch.ones(2, 4, 5, 5, requires_grad=True)
    F.conv2d(image, torch.ones(4, 4, 3, 3), None, (2, 2**20), "valid").sum().backward()
    holds(image.grad[0, 0], [[rows * 4] * 3 + [0, 0] for rows in (1, 1, 2, 1, 1)])


@repaired("conv-window", latent=True)
def one_pixel_transposed_with_a_long_stride():
    result = F.conv_transpose2d(torch.ones(2, 4, 1, 1), torch.ones(4, 4, 3, 3), stride=2**20, output_padding=(0, 2))
    holds(result[0, 0], [[4, 4, 4, 0, 0]] * 3)


@lookalike("conv-window")
def long_strides_and_dilations_that_do_no_harm():
    signal, point = torch.arange(5.0).view(1, 1, 5), torch.ones(1, 1, 1)
    holds(F.conv1d(signal, point, dilation=2**40), signal)
    holds(F.conv1d(signal + 1, point, stride=2**20), [[[1]]])
    whole = torch.ones(1, 1, 2**16, dtype=torch.float64, requires_grad=True)
    holds(F.conv1d(whole, whole, stride=2**16), [[[2**16]]])
    holds(F.conv_transpose1d(point.double(), whole, stride=2**16), whole.detach())


@refused("fake-quant-shapes")
def quantizer_reused_for_a_wider_layer():
    quantizer = torch.ao.quantization.default_fused_per_channel_wt_fake_quant()
    quantizer(torch.ones(4, 1))
    quantizer(torch.ones(BIG, 1))


@refused("fake-quant-shapes")
def maximum_shorter_than_minimum():
    memory = torch.zeros(3)
    observe(torch.ones(3, 2), torch.zeros(3), memory[:1], per_row=True)
    holds(memory[1:], [0, 0])


@refused("fake-quant-shapes")
def empty_statistics_for_a_whole_tensor():
    observe(torch.ones(3, 2), torch.empty(0), torch.empty(0), per_row=False)


@lookalike("fake-quant-shapes")
def statistics_that_are_sized_by_the_kernel_or_not_used():
    weight, minimum, maximum = torch.rand(3, 2), torch.empty(0), torch.empty(0)
    for _ in range(2):
        observe(weight, minimum, maximum, per_row=True)
    holds(minimum, weight.amin(1))
    observe(weight, torch.zeros(1), torch.ones(1), per_row=False)
    holds(observe(weight, torch.zeros(1), torch.ones(1), per_row=True, observer=0, quantizer=0), weight)


@refused("endless-loop", hangs=True)
def binomial_count_that_has_diverged():
    torch.distributions.Binomial(tensor([5, NAN]), tensor(0.3), validate_args=False).sample()


@refused("endless-loop", hangs=True)
def lowest_integer_as_a_matrix_exponent():
    torch.eye(2).matrix_power(n=LOWEST)


@lookalike("endless-loop")
def extreme_values_with_which_the_loops_end():
    drawn = torch.binomial(tensor([NAN, NAN, 4, 4]), tensor([0, 1, 1, NAN]))
    assert drawn[0] == 0 and drawn[2] == 4
    holds(torch.linalg.matrix_power(torch.eye(2), LOWEST + 1), torch.eye(2))
    rejected(lambda: torch.matrix_power(torch.zeros(2, 2), LOWEST))


@refused("empty-lstsq")
def no_targets_left_after_a_mask():
    targets = torch.ones(3, 2)
    torch.linalg.lstsq(torch.eye(3), targets[:, targets.sum(0) < 0], driver="gelss")


@lookalike("empty-lstsq")
def empty_problems_that_lapack_can_take():
    assert torch.linalg.lstsq(torch.eye(3), torch.ones(3, 0)).solution.shape == (3, 0)
    assert torch.linalg.lstsq(torch.ones(0, 3, 3), torch.ones(0, 3, 2), driver="gelss").solution.shape == (0, 3, 2)
    assert torch.linalg.lstsq(torch.ones(0, 3), torch.ones(0, 2), driver="gelss").solution.shape == (3, 2)


@refused("opaque-source", needs=HAS_ONEDNN)
def opaque_rows_added_by_index():
    torch.zeros(5, 2).index_add_(0, tensor([1]), torch.ones(1, 2).to_mkldnn())


@refused("opaque-source", needs=HAS_ONEDNN)
def opaque_source_scattered_by_keyword():
    torch.zeros(5, 2).scatter_(dim=0, index=tensor([[1, 2]]), src=torch.ones(1, 2).to_mkldnn())


@lookalike("opaque-source", needs=HAS_ONEDNN)
def sources_that_torch_takes_or_rejects_by_itself():
    target, index = torch.zeros(2), tensor([1])
    holds(target.index_add_(0, index, torch.ones(1).to_mkldnn().to_dense()).scatter_(0, index - 1, value=2), [2, 1])
    rejected(lambda: target.index_add_(0, index, torch.ones(1).to_sparse()))
