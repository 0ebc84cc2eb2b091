"""Training loops that run to their end and train the wrong thing. test_training_*.py has further spellings."""

import copy
import inspect
import io

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.cases import holds, lookalike, noticed, refused, repaired
from tests.cases.autograd import FUSES_ON_CPU

BATCH = torch.arange(8.0).view(2, 4) / 8
TOKENS = torch.tensor([0, 3])
CAN_ASSIGN = "assign" in inspect.signature(nn.Module.load_state_dict).parameters


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3), nn.Linear(3, 1))


def tied(device="cpu"):
    model = nn.Sequential(nn.Embedding(5, 2, device=device), nn.Linear(2, 5, bias=False, device=device))
    model[1].weight = model[0].weight
    return model


def descent(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.05, **options)


def fit(model, optimizer, inputs=BATCH, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(inputs).float() + 3).square().mean().backward()
        optimizer.step()


class Samples(Dataset):
    def __init__(self, fetch, length=6):
        self.fetch, self.length = fetch, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.fetch(index)


def epochs(dataset, count=2, batch_size=3, **options):
    loader = DataLoader(dataset, batch_size=batch_size, **options)
    return [copy.deepcopy(list(loader)) for _ in range(count)]


@noticed("lost-write")
def column_of_masked_rows():
    boxes = torch.zeros(2, 2)
    boxes[torch.tensor([True, False])][:, 1] = 5
    holds(boxes, [[0, 5], [0, 0]])


@noticed("dropped-result")
def clamp_without_its_underscore():
    weights = torch.tensor([-4.0, 4.0])
    weights.clamp(-1, 1)
    holds(weights, [-1, 1])


@noticed("view-swap")
def elements_swapped_as_in_a_list():
    order = torch.arange(3)
    order[0], order[2] = order[2], order[0]
    holds(order, [2, 1, 0])


@lookalike("lost-write", "dropped-result", "view-swap")
def writes_that_arrive():
    grid, rows = torch.zeros(2, 2), torch.tensor([True, False])
    grid[:, 1][rows] = 5
    grid.data[1].fill_(1)
    grid[rows] += 1
    grid = grid.clamp(max=4)
    grid[0], grid[1] = grid[1].clone(), grid[0].clone()
    holds(grid, [[1, 1], [1, 4]])


@noticed("stale-optimizer")
def head_replaced_after_the_optimizer():
    model = network()
    optimizer = descent(model)
    model[3] = nn.Linear(3, 2)
    before = model[3].bias.clone()
    fit(model, optimizer)
    assert not torch.equal(model[3].bias, before)


@noticed("unregistered-parameter")
def parameter_cast_on_its_way_in():
    model = nn.Module()
    model.scale = nn.Parameter(torch.ones(2)).double()
    assert "scale" in model.state_dict()


@noticed("lost-tie", needs=CAN_ASSIGN)
def tie_lost_to_an_assigning_load():
    model = tied("meta")
    model.load_state_dict({name: value.clone() for name, value in tied().state_dict().items()}, assign=True)
    fit(model, descent(model), TOKENS)
    holds(model[1].weight, model[0].weight)


@noticed("aliased-snapshot")
def best_weights_kept_on_the_host():
    model = network()
    best, bias = {name: value.detach().cpu() for name, value in model.state_dict().items()}, model[3].bias.clone()
    fit(model, descent(model))
    model.load_state_dict(best)
    holds(model[3].bias, bias)


def averaged_checkpoint(*, is_copied):
    model, file = nn.Linear(2, 2), io.BytesIO()
    live = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: torch.ones_like(value) for name, value in live.items()})
    checkpoint = {"epoch": 1, "model": copy.deepcopy(model.state_dict()) if is_copied else model.state_dict()}
    model.load_state_dict(live)
    torch.save(checkpoint, file)
    holds(torch.load(io.BytesIO(file.getvalue()))["model"]["bias"], [1, 1])
    return model


@refused("swapped-snapshot")
def averaged_weights_swapped_out_before_the_save():
    averaged_checkpoint(is_copied=False)


@lookalike("swapped-snapshot")
def averaged_weights_copied_and_a_state_dict_edited():
    state = averaged_checkpoint(is_copied=True).state_dict()
    state["bias"].data.copy_(torch.zeros(2))
    torch.save(state, io.BytesIO())


@noticed("shared-optimizer-state")
def two_runs_resumed_from_one_checkpoint():
    model = network()
    fit(model, optimizer := descent(model, momentum=0.9))
    checkpoint, runs = copy.deepcopy(optimizer.state_dict()), [copy.deepcopy(model) for _ in range(2)]
    optimizers = [descent(run, momentum=0.9) for run in runs]
    for optimizer in optimizers:
        optimizer.load_state_dict(checkpoint)
    for run, optimizer in zip(runs, optimizers, strict=True):
        fit(run, optimizer)
    holds(runs[0][3].bias, runs[1][3].bias)


@repaired("stale-autocast")
def one_autocast_block_round_the_loop():
    model = network()
    with torch.autocast("cpu"):
        before = model(BATCH)
        fit(model, descent(model))
        assert not torch.equal(model(BATCH), before)


@lookalike(
    "stale-optimizer",
    "unregistered-parameter",
    "lost-tie",
    "aliased-snapshot",
    "shared-optimizer-state",
    "stale-autocast",
)
def fine_tuning_done_properly():
    model = tied("meta").to_empty(device="cpu")
    model[1].weight = model[0].weight
    model.load_state_dict(tied().state_dict())
    optimizer = descent(model, momentum=0.9)
    model.append(nn.Linear(5, 1))
    model.bias_at_start = model[2].bias * 1
    optimizer.add_param_group({"params": model[2].parameters()})
    best = copy.deepcopy(model.state_dict())
    for _ in range(2):
        with torch.autocast("cpu"):
            fit(model, optimizer, TOKENS, steps=1)
    model.load_state_dict(best)
    optimizer.load_state_dict(optimizer.state_dict())
    fit(model, optimizer, TOKENS)


def scaled_steps(factors, *, fused=True, **options):
    """The weight after a step with each factor of the loss. GradScaler skips those that are infinite."""
    weight, scaler = nn.Parameter(torch.ones(600)), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD([weight], lr=0.25, momentum=0.5, fused=fused, **options)
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight.detach()


@repaired("skipped-first-step", needs=FUSES_ON_CPU)
def gradients_overflow_at_the_first_scales():
    factors = torch.inf, torch.inf, 1, 2
    holds(scaled_steps(factors, dampening=0.5), scaled_steps(factors, dampening=0.5, fused=False))


@lookalike("skipped-first-step", "unwritten-memory", needs=FUSES_ON_CPU)
def gradients_overflow_later():
    holds(scaled_steps((1, torch.inf, 2)), scaled_steps((1, torch.inf, 2), fused=False))


@noticed("mutated-dataset")
def images_scaled_in_place():
    images = np.full((6, 2), 255.0)
    first, second = epochs(Samples(lambda index: torch.from_numpy(images[index]).div_(255)))
    holds(second[0], first[0])


@lookalike("mutated-dataset")
def copies_scaled_in_place():
    images = np.full((6, 2), 255.0)
    first, second = epochs(Samples(lambda index: (torch.from_numpy(images[index].copy()).div_(255), images[index])))
    holds(second[0][0], first[0][0])
