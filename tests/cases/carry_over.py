"""Assignments that take over only part of a tensor."""

import torch
from torch import nn

from tests.cases import SOME, holds, lookalike, refused


@refused("partial-assignment")
def data_of_a_csr_tensor():
    t = torch.eye(2).to_sparse_csr()
    t.data = (5 * torch.eye(2)).to_sparse_csr()
    holds(t.to_dense(), [[5, 0], [0, 5]])


@refused("partial-assignment")
def data_of_a_block_sparse_parameter_in_module_to():
    layer = nn.ParameterList([torch.eye(4).to_sparse_bsc((2, 2))]).double()
    assert layer[0].detach().values().dtype == torch.float64


@refused("partial-assignment")
def set_from_another_dtype():
    t = torch.empty(0, dtype=torch.float64)
    holds(t.set_(torch.ones(SOME), 0, (SOME,), (1,)), [1] * SOME)


@refused("partial-assignment")
def set_from_a_lazy_conjugate():
    holds(torch.empty(0, dtype=torch.complex64).set_(torch.tensor([1 + 2j]).conj()), [1 - 2j])


@refused("partial-assignment")
def set_from_a_lazy_negation():
    holds(torch.empty(0).set_(torch.tensor([1 + 2j]).conj().imag), [-2])


@refused("sparse-shrink")
def csr_resized_to_fewer_rows():
    holds(torch.eye(4).to_sparse_csr().resize_(2, 4).to_dense(), torch.eye(4)[:2])


@refused("sparse-shrink")
def csr_resized_like_a_smaller_one():
    holds(torch.eye(4).to_sparse_csr().resize_as_(torch.eye(3, 4).to_sparse_csr()).to_dense(), torch.eye(4)[:3])


@lookalike("partial-assignment")
def assignments_that_carry_everything():
    coo, dense, csr = torch.eye(2).to_sparse(), torch.ones(1, dtype=torch.complex64), torch.eye(2).to_sparse_csr()
    coo.data = coo * 2
    dense.data = torch.tensor([1 + 2j]).conj()
    csr.data = csr.to("cpu")
    csr.data = csr.clone()
    assert coo.to_dense().sum() == 4 and dense == 1 - 2j and csr.to_dense().sum() == 2


@lookalike("partial-assignment")
def modules_change_dtype_and_tie_weights():
    encoder, decoder, vector = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False), torch.zeros(4)
    encoder(torch.ones(2)).sum().backward()
    encoder.half().double().float()
    nn.utils.vector_to_parameters(vector, encoder.parameters())
    decoder.weight.data = encoder.weight.data
    vector += 1
    assert decoder.weight.sum() == 4


@lookalike("sparse-shrink")
def only_empty_rows_are_dropped():
    holds(torch.eye(4, 2).to_sparse_csr().resize_(2, 2).to_dense(), torch.eye(2))


@lookalike("sparse-shrink")
def compressed_matrix_whose_spare_entries_go_with_their_rows():
    dense = torch.arange(1.0, 13.0).view(4, 3)
    holds(dense.to_sparse_csr().resize_(2, 3).to_dense(), dense[:2])
    assert torch.eye(3).to_sparse_csr().resize_(0, 3).values().numel() == 0


def assigning_inside(transform):
    weight = torch.ones(4)

    def loss(x):
        weight.data = x * 2
        return x.sum()

    transform(loss)
    try:
        holds(weight + 1, [3] * 4)
    except RuntimeError as error:  # torch reads past the tensor's end, so whether it crashes depends on the heap
        raise AssertionError("the weight can no longer be used") from error


@refused("partial-assignment")
def data_from_inside_grad():
    assigning_inside(lambda loss: torch.func.grad(loss)(torch.ones(4)))


@refused("partial-assignment")
def data_from_inside_jvp():
    assigning_inside(lambda loss: torch.func.jvp(loss, (torch.ones(4),), (torch.ones(4),)))


@refused("partial-assignment")
def data_from_inside_functionalize():
    assigning_inside(lambda loss: torch.func.functionalize(loss)(torch.ones(4)))


@refused("partial-assignment")
def data_of_a_functional_tensor_from_outside():
    outside = torch.full((4,), 3.0)

    def total(x):
        (inside := x * 1).data = outside
        return (x * inside).sum()

    holds(torch.func.functionalize(total)(torch.ones(4)), 12)


@lookalike("partial-assignment", needs=torch.__version__ >= "2.1")
def data_that_stays_on_one_side_of_a_transform():
    weight, values = torch.ones(4), torch.full((4,), 2.0)

    def loss(x):
        weight.data = values
        return (x * weight).sum()

    def total(x):
        (inside := x * 1).data = x * 2
        return inside.sum()

    holds(torch.func.grad(loss)(torch.ones(4)), values)
    holds(torch.func.functionalize(total)(torch.ones(4)), 8)
