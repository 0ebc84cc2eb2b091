"""Constructors of pooling layers. tests/test_pool_layers.py goes through every class."""

import pickle

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.cases import lookalike, refused


def pooled_size(layer):
    return tuple(layer(torch.ones(1, 2, 6, 6)).shape[2:])


@refused("pool-arguments", latent=True)
def negative_output_size():
    nn.AdaptiveAvgPool2d((-5, 7))


@refused("pool-arguments", latent=True)
def subclass_that_computes_its_size():
    class Halving(nn.AdaptiveMaxPool1d):
        def __init__(self, length):
            super().__init__(output_size=length / 2)

    Halving(8)


@refused("pool-arguments")
def fractional_kernel_of_zero():
    assert nn.FractionalMaxPool2d(0, output_size=2)(torch.ones(1, 1, 6, 6)).isfinite().all()


@lookalike("pool-arguments")
def sizes_in_odd_forms():
    assert pooled_size(nn.MaxPool2d(np.int64(2), [], (1,), (torch.tensor(1),))) == (4, 4)
    assert pooled_size(nn.AvgPool2d((2, True))) == (3, 6)
    assert pooled_size(nn.AdaptiveAvgPool2d((None, 0))) == (6, 0)
    assert pooled_size(nn.AdaptiveMaxPool2d(np.array([2, 30]))) == (2, 30)
    assert pooled_size(nn.FractionalMaxPool2d(iter([2, 2]), output_size=3)) == (3, 3)
    assert pooled_size(nn.LPPool2d(-0.5, 2)) == (3, 3)
    nn.MaxUnpool2d(2, padding=-1)


@lookalike("pool-arguments")
def placeholder_filled_in_later():
    layer = nn.MaxPool2d(None, padding=2)
    layer.kernel_size, layer.stride = 5, 1
    assert pooled_size(pickle.loads(pickle.dumps(layer))) == (6, 6)


@lookalike("pool-arguments")
def subclass_with_a_padding_of_its_own():
    class SamePool(nn.MaxPool2d):
        def forward(self, x):
            return F.max_pool2d(x, self.kernel_size, 1, self.kernel_size // 2 if self.padding == "same" else 0)

    assert pooled_size(SamePool(3, padding="same")) == (6, 6)
