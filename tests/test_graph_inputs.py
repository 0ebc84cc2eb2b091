"""The rules on memory see the inputs of inductor's kernels, however this release of torch asserts them."""

import inspect
import mmap
import re
import tempfile
import weakref

import pytest
import torch

import safetensorops
from safetensorops._operators import graphs
from tests.cases import SOME, free
from tests.core.support import needs_native
from tests.isolation import isolated

pytestmark = [needs_native, pytest.mark.skipif(torch.__version__ < "2.6", reason="its wrappers are written otherwise")]


def read_only():
    with tempfile.TemporaryFile() as file:
        file.truncate(4 * SOME)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.float32)


def misuse_each_input():
    update = torch.compile(lambda total, left, right: total.add_(left * right))
    update(*(torch.ones(SOME) for _ in range(3)))
    for position in range(3):
        inputs = [torch.ones(SOME) for _ in range(3)]
        free(inputs[position])
        with pytest.raises(safetensorops.UnsafeOperationError, match="freed-storage"):
            update(*inputs)
    assert update(torch.ones(SOME), read_only(), read_only()).sum() == SOME
    with pytest.raises(safetensorops.UnsafeOperationError, match="read-only-mapping"):
        update(read_only(), torch.ones(SOME), torch.ones(SOME))


def let_go_of_an_input():
    """Backward and CUDA graph trees hand their inputs over, and count on each being freed after its last use."""
    from torch._inductor.compile_fx import compile_fx_inner
    from torch.fx.experimental.proxy_tensor import make_fx

    library, is_alive = torch.library.Library("graph_inputs", "DEF"), []
    library.define("look(Tensor x) -> Tensor")
    library.impl("look", lambda x: is_alive.append(handed_over() is not None) or x.clone(), "CPU")
    library.impl("look", torch.empty_like, "Meta")
    traced = make_fx(lambda x: (torch.ops.graph_inputs.look(x[:8].sin()),), tracing_mode="fake")(read_only())
    (fake,) = (node.meta["val"] for node in traced.graph.nodes if node.op == "placeholder")
    with (
        torch._guards.tracing(torch._guards.TracingContext(fake.fake_mode)),
        torch._inductor.virtualized.V.set_fake_mode(fake.fake_mode),
    ):
        compiled = compile_fx_inner(traced, [fake])
    inputs = [torch.ones(SOME)]
    inputs[0].untyped_storage().resize_(64)  # too short for the tensor, so that the guards look at it
    handed_over = weakref.ref(inputs[0].untyped_storage())
    compiled(inputs)
    assert is_alive == [False]


def test_each_input_of_a_kernel_is_checked_for_its_own_use():
    ending = isolated(misuse_each_input, {}, seconds=600)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


@pytest.mark.slow
def test_a_checked_input_dies_when_the_wrapper_drops_it():
    ending = isolated(let_go_of_an_input, {"policy": "log"}, seconds=600)
    assert (ending.outcome, [finding.rule for finding in ending.findings]) == ("ok", ["freed-storage"]), ending.detail


def test_every_assertion_of_sizes_that_a_wrapper_can_make_is_hooked():
    from torch._inductor.codegen import wrapper

    used = set(re.findall(r"guards}?\.(assert_(?!alignment)\w+)", inspect.getsource(wrapper)))
    assert used and {f"torch._C._dynamo.guards.{name}" for name in used} <= set(graphs.ENTRIES)
