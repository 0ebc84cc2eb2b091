"""Every pooling layer of torch.nn refuses impossible arguments on the line that builds it."""

import pytest
from torch import nn

import safetensorops

VALID = {
    "MaxPool": {"kernel_size": 2, "stride": 1, "padding": 1, "dilation": 1},
    "AvgPool": {"kernel_size": 2, "stride": 1, "padding": 1},
    "LPPool": {"norm_type": 2, "kernel_size": 2, "stride": 1},
    "MaxUnpool": {"kernel_size": 2, "stride": 1},
    "FractionalMaxPool": {"kernel_size": 2, "output_size": 2},
    "AdaptiveAvgPool": {"output_size": 2},
    "AdaptiveMaxPool": {"output_size": 2},
}
LAYERS = [name for name in dir(nn) if "ool" in name and name[-1] == "d"]
SIZES = [(name, argument) for name in LAYERS for argument in VALID[name[:-2]] if argument != "norm_type"]


def build(name, **changes):
    subclass = type("Subclass", (getattr(nn, name),), {})
    with safetensorops.guard():
        return subclass(**{**VALID[name[:-2]], **changes})


def unless_torch_checks_the_norm():
    try:
        nn.LPPool1d(0.0, 2)
    except ValueError:
        return pytest.mark.skip("this torch refuses the layer by itself")
    return ()


@pytest.mark.parametrize("name", LAYERS)
def test_valid_layer_is_built_as_usual(name):
    assert build(name).extra_repr() == getattr(nn, name)(**VALID[name[:-2]]).extra_repr()


@pytest.mark.parametrize(("name", "argument"), SIZES)
def test_negative_size_is_refused(name, argument):
    with pytest.raises(ValueError, match=rf"{argument}.*-3"):  # some releases check a few of these themselves
        build(name, **{argument: -3})


@pytest.mark.parametrize(
    ("name", "changes", "error"),
    [
        ("MaxPool2d", {"padding": 2}, RuntimeError),
        ("MaxPool2d", {"padding": "same"}, TypeError),
        ("MaxPool2d", {"kernel_size": (2, 2, 2)}, RuntimeError),
        ("MaxPool3d", {"kernel_size": 5, "dilation": 1 << 30}, RuntimeError),
        ("AvgPool1d", {"stride": 1 << 31}, RuntimeError),
        ("AvgPool2d", {"kernel_size": True, "padding": 0}, TypeError),
        ("AvgPool3d", {"divisor_override": 0}, RuntimeError),
        ("AdaptiveAvgPool2d", {"output_size": (7, 3.5)}, TypeError),
        ("AdaptiveMaxPool3d", {"output_size": (2, 2)}, RuntimeError),
        pytest.param("LPPool1d", {"norm_type": 0.0}, ZeroDivisionError, marks=unless_torch_checks_the_norm()),
    ],
)
def test_refusal_has_the_type_that_forward_would_raise(name, changes, error):
    with pytest.raises(error) as caught:
        build(name, **changes)
    assert (caught.value.finding.rule, caught.value.finding.file) == ("pool-arguments", __file__)


def test_one_layer_makes_one_finding():
    with safetensorops.guard("log") as found:
        nn.MaxPool2d(-1)
    assert [finding.count for finding in found] == [1]
