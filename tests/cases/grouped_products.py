"""Grouped matrix products whose groups stop short of their operands."""

import torch

from tests.cases import holds, lookalike, repaired

HAS_IT = torch.__version__ >= "2.9"


def gradients(left_shape, right_shape, ends):
    left, right = (torch.ones(shape, requires_grad=True) for shape in (left_shape, right_shape))
    product = torch._grouped_mm(left, right, torch.tensor(ends, dtype=torch.int32))
    return torch.autograd.grad(product, (left, right), torch.ones_like(product))


@repaired("grouped-padding", needs=HAS_IT)
def gradient_of_padded_tokens():
    holds(gradients((512, 8), (2, 8, 8), [4, 8])[0][:, 0], [8] * 8 + [0] * 504)


@repaired("grouped-padding", needs=HAS_IT)
def gradients_of_a_padded_inner_dimension():
    left, right = gradients((8, 512), (512, 8), [4, 8])
    holds(torch.stack([left[0], right[:, 0]]), [[8] * 8 + [0] * 504] * 2)


@repaired("grouped-padding", needs=HAS_IT)
def gradient_of_padded_columns():
    holds(gradients((2, 8, 8), (8, 512), [4, 8])[1][0], [8] * 8 + [0] * 504)


@lookalike("grouped-padding", needs=HAS_IT)
def groups_that_cover_all_tokens():
    tokens, experts = gradients((16, 8), (2, 8, 8), [4, 16])
    holds(tokens, torch.full((16, 8), 8))
    holds(experts[:, 0, 0], [4, 12])
