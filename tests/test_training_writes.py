"""Statements that change nothing, and datasets that change themselves."""

import itertools
import random
import sys
import textwrap
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import safetensorops
from safetensorops._runtime import engine
from tests.cases.training import Samples, epochs
from tests.isolation import isolated
from tests.training import collector, found_in, rules_of


def running(source):
    """A program that has the source as the body of a function, and again at the top level of a module."""

    def program():
        for text in f"def f():\n{textwrap.indent(source, ' ')}\nf()", source:
            x, y = torch.arange(12.0).view(4, 3), torch.zeros(4, 3)
            names = {"x": x, "y": y, "mask": x[:, 0] > 0, "layer": nn.Linear(3, 3).requires_grad_(False)}
            exec(compile(text, "program.py", "exec"), {"torch": torch, "nn": nn, "np": np, "random": random, **names})

    return program


MISTAKES = {
    "lost-write": [
        "x[mask][0] = 1",
        "x[mask][1:] = 1",
        "x[mask][:len(y)] = 1",
        "x[[0, 2]][:, 1] += 1",
        "x[mask][0][1] = 1",
        "x[mask][:, 0].zero_()",
        "x[torch.tensor([1, 2])].mul_(2)",
        "x[mask].copy_(y[1:])",
        "x.t().reshape(-1)[0] = 1",
        "x.t().contiguous().fill_(0)",
        "x.double().add_(1).mul_(2)",
        "layer.weight.data[[0, 1]].normal_(mean=0, std=1)",
        "torch.relu_(x[mask])",
        "torch.add(y[1:], 1, out=x[mask])",
    ],
    "dropped-result": [
        "x.masked_fill(x > 1, value=0)\nx.sum()",
        "torch.clamp(x, 0, 1)\nx.sum()",
        "y.scatter(1, torch.zeros(4, 1).long(), 1.0)\ny.sum()",
        "layer.weight.data.clamp(-1, 1)",
        "for p in [layer.weight]:\n p.clamp(-1, 1)",
    ],
    "view-swap": [
        "x[0], x[1] = x[1], x[0]",
        "x[:, 0], x[:, 2] = x[:, 2], x[:, 0]",
        "x[0, 0], x[1, 1] = x[1, 1], x[0, 0]",
        "x[0], x[1], x[2] = x[1], x[2], x[0]",
        "x[:2], y[:2] = y[:2], x[:2]",
        "i, j = torch.tensor([0, 1])\nx[i], x[j] = x[j], x[i]",
        "kept = x[0]\nx[0] = x[1]\nx[1] = kept",
        "random.Random(1).shuffle(x)",
    ],
}

CORRECT = [
    "x[1][0] = 1\nx[1:][mask[1:]] = 2\nx.view(-1)[3] = 1\nx.data[0].zero_()\nx.detach().mul_(2)",
    "kept = torch.ones(2, requires_grad=True)\nwith torch.no_grad():\n kept.data.requires_grad_().zero_()",
    "x[mask] += 1\nx[mask, 0] = 1\nkept = x[mask]\nkept[0] = 1\nkept[0].zero_()\nkept.add_(1)",
    "print(x[mask].clamp_(0, 1))\nkept = x[mask].add_(1)",
    "kept = [x[mask]]\nkept[0][0] = 1\ntorch.relu_(*kept)\ntorch._foreach_add_(kept, 1)\nnn.init.zeros_(kept[0])",
    "kept = (x[mask],)\ntorch.relu_(*kept)\ntorch.Tensor.zero_(*kept)",
    "array = np.zeros(3)\ntorch.from_numpy(array)[0] = 1\ntorch.as_tensor(array).add_(1)",
    "memory = torch.UntypedStorage(4)\ntorch.empty(0).set_(memory).fill_(1)",
    "torch.empty(3).normal_()\ntorch.zeros(1).to('cpu').add_(1)\nx.clone().mul_(2)\nnn.init.normal_(torch.empty(2))",
    "torch.add(x, 1, out=torch.empty(4, 3))\ntorch.zeros(2)[0] = 1\nscratch = lambda: x + 1\nscratch().zero_()",
    "try:\n x[mask].add_(torch.ones(7))\nexcept RuntimeError:\n pass",
    "x[x > 99].zero_()\nx.to('meta')[[0]].zero_()",
    "kept = torch.ones(3, 3)\nnn.init.orthogonal_(kept)\nnn.init.trunc_normal_(kept)\nnn.init.xavier_uniform_(kept)",
    "nn.functional.batch_norm(x, x.mean(0), x.var(0), training=True)",
    "for _ in range(3):\n x.clamp(0, 1)\n x.mul(2)",
    "kept = x.masked_fill(x > 1, 0)\ntorch.clamp(x, 0, 1, out=y)\nx.sum()",
    "x[0], x[1] = x[1].clone(), x[0].clone()\nx[[0, 1]] = x[[1, 0]]",
    "x[0], x[1] = x[1], x[2]\nx[1], x[1] = x[1], x[1]\ny[0] = y[1] = x[0]",
    "x[0] = x[1]\nx[1] = x[0]",
    "row = x[0]\nx[0] = x[1]\ny[0] = row",
    "rows = list(x)\nrandom.shuffle(rows)",
]


@pytest.mark.parametrize(("rule", "source"), [(rule, source) for rule in MISTAKES for source in MISTAKES[rule]])
def test_mistake_is_found(rule, source):
    if source.endswith("+= 1") and sys.version_info >= (3, 14):
        pytest.skip("references are counted otherwise")
    findings = found_in(running(source), rule)
    assert set(rules_of(findings)) == {rule} and sum(finding.count for finding in findings) >= 2
    assert {finding.file for finding in findings} == {"program.py"}


def initialise(call):
    running(f"nn.init.{call}")()


@pytest.mark.skipif(not (3, 11) <= sys.version_info < (3, 14), reason="references are counted otherwise")
@pytest.mark.parametrize("call", ["zeros_(x[mask])", "constant_(x[[0]], 1)", "kaiming_uniform_(x[mask])"])
def test_initialiser_is_given_a_copy(call):
    if reason := engine.why_inactive("lost-write"):
        pytest.skip(reason)
    # In a child, since a compilation that failed in an earlier test changes how references are counted.
    assert set(rules_of(isolated(partial(initialise, call), {}).findings)) == {"lost-write"}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("source", CORRECT)
def test_correct_statement_is_left_alone(source, strict):
    assert found_in(running(source), strict=strict) == []


@pytest.mark.parametrize("rule", MISTAKES)
def test_strict_tier_refuses_each_time(rule):
    program = running(MISTAKES[rule][0])
    for _ in range(2):
        with pytest.raises(safetensorops.UnsafeOperationError, match=rule):
            found_in(program, rule, strict=True)


CHANGING, changing = collector()
CONSTANT, constant = collector()


def halved(array):
    array /= 2
    return array


@changing
def rows_of_a_tensor_in_random_order():
    stored = torch.ones(50, 3)
    epochs(Samples(lambda index: (stored[index].mul_(2), torch.tensor(index)), 50), shuffle=True)


@changing
def list_of_arrays_in_dicts():
    stored, mask = [np.ones(3) for _ in range(6)], torch.ones(3)
    epochs(Samples(lambda index: {"label": 1, "mask": mask, "image": halved(stored[index])}))


@changing
def one_sample_at_a_time_from_a_subset():
    stored = np.ones((6, 3))
    epochs(Subset(Samples(lambda index: halved(stored[index])), [5, 3, 1, 0]), batch_size=1)


@changing
def middle_of_a_large_image_is_jittered_without_batching():
    stored = torch.ones(6, 100, 100)

    def fetch(index):
        stored[index, 50, 50] += 1
        return stored[index]

    epochs(Samples(fetch), batch_size=None)


@changing
def collation_works_in_place():
    epochs(TensorDataset(torch.ones(6, 2)), collate_fn=lambda rows: torch.stack([row.add_(1) for (row,) in rows]))


@constant
def fresh_arrays_and_tensors():
    for make in torch.rand, np.random.default_rng(0).random:
        for options in {"batch_size": 4}, {"batch_size": 1}, {"batch_size": None}, {"collate_fn": list}:
            for _ in itertools.chain(*[DataLoader(Samples(lambda _, make=make: make(500), 4), **options)] * 3):
                pass


@constant
def ring_of_scratch_samples():
    ring = torch.zeros(6, 3)
    epochs(Samples(lambda index: ring[index % 6].normal_(), 12), 3)


@constant
def samples_are_relabelled_between_epochs():
    dataset = TensorDataset(torch.zeros(6, 2))
    for _ in range(3):
        epochs(dataset, 1)
        dataset.tensors[0].add_(1)


@constant
def transform_changes_nothing_the_second_time():
    stored = torch.full((6, 2), 9.0)
    epochs(Samples(lambda index: stored[index].clamp_(max=1)), 3)


@constant
def stored_array_is_resized_and_replaced_between_epochs():
    stored = [np.ones((6, 100_000))]
    dataset = Samples(lambda index: stored[0][index])
    epochs(dataset, 1)
    array = stored.pop()
    array.resize((7, 100_000))
    stored.append(array)
    del array
    epochs(dataset, 1)
    stored[0] = np.zeros((6, 2))
    epochs(dataset, 1)


@constant
def indices_are_no_numbers():
    epochs(Samples(lambda key: torch.ones(len(key))), sampler=["a", "bb"], batch_size=1)
    epochs(TensorDataset(torch.ones(4, 2)), sampler=[[0, 1], torch.tensor([2, 3])], batch_size=None)


@pytest.mark.parametrize("program", CHANGING)
def test_dataset_that_changes_itself(program):
    (finding,) = found_in(program, "mutated-dataset")
    assert (finding.rule, finding.count) == ("mutated-dataset", 1) and finding.cause


@pytest.mark.parametrize("program", CONSTANT)
def test_dataset_that_does_not(program):
    assert found_in(program) == []


def test_datasets_that_are_used_once_stop_being_followed_until_one_comes_back():
    if reason := engine.why_inactive("mutated-dataset"):
        pytest.skip(reason)

    class Request(Samples):
        pass

    def is_followed(dataset):
        return "fetch" in vars(iter(DataLoader(dataset, batch_size=2))._dataset_fetcher)

    stored = torch.ones(6, 2)
    safetensorops.install(policy="log")
    assert [is_followed(Request(stored.__getitem__)) for _ in range(100)] == [True] * 8 + [False] * 92
    epochs(Request(lambda index: stored[index].mul_(2)), 3)
    assert rules_of(safetensorops.findings()) == ["mutated-dataset"]
    assert is_followed(Request(stored.__getitem__))


def test_later_epochs_run_none_of_our_code():
    safetensorops.install()
    loader = DataLoader(TensorDataset(torch.ones(8, 2)), batch_size=2)
    for _ in range(4):
        list(loader)
    assert "fetch" not in vars(iter(loader)._dataset_fetcher)
