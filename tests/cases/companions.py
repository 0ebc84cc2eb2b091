"""One tensor sets the bounds of a kernel's loops, and another is assumed to match."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from tests.cases import BIG, holds, lookalike, refused

HAS_ONEDNN = torch.backends.mkldnn.is_available()


@refused("attention-shapes")
def value_cache_one_step_behind():
    query, keys = torch.ones(1, 1, 1, 8), torch.ones(1, 1, 4, 8)
    values = torch.arange(24.0).view(1, 1, 3, 8)
    stale = F.scaled_dot_product_attention(query, keys, values)
    assert not torch.equal(stale, F.scaled_dot_product_attention(query, keys[:, :, :3], values)), "a key was ignored"


@refused("attention-shapes")
def far_more_values_than_keys():
    key = torch.ones(1, 1, 1, 8)
    F.scaled_dot_product_attention(query=key, key=key, value=torch.ones(1, 1, BIG, 8))


@lookalike("attention-shapes")
def attention_that_broadcasts():
    result = F.scaled_dot_product_attention(torch.ones(2, 4, 5, 8), torch.ones(2, 1, 3, 8), torch.ones(1, 1, 3, 6))
    assert result.shape == (2, 4, 5, 6)


@refused("rnn-shapes")
def gru_cell_with_a_batched_state_for_one_input():
    nn.GRUCell(7, 1)(torch.ones(7), torch.zeros(1, 1))


@refused("rnn-shapes", needs=HAS_ONEDNN and torch.__version__ >= "2.6")  # older layers check the state
def packed_input_with_the_state_of_a_smaller_batch():
    state = torch.zeros(1, 1, 512)
    nn.LSTM(2, 512)(rnn.pack_padded_sequence(torch.ones(2, 4000, 2), [2] * 4000), (state, state))


@refused("rnn-shapes", needs=HAS_ONEDNN)
def lstm_weight_replaced_by_a_narrower_one():
    layer, memory = nn.LSTM(2, 4), torch.zeros(32, 1)
    layer.weight_ih_l0.data = memory[:16]
    before = layer(torch.ones(1, 1, 2))[0]
    memory[16:] = 9
    assert torch.equal(layer(torch.ones(1, 1, 2))[0], before), "the output depends on memory behind the weight"


@refused("rnn-shapes")
def gru_with_two_gates():
    layer = nn.GRU(2, 1, bias=False)
    layer.weight_ih_l0.data = torch.ones(2, 2)
    layer(torch.ones(3, 2, 2))


@lookalike("rnn-shapes", "packed-sequence")
def recurrent_layers_of_every_build():
    x = torch.ones(5, 3, 2)
    packed = rnn.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)
    for layer in (
        nn.LSTM(2, 4, num_layers=2, bidirectional=True, proj_size=3),
        nn.LSTM(2, 4, bias=False, batch_first=True),
        nn.GRU(2, 1, num_layers=3, bidirectional=True),
    ):
        layer(x, layer(x)[1])
        layer(x[:, 0])
        assert rnn.pad_packed_sequence(layer(packed)[0])[1].tolist() == [2, 4, 1]
    assert nn.LSTMCell(2, 1)(x[0, 0])[0].shape == nn.GRUCell(2, 1)(x[0, 0], torch.ones(1)).shape == (1,)


@refused("weight-norm-shapes")
def weight_grown_under_weight_norm():
    layer = nn.utils.weight_norm(nn.Linear(1, 2, bias=False))
    layer.weight_v = nn.Parameter(torch.ones(BIG, 1))
    layer(torch.ones(1))


@refused("weight-norm-shapes")
def weight_pruned_under_weight_norm():
    layer = nn.utils.weight_norm(nn.Linear(1, 4000, bias=False))
    layer.weight_v = nn.Parameter(torch.ones(2, 1))
    layer(torch.ones(1)).sum().backward()
    assert not layer.weight_g.grad[2:].any(), "unused gains have a gradient"


@refused("weight-norm-shapes")
def weight_without_rows():
    layer = nn.utils.weight_norm(nn.Linear(1, 2, bias=False))
    layer.weight_v, layer.weight_g = nn.Parameter(torch.ones(0, 1)), nn.Parameter(torch.ones(0, 1))
    layer(torch.ones(1))


@refused("weight-norm-shapes")
def empty_weight_without_a_gain_for_each_slice():
    torch._weight_norm(torch.ones(5, 0, 3), torch.ones(1, 0, 3), 2)


@lookalike("weight-norm-shapes")
def weight_norm_along_every_dimension():
    for dim in (0, 1, 2, None):
        nn.utils.weight_norm(nn.Conv1d(2, 3, 4), dim=dim)(torch.ones(1, 2, 4)).sum().backward()


@refused("batch-norm-shapes")
def running_statistics_too_short():
    torch.native_batch_norm(torch.ones(2, BIG), None, None, torch.zeros(1), torch.ones(1), True, 0.1, 1e-5)


@refused("batch-norm-shapes")
def evaluation_without_statistics():
    x = torch.ones(2, 3)
    torch.native_batch_norm(x, None, None, running_mean=None, running_var=None, training=False, momentum=0, eps=1)


@refused("batch-norm-shapes")
def update_of_empty_statistics():
    torch.batch_norm_update_stats(torch.ones(2, 3), torch.empty(0), torch.empty(0), 0.1)


@refused("batch-norm-shapes", needs=torch.__version__ >= "2.1")  # before that, forward itself dies
def backward_of_an_empty_batch():
    x = torch.ones(0, 1, requires_grad=True)
    torch.native_batch_norm(x, None, None, torch.zeros(1), torch.ones(1), False, 0.1, 1e-5)[0].sum().backward()


@lookalike("batch-norm-shapes")
def statistics_left_out_or_to_spare():
    x, means = torch.ones(2, 3), torch.zeros(4)
    torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    torch.batch_norm_update_stats(x, means, None, 0.5)
    holds(means, [0.5, 0.5, 0.5, 0])
