"""Labels, offsets, lengths, counts and indices that a kernel uses as addresses."""

import io

import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.nn.utils import rnn

from tests.cases import holds, lookalike, refused, rejected
from tests.release import IS_THE_TESTED_RELEASE

FAR = 10**10


def nothing():
    return torch.empty(0, dtype=torch.int64)


@refused("ctc-labels")
def label_one_too_large():
    loss = nn.CTCLoss()(torch.zeros(4, 2, 3), tensor([[3], [1]]), [4, 4], [1, 1])
    assert loss.isinf(), "a class that does not exist was given a probability"


@refused("ctc-labels")
def negative_label_among_concatenated_targets():
    F.ctc_loss(torch.zeros(4, 2, 3), tensor([1, 2, -FAR]), tensor([4, 4]), tensor([1, 2]))


@lookalike("ctc-labels")
def labels_that_are_never_read():
    scores = torch.zeros(4, 2, 3).log_softmax(2)
    assert F.ctc_loss(scores, tensor([[1, -1], [2, 1]]), (4, 4), (1, 2)).isfinite()
    assert F.ctc_loss(scores[:, 0], tensor([1, 2]), tensor(4), tensor(2)).isfinite()
    rejected(lambda: F.ctc_loss(scores, tensor([1, 2, FAR]), (4, 4), (1, 1)))


@refused("packed-sequence")
def length_beyond_the_padded_input():
    packed = rnn.pack_padded_sequence(torch.ones(2, 3, 1), [4, 2], batch_first=True)
    assert packed.batch_sizes.sum() == len(packed.data)


@refused("packed-sequence")
def negative_batch_size():
    rnn.pad_packed_sequence(rnn.PackedSequence(torch.ones(4, 2), tensor([2, 2, -(10**8)])))


@refused("packed-sequence")
def no_batch_sizes():
    torch.rnn_tanh(
        torch.ones(1, 1), nothing(), torch.ones(1, 1, 1), [torch.ones(1, 1)] * 2, False, 1, 0.0, False, False
    )


@lookalike("packed-sequence")
def batch_sizes_that_end_in_zero():
    padded, lengths = rnn.pad_packed_sequence(rnn.PackedSequence(torch.ones(3), tensor([2, 1, 0])))
    assert padded.shape == (3, 2) and lengths.tolist() == [2, 1]


@refused("bag-offsets")
def offset_before_the_indices():
    F.embedding_bag(torch.arange(5), torch.ones(8, 4), tensor([0, -(10**8), 2]), mode="sum")


@refused("bag-offsets")
def quantized_bag_with_an_offset_before_the_indices():
    torch.ao.nn.quantized.EmbeddingBag(8, 4, mode="sum")(torch.arange(5), tensor([0, -(10**8), 2]))


@refused("bag-offsets")
def indices_without_a_bag():
    nn.EmbeddingBag(8, 4, mode="max")(torch.arange(5), nothing())


@refused("bag-offsets")
def backward_without_a_bag():
    nn.EmbeddingBag(8, 4, mode="mean")(torch.arange(5), nothing()).sum().backward()


def bag_with_a_rest(rest, table, **options):
    return F.embedding_bag(tensor([1, 2, rest]), table, tensor([0, 2]), include_last_offset=True, **options)


@refused("bag-offsets")
def maximum_over_indices_beyond_the_closing_offset():
    holds(bag_with_a_rest(3, torch.arange(4.0)[:, None], mode="max"), [[2]])


@refused("bag-offsets")
def sum_of_doubles_over_indices_beyond_the_closing_offset():
    holds(bag_with_a_rest(3, torch.ones(4, 1, dtype=torch.float64), mode="sum"), [[2]])


@refused("bag-offsets")
def gradient_of_indices_beyond_the_closing_offset():
    table = torch.ones(4, 2, requires_grad=True)
    bag_with_a_rest(3, table, mode="sum").sum().backward()
    holds(table.grad[3], [0, 0])


@lookalike("bag-offsets")
def indices_beyond_the_closing_offset_that_torch_ignores():
    table = torch.ones(4, 2, requires_grad=True)
    holds(bag_with_a_rest(3, table, mode="sum"), [[2, 2]])
    for mode in ("sum", "mean", "max"):
        bag_with_a_rest(0, table, mode=mode, padding_idx=0).sum().backward()
    holds(table.grad[:, 0], [0, 2.5, 1.5, 0])


@lookalike("bag-offsets")
def empty_bags():
    weight = torch.ones(8, 1, requires_grad=True)
    holds(F.embedding_bag(torch.arange(3), weight, tensor([0, 9, 0, 9, 3])[::2], mode="sum"), [[0], [3], [0]])
    F.embedding_bag(nothing(), weight, nothing(), mode="max").sum().backward()
    assert F.embedding_bag(torch.arange(3), weight, nothing(), mode="sum").shape == (0, 1)


@refused("segment-bounds")
def offset_before_the_data():
    torch.segment_reduce(torch.ones(6), "max", offsets=tensor([-(10**8), 6], dtype=torch.int32))


@refused("segment-bounds")
def lengths_whose_sum_wraps_to_the_right_size():
    torch.segment_reduce(torch.ones(6), "sum", lengths=tensor([1 << 62] * 4 + [6]))


@refused("segment-bounds")
def one_row_of_lengths_for_many_of_data():
    sums = torch.segment_reduce(torch.ones(5000, 3), "sum", lengths=tensor([[3]]), axis=1)
    assert (sums == 3).all()


@refused("segment-bounds")
def no_row_of_offsets_at_all():
    torch.segment_reduce(torch.ones(5, 3), "sum", offsets=torch.empty(0, 2, dtype=torch.int64), axis=1)


@lookalike("segment-bounds")
def segments_that_cover_part_of_the_data():
    data = torch.arange(6.0)
    holds(torch.segment_reduce(data, "sum", offsets=tensor([1, 1, 4])), [0, 6])
    holds(torch.segment_reduce(data, "sum", lengths=tensor([2, 1]), unsafe=True), [1, 2])


@refused("repeat-counts")
def negative_count_hidden_by_output_size():
    torch.repeat_interleave(tensor([10**8, 1 - 10**8]), output_size=1)


@refused("repeat-counts")
def one_count_whose_total_wraps():
    torch.ones(4).repeat_interleave(repeats=tensor([1 << 62]))


@lookalike("repeat-counts")
def counts_of_zero_and_negative_data():
    holds(tensor([-1, -2]).repeat_interleave(tensor([0, 2]), output_size=2), [-2, -2])
    holds(torch.repeat_interleave(tensor([-1]), 2), [-1, -1])
    rejected(lambda: torch.repeat_interleave(tensor([-1, 2])))


@refused("sparse-indices")
def coordinate_that_spills_into_the_next_row():
    assert not torch.sparse_coo_tensor([[0], [4]], [1.0], (4, 4)).to_dense()[1].any()


@refused("sparse-indices")
def too_few_row_pointers():
    torch.sparse_csr_tensor([0, 1], [0], [1.0], (5000, 2)) @ torch.ones(2, 2)


@refused("sparse-indices")
def column_pointer_beyond_the_values():
    torch.sparse_csc_tensor([0, 1, 10**8], [0, 1], [1.0, 1.0], (2, 2)).to_sparse_coo()


@refused("sparse-indices")
def block_column_counted_in_elements():
    blocks = torch.sparse_bsr_tensor([0, 1, 1], [2], torch.ones(1, 2, 2), (4, 4))
    assert not blocks.to_dense()[2:].any()


@refused("sparse-indices", needs=IS_THE_TESTED_RELEASE)
def masked_minimum_of_a_matrix_with_an_empty_row():
    """Torch itself builds the result with a value for each row, but a column only for those that have entries."""
    table = torch.tensor([[0.0, 0], [1, 2], [3, 4]])
    least = torch.masked.amin(table.to_sparse_csr(), 1, keepdim=True, mask=(table > 0).to_sparse_csr())
    holds(least @ torch.ones(1, 1), [[0], [1], [3]])


@refused("sparse-indices")
def fewer_values_than_columns():
    product = torch.sparse_csr_tensor([0, 1, 5000], [0] * 5000, [1.0], (2, 1)) @ torch.ones(1, 1)
    assert product.abs().max() <= 1


@lookalike("sparse-indices")
def sparse_tensors_of_every_layout():
    dense = torch.eye(4).expand(2, 4, 4).contiguous()
    for layout, block in (torch.sparse_csr, None), (torch.sparse_bsr, (2, 1)):
        made = dense.to_sparse(layout=layout, blocksize=block)
        parts = made.crow_indices(), made.col_indices(), made.values()
        holds(torch.sparse_compressed_tensor(*parts, layout=layout).to_dense(), dense)
    holds(torch.sparse_csc_tensor([0, 2], [2, 0], [1.0, 2.0], (3, 1)).to_dense(), [[2], [0], [1]])
    holds(torch.sparse_coo_tensor([[1, 1]], [[1.0], [2.0]], (2, 1)).to_dense(), [[0], [3]])
    assert torch.sparse_coo_tensor(size=(2, 0)).shape == (2, 0)


@lookalike("sparse-indices")
def old_file_format_fills_the_indices_in_afterwards():
    file = io.BytesIO()
    torch.save(torch.eye(300).to_sparse(), file, _use_new_zipfile_serialization=False)
    holds(torch.load(io.BytesIO(file.getvalue()), weights_only=False).to_dense(), torch.eye(300))


def placeholder_columns():
    return torch.sparse_csr_tensor([0, 1, 2], [-1, -1], [1.0, 1.0], (2, 2))


@lookalike("sparse-indices")
def indices_filled_in_later_with_the_checks_switched_off():
    with torch.sparse.check_sparse_tensor_invariants(False):
        matrices = [placeholder_columns()]
    matrices.append(torch.sparse.check_sparse_tensor_invariants(False)(placeholder_columns)())
    torch.sparse.check_sparse_tensor_invariants.disable()
    for matrix in (*matrices, placeholder_columns()):
        matrix.col_indices().copy_(torch.arange(2))
        holds(matrix.to_dense(), [[1, 0], [0, 1]])


@refused("sparse-indices")
def stray_coordinate_once_the_checks_are_no_longer_switched_off():
    with torch.sparse.check_sparse_tensor_invariants(False):
        torch.sparse.check_sparse_tensor_invariants.disable()
    torch.sparse_coo_tensor([[1 << 40]], [1.0], (4,)).to_dense()
