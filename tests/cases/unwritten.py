"""Memory from to_empty() and torch.empty."""

import copy
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.cases import holds, lookalike, noticed, refused

STRICT = "unwritten-memory"
BOTH = ("unwritten-parameter", STRICT)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)
        self.register_buffer("rates", torch.arange(1.0, 1001.0), persistent=False)

    def forward(self, x):
        return self.project(x) * self.rates[:4]


def emptied(kind=Rotary, *arguments, device="cpu"):
    with torch.device("meta"):
        module = kind(*arguments)
    return module.to_empty(device=device)


def loaded(model):
    model.load_state_dict(Rotary().state_dict())
    return model


@noticed("unwritten-parameter")
def bias_that_the_checkpoint_lacks():
    layer = nn.utils.skip_init(nn.Linear, 4, 4)
    layer.load_state_dict({"weight": torch.eye(4)}, strict=False)
    holds(layer(torch.ones(4)), torch.ones(4))


@noticed("unwritten-parameter")
def gain_that_no_initialiser_covers():
    layer = nn.Linear(2, 2)
    layer.gain = nn.Parameter(torch.Tensor(600))
    holds(layer.gain * 2, torch.zeros(600))


@refused(STRICT)
def rows_that_a_loop_has_skipped():
    totals = torch.empty(3, 600)
    totals[0], totals[2] = 1, 1
    holds(totals.amin(0), torch.zeros(600))


@refused(STRICT)
def buffer_that_no_checkpoint_holds():
    holds(loaded(emptied()).rates[:4] * 2, [2, 4, 6, 8])


@refused(STRICT)
def accumulating_into_empty():
    total = torch.empty(64)
    total += 1
    holds(total, torch.ones(64))


@refused(STRICT)
def counting_into_new_empty():
    counts = torch.ones(2, dtype=torch.int64).new_empty(3)
    holds(counts.index_add_(0, torch.tensor([0]), torch.tensor([1])).sum(), 1)


@refused(STRICT)
def product_added_to_a_cast_of_empty_like():
    holds(torch.addmm(torch.empty_like(torch.eye(8)).double(), *torch.eye(8).double().expand(2, 8, 8)), torch.eye(8))


@refused(STRICT)
def last_row_of_empty_strided_through_torch_ops():
    holds(torch.ops.aten.sum.default(torch.empty_strided((40, 40), (1, 40))[-1]), 0)


@lookalike(*BOTH)
def filled_by_every_route():
    model = loaded(emptied().double())
    model.rates.numpy()[:] = 0
    model(torch.ones(4).double())
    for fill in (
        nn.init.orthogonal_,
        nn.init.eye_,
        nn.init.trunc_normal_,
        lambda weight: weight.data.copy_(torch.eye(4)),
        lambda weight: weight.untyped_storage().fill_(0),
        lambda weight: torch.from_dlpack(weight.detach()).zero_(),
        lambda weight: io.BytesIO(bytes(64)).readinto(weight.detach().numpy()),
        torch.jit.CompilationUnit("def zero(x):\n  return x.detach().zero_()\n").zero,
    ):
        layer = emptied(nn.Linear, 4, 4, False)
        fill(layer.weight)
        layer(torch.ones(4))


@lookalike(*BOTH)
def carried_about_before_it_is_loaded():
    model = emptied()
    torch.save(copy.deepcopy(model).state_dict(), io.BytesIO())
    torch.cat([weight.flatten() for weight in model.parameters()])
    assert "project" in repr(model.share_memory().half().float().state_dict())
    loaded(model).rates.fill_(1)
    model(torch.ones(4))


@lookalike(*BOTH)
def module_that_refills_itself_when_it_moves():
    class Refilling(Rotary):
        def _apply(self, *arguments, **options):
            super()._apply(*arguments, **options).rates.numpy()[:] = 3
            return self

    holds(emptied(Refilling).rates + 0, torch.full((1000,), 3))


@lookalike(STRICT)
def operands_whose_values_are_ignored():
    ones, index = torch.ones(2, 2), torch.tensor([0, 1])
    holds(torch.empty(2, 2).addmm_(ones, ones, beta=0), ones * 2)
    holds(torch.empty(2).scatter_reduce_(0, index, ones[0], "sum", include_self=False), ones[0])
    holds(torch.empty(2).scatter(0, index, ones[0]), ones[0])
    holds(torch.empty(2).index_put_((index,), ones[0]), ones[0])
    holds(torch.where(ones > 0, ones, torch.empty(2, 2)), ones)
    holds(torch.bernoulli(torch.empty(2), 1.0), ones[0])
    holds(torch.add(ones, ones, out=torch.empty(2, 2)), ones * 2)
    holds(torch.empty(2).apply_(lambda _: 1), ones[0])
    holds(F.pad(torch.empty(2), (0, 1))[2:], [0])
    holds(nn.grad.conv1d_input((1, 2, 2), ones.view(2, 2, 1), ones[None]), ones[None] * 2)
    holds(nn.grad.conv1d_weight(ones[None], (2, 2, 1), ones[None]), ones.view(2, 2, 1) * 2)
    holds(torch.ops.aten._adaptive_avg_pool2d_backward(ones[None], torch.empty(1, 2, 2)), ones[None])


@lookalike(STRICT)
def only_the_written_part_is_read():
    cache, table, rows = torch.empty(8, 100), torch.empty(3000), torch.empty(30, 100)
    cache[:, :2] = 1
    table.numpy()[1000:2000] = 1
    rows.numpy()[15] = 1
    holds(cache[:, :2].sum() + table[1000:2000].sum() + rows[torch.tensor([15])].sum(), 1116)


@lookalike(STRICT)
def empty_is_made_to_mean_something():
    class Zeroing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.zeros if func is torch.empty else func)(*args, **(kwargs or {}))

    with Zeroing():
        holds(torch.empty(3), [0, 0, 0])
    holds(torch.empty(3, out=torch.ones(3)), [1, 1, 1])
    torch.use_deterministic_algorithms(True)
    torch.empty(3).isnan()
