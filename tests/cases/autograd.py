"""Changes that autograd is not told about."""

from inspect import signature

import torch
from torch import nn

from tests.cases import BIG, holds, lookalike, refused

FUSES_ON_CPU = "fused" in signature(torch.optim.Adagrad).parameters
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")


def threes():
    return nn.Parameter(torch.full((4,), 3.0))


def step(optimizer):
    for p in optimizer.param_groups[0]["params"]:
        p.grad = torch.ones_like(p)
    optimizer.step()
    optimizer.zero_grad()


@refused("stale-gradient-shape")
def parameter_grown_while_an_old_loss_lives():
    p = nn.Parameter(torch.ones(1, 2))
    old_loss = p.sum()
    old_loss.backward()
    p.grad = None
    p.data = torch.ones(3, 2)
    (2 * p).sum().backward()
    holds(p.grad, torch.full((3, 2), 2))


@refused("stale-gradient-shape")
def the_same_through_a_placeholder_and_grad():
    p = nn.Parameter(torch.ones(2))
    old_loss = p.sum()
    p.data = torch.empty(0)
    p.data = torch.ones(3, 2)
    holds(torch.autograd.grad((2 * p).sum(), p)[0], torch.full((3, 2), 2))
    del old_loss


@refused("replaced-values")
def data_assigned_before_backward():
    p = threes()
    loss = (p * p).sum()
    p.data = torch.ones(4)
    loss.backward()
    holds(p.grad, [6] * 4)


@refused("replaced-values")
def vector_to_parameters_before_backward():
    norm, x = nn.LayerNorm(3), torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    (expected,) = torch.autograd.grad(norm(x)[0], x)
    loss = norm(x)[0]
    nn.utils.vector_to_parameters(torch.zeros(6), norm.parameters())
    loss.backward()
    holds(x.grad, expected)


@refused("replaced-values")
def input_buffer_rebound_before_backward():
    p, batch = threes(), torch.ones(4)
    loss = (p * batch).sum()
    batch.data = torch.zeros(4)
    loss.backward()
    holds(p.grad, [1] * 4)


@refused("replaced-values")
def weights_clipped_through_data_before_backward():
    p = threes()
    loss = (p * p).sum()
    p.data[1:].clamp_(-1, 1)
    loss.backward()
    holds(p.grad, [6] * 4)


class Doubling(torch.autograd.Function):
    """Its backward works in place."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


@refused("shared-gradient")
def residual_branch_scales_its_gradient_in_place():
    p = threes()
    ((p + Doubling.apply(p)) * 1).sum().backward()
    holds(p.grad, [3] * 4)


@lookalike("shared-gradient")
def each_branch_has_a_part_of_the_gradient():
    p = threes()
    (torch.cat([p * 1, Doubling.apply(p)]) * 1).sum().backward()
    holds(p.grad, [3] * 4)


@refused("early-fused-step", needs=FUSES_ON_CPU and SHOWS_SAVED_TENSORS)
def fused_step_before_backward():
    p = threes()
    loss = (p * p).sum()
    step(torch.optim.SGD([p], lr=1, fused=True))
    loss.backward()
    holds(p.grad, [6] * 4)


@refused("early-fused-step", needs=FUSES_ON_CPU and SHOWS_SAVED_TENSORS)
def critic_stepped_before_the_generator_uses_its_output():
    critic, fake = nn.Linear(2, 1, bias=False), torch.ones(1, 2, requires_grad=True)
    weight, verdict = critic.weight.detach().clone(), critic(fake)
    step(torch.optim.AdamW(critic.parameters(), lr=1, fused=True))
    verdict.sum().backward()
    holds(fake.grad, weight)


@refused("fused-layout", needs=FUSES_ON_CPU)
def parameter_outgrows_its_moments():
    p = threes()
    optimizer = torch.optim.Adam([p], fused=True)
    step(optimizer)
    p.data = torch.ones(BIG)
    step(optimizer)
    assert optimizer.state[p]["exp_avg"].shape == p.shape


def _switch_to_channels_last(make_optimizer):
    def train(fused):
        torch.manual_seed(0)
        conv, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 5, 5)
        optimizer = make_optimizer(conv.parameters(), lr=0.01, fused=fused)
        for _ in range(2):
            optimizer.zero_grad()
            conv(x).square().sum().backward()
            optimizer.step()
            conv.to(memory_format=torch.channels_last)
        return conv.weight

    assert torch.allclose(train(True), train(False), atol=1e-5)


@refused("fused-layout", needs=FUSES_ON_CPU)
def channels_last_in_mid_training_with_adamw():
    _switch_to_channels_last(torch.optim.AdamW)


@refused("fused-layout", needs=FUSES_ON_CPU)
def channels_last_in_mid_training_with_momentum():
    _switch_to_channels_last(lambda *args, **options: torch.optim.SGD(*args, momentum=0.9, **options))


@refused("fused-layout", needs=FUSES_ON_CPU)
def channels_last_in_mid_training_with_adagrad():
    _switch_to_channels_last(torch.optim.Adagrad)


@refused("fused-layout", needs=FUSES_ON_CPU)
def parameter_with_gaps():
    flat = torch.zeros(8)
    step(torch.optim.SGD([nn.Parameter(flat[::2])], lr=1, fused=True))
    holds(flat, [-1, 0] * 4)


@lookalike("stale-gradient-shape")
def sharded_between_steps_under_a_hooked_accumulator():
    p, fired = nn.Parameter(torch.ones(2, 2)), []
    accumulator = p.expand_as(p).grad_fn.next_functions[0][0]
    accumulator.register_hook(lambda *_: fired.append(True))
    for placeholder in (torch.ones(2), torch.empty(0), torch.ones(3, 2, 2)):
        p.data = placeholder
        p.data = torch.ones(2, 2)
        p.sum().backward()
    assert len(fired) == 3


@lookalike("stale-gradient-shape")
def grown_after_the_old_loss_is_gone():
    p = nn.Parameter(torch.ones(1, 2))
    p.sum().backward()
    p.grad, p.data = None, torch.ones(3, 2)
    p.sum().backward()
    holds(p.grad, torch.ones(3, 2))


@lookalike("replaced-values")
def placeholder_then_a_copy_of_the_same_values():
    p, x = threes(), torch.ones(4, requires_grad=True)
    y = p * x
    p.data = torch.empty(0)
    y.register_hook(lambda _: setattr(p, "data", torch.full((4,), 3.0)))
    y.sum().backward()
    holds(x.grad, [3] * 4)


@lookalike("replaced-values")
def averaged_weights_swapped_in_and_out():
    p = threes()
    loss = (p * p).sum()
    for _ in range(20):
        live, p.data = p.data, torch.ones(4)
        assert (p * p).sum() == 4
        p.data = live
    loss.backward()
    holds(p.grad, [6] * 4)


@lookalike("replaced-values")
def saved_view_keeps_the_old_memory():
    layer, x = nn.Linear(2, 1, bias=False), torch.ones(1, 2, requires_grad=True)
    nn.init.constant_(layer.weight, 3)
    loss = layer(x).sum()
    layer.weight.data = layer.weight.data.clamp(-1, 1)
    loss.backward()
    holds(x.grad, [[3, 3]])


@lookalike("early-fused-step", "fused-layout", needs=FUSES_ON_CPU)
def fused_training_in_channels_last():
    conv, odd = nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last), nn.Parameter(torch.zeros(2, 1, 3))
    optimizer = torch.optim.Adam([*conv.parameters(), odd], amsgrad=True, fused=True)
    for _ in range(3):
        loss = conv(torch.ones(1, 2, 3, 3)).sum()
        loss.backward(retain_graph=True)
        odd.grad = torch.ones(6).as_strided((2, 1, 3), (3, 1, 1))
        optimizer.step()
    assert (odd < 0).all()
