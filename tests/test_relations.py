"""Passes are remembered by the relations among sizes: new lengths run no Python, and no fault hides among them."""

import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safetensorops
from safetensorops import _hooks
from safetensorops._checking import handlers
from safetensorops._checking.relations import CACHING
from safetensorops._operators import schemas
from safetensorops._runtime import engine
from tests import routes
from tests.test_precondition_triggers import would_object

pytestmark = pytest.mark.skipif(not _hooks.backend().reads_layout, reason="triggers need the native core")


def models():
    convolutional = nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2),
        nn.ConvTranspose2d(4, 4, 2, 2),
        nn.Upsample(scale_factor=2),
        nn.ReflectionPad2d(1),
        nn.AdaptiveAvgPool2d(1),
    )
    bag, lstm, gru = nn.EmbeddingBag(9, 4), nn.LSTM(8, 6), nn.GRU(8, 6)
    encoder = nn.TransformerEncoderLayer(8, 2, 16)

    def run(length):
        steps, keys = torch.rand(length, 2, 8), torch.rand(1, 2, length, 8)
        convolutional(torch.rand(3, 2, length, length + 9))
        bag(torch.zeros(3 * length, dtype=torch.long), torch.arange(length))
        lstm(steps), gru(steps), encoder(steps)
        F.scaled_dot_product_attention(keys[:, :, :1], keys, keys)
        F.cross_entropy(torch.cat([steps, F.pad(steps, (0, 0, 0, 0, 0, length))])[:, 0], torch.zeros(3 * length).long())

    return run


def test_new_lengths_run_no_check():
    run, entered = models(), []
    with safetensorops.guard():
        run(100), run(101)
        sys.setprofile(lambda frame, *_: entered.append(frame.f_globals["__name__"]))
        try:
            for length in range(102, 110):
                run(length)
        finally:
            sys.setprofile(None)
    assert "torch.nn.functional" in entered and "safetensorops._checking.preconditions" not in entered


def attention(size, rng):
    batch, heads, length = size(), size(), size()
    query, key, value = (torch.ones(size(batch), size(heads), size(length), 2) for _ in range(3))
    return {"query": query, "key": key, "value": value}


def channels(size, rng):
    count = size()
    vectors = {name: torch.ones(size(count)) for name in ("weight", "bias", "running_mean", "running_var")}
    return {"input": torch.ones(2, count), **vectors, "training": False, "momentum": 0.1, "eps": 0.1}


def dilated_pool(size, rng):
    window = {"kernel_size": [2], "stride": [1], "padding": [rng.randrange(2)], "dilation": [rng.choice([1, 3, 4])]}
    input = torch.ones(1, size(), size())
    return {"self": input, "grad_output": input, "indices": input.long(), "ceil_mode": False, **window}


def huge_stride(size, rng):
    window = {"stride": [rng.choice([1, 1 << 61])], "padding": [0], "dilation": [1], "output_padding": [0]}
    return {"input": torch.ones(1, 1, size()), "weight": torch.ones(1, 1, 2), "groups": 1, **window}


def recurrence(size, rng):
    width, hidden, batch = size(3), size(2), size(3)
    return {
        "input": torch.ones(size(), batch, size(width)),
        "hx": [torch.ones(size(2), size(batch), hidden) for _ in range(2)],
        "params": [torch.ones(size(4 * hidden), width), torch.ones(4 * hidden, size(hidden))],
        **dict.fromkeys(("has_biases", "train", "bidirectional", "batch_first"), False),
        "num_layers": 1,
        "dropout": 0.0,
    }


SAMPLERS = {
    "aten::scaled_dot_product_attention": attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu": attention,
    "aten::native_batch_norm": channels,
    "aten::max_pool2d_with_indices_backward": dilated_pool,
    "aten::conv_transpose1d": huge_stride,
    "aten::lstm": recurrence,
}


@pytest.mark.parametrize("operator", SAMPLERS)
def test_no_fault_hides_behind_an_earlier_pass(operator):
    if not (overloads := schemas.schemas_of(operator)):
        pytest.skip("this torch lacks the operator")
    rng, verdicts = random.Random(0), []
    guards = [(rule, guard) for rule in engine.RULES.values() for guard in rule.guards if guard.function in CACHING]

    def size(usual=None):
        return rng.randrange(7) if usual is None or rng.random() < 0.15 else usual

    with safetensorops.guard():
        for _ in range(400):
            drawn = SAMPLERS[operator](size, rng)
            schema = next(each for each in overloads if each.parameters[0].name in drawn)
            arguments = {each.name: drawn.get(each.name, each.default) for each in schema.parameters}
            concerned = (each for each in guards if handlers.concerns(each[1], schema))
            verdicts.append(any(would_object(*each, schema, arguments) for each in concerned))
            overload = getattr(getattr(torch.ops.aten, operator[len("aten::") :]), schema.overload or "default")
            keywords = {each.name: arguments[each.name] for each in schema.parameters if each.is_keyword_only}
            try:
                with routes.Stop():
                    overload(*(value for name, value in arguments.items() if name not in keywords), **keywords)
            except safetensorops.UnsafeOperationError:
                continue
            except (routes.StoppedError, RuntimeError):
                pass
            assert not verdicts[-1], arguments
    assert 10 <= sum(verdicts) <= len(verdicts) - 10, "the draws hardly reach one side"
