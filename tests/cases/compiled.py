"""Compiled graphs, custom operators and packages that break what the compiler was promised about memory."""

import tempfile
from pathlib import Path

import torch

from tests.cases import holds, lookalike, noticed, refused, repaired

HAS_COMPILER = torch.__version__ >= "2.6"
SLOW = {"needs": HAS_COMPILER, "slow": True}


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape).clone()


def agrees(function, make_arguments, backend="inductor"):
    compiled, eager = make_arguments(), make_arguments()
    torch.testing.assert_close(
        (torch.compile(function, backend=backend)(*compiled), compiled), (function(*eager), eager)
    )


def windows(shift):
    line = ramp(12)
    return line[:6], line[shift : shift + 6]


def double_then_add(x, y):
    return x.mul_(2) + y


def doubling(schema):
    library = torch.library.Library("doubling", "DEF")
    library.define(schema)
    library.impl("twice", lambda x: x.detach().mul_(2).sum(), "CPU")
    return library


@noticed("operator-declaration")
def operator_that_writes_undeclared():
    _library, x = doubling("twice(Tensor x) -> Tensor"), torch.ones(4)
    torch.ops.doubling.twice(x)
    holds(x, [1] * 4)


@lookalike("operator-declaration")
def operator_that_declares_its_write():
    _library, x = doubling("twice(Tensor(a!) x) -> Tensor"), torch.ones(4)
    torch.ops.doubling.twice(x)
    holds(x, [2] * 4)


@repaired("graph-overlap", **SLOW)
def arguments_that_overlap_only_in_the_second_call():
    compiled = torch.compile(double_then_add, backend="aot_eager")
    compiled(ramp(6), ramp(6))
    holds(compiled(*windows(3)), double_then_add(*windows(3)))


@lookalike("graph-overlap", **SLOW)
def arguments_that_are_separate_parts_of_one_buffer():
    compiled = torch.compile(double_then_add, backend="aot_eager")
    compiled(ramp(6), ramp(6))
    holds(compiled(*windows(6)), double_then_add(*windows(6)))


def shift(history):
    history[1:] = history[:-1].clone()


@noticed("self-reading-kernel", **SLOW)
def shift_through_a_clone():
    agrees(shift, lambda: [ramp(4, 16)])


@noticed("self-reading-kernel", **SLOW)
def list_that_adds_its_mirror():
    agrees(lambda x: torch._foreach_add_([x], [x.flip(0)]) and None, lambda: [ramp(4, 16)])


@noticed("self-reading-kernel", **SLOW)
def rows_that_are_permuted_through_a_clone():
    agrees(lambda x, order: x.__setitem__(order, x.clone()), lambda: [ramp(4, 16), torch.tensor([3, 2, 1, 0])])


@lookalike("self-reading-kernel", **SLOW)
def writes_that_read_other_elements_in_time():
    def update(x, y, z, cache, rows):
        x.copy_(torch.cat([x[:1], x[:-1]]))
        y[2:] += y[:2]
        z.sub_(z.mean(1, keepdim=True))
        cache[rows[1]] = cache[rows[0]]

    agrees(update, lambda: [*(ramp(4, 16) for _ in range(4)), torch.tensor([[0, 1], [2, 3]])])


@refused("compiled-differs", **SLOW)
def view_of_an_argument_that_lies_in_another():
    agrees(lambda whole, tail: (whole.mul_(3), tail[1])[1], lambda: [whole := ramp(5, 3), whole[2:]], "aot_eager")


@refused("compiled-differs", **SLOW)
def copy_that_comes_back_as_the_argument():
    def step(state, patch):
        state.copy_(new := state.slice_scatter(patch, 0, 0, 2))
        return new

    torch.compile(step)(state := torch.ones(6), torch.ones(2)).zero_()
    holds(state, [1] * 6)


def refilling(is_early):
    batch, weight = torch.ones(2, 3), torch.ones(3, 3, requires_grad=True)
    product = torch.compile(lambda x, w: x @ w)(batch, weight)
    if is_early:
        batch.fill_(9)
    product.sum().backward()
    batch.fill_(9)
    holds(weight.grad, torch.full((3, 3), 2))


@refused("compiled-differs", **SLOW)
def batch_that_is_refilled_before_backward():
    refilling(is_early=True)


@lookalike("compiled-differs", **SLOW)
def batch_that_is_refilled_after_backward():
    refilling(is_early=False)


@lookalike("compiled-differs", "cpp-callers", **SLOW)
def pooling_that_is_trained():
    image = torch.rand(1, 1, 8, 8, requires_grad=True)
    torch.compile(lambda x: torch.max_pool2d(x, 2).sum())(image).backward()
    holds(image.grad.sum(), 16)


class Doubling(torch.nn.Module):
    def forward(self, x):
        return x * 2


def package(model=None, examples=None, **options):
    program = torch.export.export(model or Doubling(), examples or (ramp(1, 3, 4, 4),), **options)
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(Path(folder) / "model.pt2"))
        return torch._inductor.aoti_load_package(path)


@refused("package-inputs", **SLOW)
def package_given_channels_last():
    image = ramp(1, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    holds(package()(image), image * 2)


@lookalike("package-inputs", **SLOW)
def package_given_another_stride_on_a_dimension_of_one():
    image = ramp(2, 3, 4, 4)[::2]
    holds(package()(image), image * 2)
