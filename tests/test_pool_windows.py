"""For random windows, the guards refuse a max or average pool only if plain torch gets it wrong."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import safetensorops
from safetensorops._guards.operators.windows import Window

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

HUGE = st.sampled_from([2**15 + 1, 2**30, 2**31 - 1])
BACKENDS = {"dense": torch.clone, "quantized": lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.quint8)}
if torch.backends.mkldnn.is_available():
    BACKENDS["onednn"] = torch.Tensor.to_mkldnn


@st.composite
def axes(draw, dilations):
    """An axis with its window. Most fit, and padding is at most one more than torch allows."""
    kernel = draw(st.integers(1, 4))
    stride = draw(st.integers(1, 5) | HUGE)
    padding = draw(st.sampled_from([0, kernel // 2, kernel // 2, kernel // 2 + 1]))
    return draw(st.integers(1, 5)), Window(kernel, stride, padding, draw(dilations))


def poolings(dilations):
    return st.lists(axes(dilations), min_size=1, max_size=3)


def taps(size, window, position):
    """The elements that a window sees, by the definition of pooling."""
    start = position * window.stride - window.padding
    return [at for at in range(start, start + window.extent, window.dilation) if 0 <= at < size]


def count(size, window, ceil_mode):
    """The documented output size, by another route than Window.positions."""
    positions = (math.ceil if ceil_mode else math.floor)(
        (size + 2 * window.padding - window.extent) / window.stride + 1
    )
    return positions - (ceil_mode and (positions - 1) * window.stride >= size + window.padding)


def sees_only_padding(pooling, ceil_mode):
    return any(not taps(size, w, at) for size, w in pooling for at in range(count(size, w, ceil_mode)))


def fits(pooling, ceil_mode):
    return all(count(size, window, ceil_mode) > 0 for size, window in pooling)


def image_and_arguments(pooling):
    sizes, windows = zip(*pooling, strict=True)
    image = (torch.arange(2.0 * math.prod(sizes)) * 7 % 11 + 1).view(1, 2, *sizes)
    return image, dict(zip(Window._fields, zip(*windows, strict=True), strict=True))


def outcome(call):
    try:
        result = call()
    except (RuntimeError, ValueError) as error:
        return error
    return result.dequantize() if result.is_quantized else result.to_dense()


def assert_unchanged(call):
    plain = outcome(call)
    with safetensorops.guard(strict=True):
        guarded = outcome(call)
    if isinstance(plain, Exception):
        assert isinstance(guarded, type(plain))
    else:
        assert isinstance(guarded, torch.Tensor), guarded
        assert torch.equal(plain, guarded)


@pytest.mark.parametrize("backend", BACKENDS)
@seeded
@given(poolings(st.integers(1, 2)), st.booleans(), st.sampled_from(["max", "avg"]))
def test_forward_is_unchanged_unless_a_window_is_blind(backend, pooling, ceil_mode, kind):
    if kind == "avg" or backend == "onednn":
        pooling = [(size, window._replace(dilation=1)) for size, window in pooling]
    if backend == "onednn" and (sees_only_padding(pooling, ceil_mode) or not fits(pooling, ceil_mode)):
        return
    image, arguments = image_and_arguments(pooling)
    if kind == "avg":
        del arguments["dilation"]
    pool = getattr(F, f"{kind}_pool{len(pooling)}d")
    assert_unchanged(lambda: pool(BACKENDS[backend](image), **arguments, ceil_mode=ceil_mode))


@seeded
@given(poolings(st.integers(1, 7) | HUGE), st.booleans(), st.booleans())
def test_max_pool_is_refused_exactly_when_it_is_unsound(pooling, ceil_mode, return_indices):
    pooling = [
        (size, window._replace(padding=min(window.padding, window.kernel_size // 2))) for size, window in pooling
    ]
    image, arguments = image_and_arguments(pooling)

    def gradient():
        pool = getattr(F, f"max_pool{len(pooling)}d")
        result = pool(image.requires_grad_(), **arguments, ceil_mode=ceil_mode, return_indices=return_indices)
        return torch.autograd.grad((result[0] if return_indices else result).sum(), image)[0]

    if fits(pooling, ceil_mode) and not sees_only_padding(pooling, ceil_mode):
        assert_unchanged(gradient)
        return
    with safetensorops.guard(), pytest.raises(RuntimeError) as caught:
        gradient()
    if fits(pooling, ceil_mode):
        assert caught.value.finding.rule == "pool-empty-window"


@seeded
@given(poolings(st.integers(1, 3)), st.sampled_from(["Max", "Avg"]))
def test_layer_is_refused_exactly_when_no_input_suits_it(pooling, kind):
    image, arguments = image_and_arguments([(12, window) for _, window in pooling])
    if kind == "Avg":
        del arguments["dilation"]
    layer = getattr(nn, f"{kind}Pool{len(pooling)}d")
    works = isinstance(outcome(lambda: layer(**arguments)(image)), torch.Tensor)
    with safetensorops.guard("log") as found:
        layer(**arguments)
    assert works == (not found)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_geometry_agrees_with_the_definition(ceil_mode):
    for size, kernel, stride, dilation in itertools.product(range(1, 6), range(1, 6), range(1, 6), range(1, 9)):
        for padding in range(kernel // 2 + 1):
            window = Window(kernel, stride, padding, dilation)
            assert window.positions(size, ceil_mode) == count(size, window, ceil_mode)
            blind = [at for at in range(count(size, window, ceil_mode)) if not taps(size, window, at)]
            assert window.first_miss(size, ceil_mode) == min(blind, default=None)


def test_backward_names_the_forward_line():
    with safetensorops.guard():
        forward = lambda: F.max_pool1d(torch.ones(1, 1, 1, requires_grad=True), 2, 1, 1, 2)  # noqa: E731
        with pytest.raises(safetensorops.UnsafeOperationError) as caught:
            forward().backward()
    assert caught.value.finding.cause == f"{__file__}:{forward.__code__.co_firstlineno}"
