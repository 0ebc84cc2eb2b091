"""A storage that was freed, or left too short, under its tensors."""

import copy
import gc
import io
import os
import pickle
import tempfile

import pytest
import torch
from torch import nn

from tests.cases import BIG, SOME, free, holds, lookalike, refused

SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")
HAS_MARKS = hasattr(torch._C, "_set_throw_on_mutable_data_ptr")


def freed(*size):
    t = torch.ones(*size or (SOME,))
    free(t)
    return t


def allocate(tensor):
    tensor.untyped_storage().resize_(tensor.numel() * tensor.element_size())


@refused("freed-storage")
def reduction():
    assert freed().sum() == SOME


@refused("freed-storage")
def conversion_by_as_tensor():
    holds(torch.as_tensor(freed(), dtype=torch.float64), [1] * SOME)


@refused("freed-storage")
def copy_asked_for_by_position():
    holds(freed().to(torch.float32, False, True), [1] * SOME)


@refused("freed-storage")
def cast_that_changes_only_the_memory_format():
    assert freed(2, 3, 20, 20).float(memory_format=torch.channels_last).all()


@refused("freed-storage")
def lazy_conjugation_resolved():
    t = torch.ones(SOME, dtype=torch.complex64).conj()
    free(t)
    holds(t.resolve_conj(), [1] * SOME)


@refused("freed-storage")
def private_kernel_behind_a_public_function():
    assert torch.lu(freed(50, 50))[0].any()


@refused("freed-storage")
def operator_on_an_earlier_view():
    t = torch.ones(SOME)
    view = t[5:]
    t.storage().resize_(0)
    holds(1 + view, [2] * (SOME - 5))


@refused("freed-storage")
def assignment_to_elements():
    t = torch.ones(BIG)
    t.untyped_storage().resize_(64)
    t[torch.arange(BIG)] = 0
    assert t.untyped_storage().nbytes() == 4 * BIG


@refused("freed-storage")
def conversion():
    holds(freed().to(torch.float64), [1] * SOME)


@refused("freed-storage")
def destination_of_out():
    holds(torch.zeros(SOME, out=freed()), [0] * SOME)


@refused("freed-storage")
def numpy_view():
    assert freed().numpy().tolist() == [1] * SOME


@refused("freed-storage")
def deep_copy():
    holds(copy.deepcopy({"state": freed()})["state"], [1] * SOME)


@refused("freed-storage")
def pickling():
    assert len(pickle.dumps(freed())) > 4 * SOME


@refused("freed-storage")
def storage_object_was_in_a_garbage_cycle():
    cycle = [(tensor := freed()).untyped_storage()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert len(pickle.dumps(tensor)) > 4 * SOME


@refused("freed-storage")
def checkpoint_over_a_good_one():
    layer = nn.Linear(SOME, 1, bias=False)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "last.pt")
        torch.save(layer.state_dict(), path)
        free(layer.weight)
        try:
            torch.save({"model": layer.state_dict()}, path)
        finally:
            assert os.path.getsize(path) > 4 * SOME


@refused("freed-storage")
def regrown_in_elements_instead_of_bytes():
    t = freed(BIG)
    t.untyped_storage().resize_(t.numel())
    t.fill_(2)
    assert t.untyped_storage().nbytes() == 4 * BIG


@refused("freed-storage")
def shrunk_in_part():
    t = torch.ones(BIG)
    t.untyped_storage().resize_(64)
    assert t.sum() == BIG


@refused("freed-storage-deep", needs=HAS_MARKS)
def saved_activation():
    x = torch.zeros(SOME, requires_grad=True)
    y = x.exp()
    loss = y.sum()
    free(y)
    loss.backward()
    holds(x.grad, [1] * SOME)


@refused("freed-storage-deep", needs=SHOWS_SAVED_TENSORS)
def saved_weight_regrown_too_short():
    weight, x = torch.ones(BIG), torch.ones(BIG, requires_grad=True)
    loss = (weight * x).sum()
    weight.untyped_storage().resize_(64)
    loss.backward()
    holds(x.grad, torch.ones(BIG))


@refused("freed-storage-deep", needs=HAS_MARKS)
def accumulation_into_a_freed_gradient():
    p = nn.Parameter(torch.ones(SOME))
    p.grad = freed()
    p.sum().backward()
    assert p.grad.untyped_storage().nbytes()


@lookalike("freed-storage", "freed-storage-deep")
def regathered_in_a_hook_before_backward_needs_it():
    p, x = nn.Parameter(torch.full((4,), 3.0)), torch.ones(4, requires_grad=True)
    y = p * x
    free(p)

    def regather(_):
        allocate(p)
        p.data.fill_(3)

    y.register_hook(regather)
    y.sum().backward()
    holds(x.grad, [3] * 4)


@lookalike("freed-storage", "freed-storage-deep")
def everything_but_the_values():
    t, other = freed(2, 3), torch.ones(3)
    assert t.data_ptr() == t.untyped_storage().data_ptr() == 0 and not t.is_shared() and not t.is_pinned()
    assert t.to("cpu") is t.float() is t.contiguous() is t.type(torch.float32) is t.cpu() is t
    assert nn.functional.dropout(t, training=False) is t and t.to("meta").is_meta and t.type() == "torch.FloatTensor"
    assert t.reshape(-1).shape == t.flatten().shape == t.view(6).shape == (6,) and len(t) == 2
    assert other.expand_as(t).sum() == 6 and other.to(t) is other.type_as(t) is other
    assert torch.zeros_like(t).sum() == t.new_zeros(2).sum() == t.new_tensor([0]) == 0
    assert torch.as_tensor(t) is t.resolve_conj() is t.conj_physical() is t.to(torch.float32, True, False) is t
    assert torch.asarray(t).shape == t.isreal().shape == torch.fill(t, 1).shape == (2, 3) and len(t.ravel()) == 6
    assert nn.Parameter(t).device.type == "cpu"


@lookalike("freed-storage", "freed-storage-deep")
def revived_in_every_way():
    a, b, c, d, e = (freed(4) for _ in range(5))
    a.data = torch.full((4,), 2.0)
    b.set_(torch.full((4,), 2.0))
    c.resize_(8).fill_(1)
    torch.ones(8, out=d.resize_(0))
    with pytest.warns(UserWarning, match="was resized"):
        torch.add(torch.zeros(8), 1, out=e)
    assert a.sum() == b.sum() == c.sum() == d.sum() == e.sum() == 8


@lookalike("freed-storage")
def trimmed_to_what_is_used():
    t = torch.arange(100.0)
    head = t[:3]
    t.untyped_storage().resize_(12)
    holds(head + 1, [1, 2, 3])
    torch.save(head, io.BytesIO())


class Pruned(torch.nn.Module):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "scratch"}


class Summary(dict):
    def __reduce__(self):
        return dict, ({"keys": list(self)},)


@lookalike("freed-storage")
def freed_member_that_pickling_leaves_out():
    module = Pruned()
    module.scratch = freed(100)
    torch.save({"model": torch.nn.Sequential(module), "cache": Summary(scratch=module.scratch)}, io.BytesIO())


@refused("freed-storage")
def operand_after_a_deprecated_factor():
    torch.ones(BIG).add_(2, freed(BIG))
