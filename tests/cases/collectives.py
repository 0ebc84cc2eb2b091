"""Gloo collectives on strided tensors. tests/collectives tries every call with every layout."""

import functools

import torch
import torch.distributed as dist

from tests.cases import holds, lookalike, refused, repaired
from tests.ranks import on_two_ranks

RULE = "strided-collective"


def on_both_ranks(program):
    @functools.wraps(program)
    def run():
        on_two_ranks(program)

    return run


@repaired(RULE)
@on_both_ranks
def broadcast_of_a_column(rank):
    table = torch.full((4, 2), 1.0 - rank)
    dist.broadcast(table[:, 0], src=0)
    holds(table, [[1, 1 - rank]] * 4)


@repaired(RULE)
@on_both_ranks
def sum_of_an_expanded_gradient(rank):
    def reduce(gradient):
        dist.all_reduce(gradient)

    weight, seeds = torch.ones(4, requires_grad=True), torch.ones(4)
    (activation := weight * 1).register_hook(reduce)
    activation.sum().backward(seeds[0])
    holds(seeds[1:], [1] * 3)
    holds(weight.grad, [2] * 4)


@repaired(RULE)
@on_both_ranks
def scatter_of_transposed_parts(rank):
    parts, output = torch.arange(12.0).view(2, 2, 3).mT, torch.empty(3, 2)
    dist.scatter(output, list(parts) if rank == 0 else None)
    holds(output, parts[rank])


@refused(RULE)
@on_both_ranks
def expanded_tensor_receives_differing_values(rank):
    values = torch.arange(4.0) if rank == 0 else torch.zeros(4)[:1].expand(4)
    dist.broadcast(values, src=0)
    holds(values, range(4))


@lookalike(RULE)
@on_both_ranks
def ranks_share_a_layout_or_gloo_copies(rank):
    values = torch.arange(24.0).view(1, 2, 3, 4)
    for gradient in (values.contiguous(memory_format=torch.channels_last), values.mT.contiguous().mT):
        dist.all_reduce(gradient)
        holds(gradient, 2 * values)
    table = torch.zeros(3, 2)
    dist.all_gather(list(table.T), torch.full((1,), float(rank)).expand(3))
    holds(table, [[0, 1]] * 3)
