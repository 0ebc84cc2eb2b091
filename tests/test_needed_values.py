"""What backward needs is changed by a route that autograd cannot see."""

import ctypes
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases import autograd as cases
from tests.cases.autograd import Doubling, step, threes
from tests.training import collector, found_in, line_with, rules_of

CHANGED, changed = collector()
SHARED, shared = collector()
CORRECT, correct = collector()


class Product(torch.autograd.Function):
    """It keeps one operand on `ctx`, and fills its result through a pointer, as a kernel would."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor, values, result = factor, x * factor, torch.zeros_like(x)
        ctypes.memmove(result.detach().data_ptr(), values.data_ptr(), 16)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


@changed
def activation_through_numpy():
    hidden = threes().sigmoid()
    hidden.detach().numpy()[0] = 0  # here
    hidden.sum().backward()


@changed
def input_through_its_pointer():
    batch = torch.ones(4)
    loss = (threes() * batch).sum()
    ctypes.memset(batch.data_ptr(), 0, 16)  # here
    loss.backward()


@changed
def transposed_weight_by_an_old_optimizer_between_two_backwards():
    layer, x = nn.Linear(4, 4), threes()
    first, second = layer(x).sum(), layer(x).sum()
    first.backward()
    layer.weight.data.add_(layer.weight.grad, alpha=-0.1)  # here
    second.backward()


@changed
def operand_on_the_context():
    factor = torch.ones(4)
    result = Product.apply(threes(), factor)
    factor[2] = 5  # here
    result.sum().backward()


@correct
def values_are_swapped_out_and_back_through_data():
    p = threes()
    loss = (p * p).sum()
    p.data.copy_(torch.ones(4))
    (p * p).sum()
    p.data[:2] = 7
    p.data.copy_(torch.full((4,), 3.0))
    loss.backward()


@correct
def other_part_of_a_flat_buffer_is_written():
    flat = torch.ones(8)
    p = nn.Parameter(flat[:4])
    loss = (p * p).sum()
    flat.data[4:].zero_()
    p.detach().numpy().sum()
    loss.backward()
    p.data.sub_(p.grad)
    (p * p).sum().backward()


@correct
def function_fills_and_saves_its_own_result():
    factor = torch.ones(4)
    checkpoint(Product.apply, Product.apply(threes(), factor), factor, use_reentrant=True).sum().backward()
    factor.zero_()


@correct
def statistics_change_between_two_forwards():
    norm = nn.BatchNorm1d(2)
    loss = norm(torch.eye(2)).square().sum()
    norm.running_mean.data.add_(1)
    (loss + norm(torch.eye(2)).square().sum()).backward()


@correct
def storage_is_freed_and_refilled_for_a_second_forward():
    p = threes()
    loss = (p * p).sum()
    for size in 0, 16:
        p.untyped_storage().resize_(size)
    p.data.copy_(torch.full((4,), 3.0))
    (loss + (p * p).sum()).backward()


@correct
def forward_goes_on_in_another_thread():
    p, results = threes(), []
    p.sum(), p.sum(), p.data.add_(1)
    hidden = p * 1
    worker = threading.Thread(target=lambda: results.append(hidden * p))
    worker.start(), worker.join()
    results[0].sum().backward()


@pytest.mark.parametrize("program", CHANGED)
def test_change_is_found_with_its_line(program):
    if program.__name__ == "operand_on_the_context" and not hasattr(torch.autograd.Function.apply, "__code__"):
        pytest.skip("this torch applies a Function without Python, so its inputs are not seen")
    (finding,) = found_in(program, "replaced-values", policy="log", strict=True)
    assert (finding.rule, finding.cause) == ("replaced-values", line_with(program, "# here"))


def test_a_change_that_torch_sees_is_left_to_torch():
    def program():
        hidden = threes().exp()
        hidden.detach().mul_(2)
        hidden.sum().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation") as error:
        found_in(program, "replaced-values", strict=True)
    assert type(error.value) is RuntimeError


@shared
def hook_scales_one_of_two_losses():
    first, second = threes().sum(), threes().sum()
    second.register_hook(lambda gradient: gradient.mul_(2))
    (first + second).backward()


@shared
def gradient_passes_through_a_view():
    p = threes()
    ((p.exp().view(2, 2) + Doubling.apply(p).view(2, 2)) * 2).sum().backward()


@correct
def other_branch_has_run_already():
    p = threes()
    ((Doubling.apply(p) + threes() * 3) * 1).sum().backward()


@correct
def other_branch_is_not_needed():
    p = threes()
    torch.autograd.grad(((threes() * 3 + Doubling.apply(p)) * 1).sum(), p)


@correct
def gradient_is_the_engines_own_sum():
    doubled = Doubling.apply(threes())
    ((doubled + doubled) * 1).sum().backward()


@pytest.mark.parametrize("program", SHARED)
def test_shared_gradient_is_found(program):
    assert rules_of(found_in(program, "shared-gradient", policy="log", strict=True)) == ["shared-gradient"]


@pytest.mark.parametrize("program", CORRECT)
def test_correct_program_is_left_alone(program):
    assert found_in(program, strict=True) == []


@pytest.mark.skipif(not (cases.FUSES_ON_CPU and cases.SHOWS_SAVED_TENSORS), reason="this torch lacks a feature")
@pytest.mark.parametrize("is_used", [False, True])
def test_a_trial_reports_an_early_fused_step_behind_a_new_loss(is_used):
    def program():
        p = threes()
        old, optimizer = p * p, torch.optim.SGD([p], lr=1, fused=True)
        for _ in range(3):
            (p * p).sum().backward()
            step(optimizer)
        ((old if is_used else p) * 2).sum().backward()

    assert rules_of(found_in(program, policy="log")) == ["early-fused-step"] * is_used
