"""Random sequences of everything that can change a tensor's size or storage, beside a model of plain torch."""

import io
import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import safetensorops
from safetensorops import UnsafeOperationError
from safetensorops._memory.geometry import Geometry, bytes_needed
from safetensorops._runtime import engine
from tests.isolation import isolated

SLOTS = 3
slots = st.integers(0, SLOTS - 1)
sizes = st.lists(st.sampled_from([0, 1, 2, 3, 40]), max_size=2).map(tuple)
bad_sizes = st.sampled_from([(-1, 2), (-2, -2), (1 << 31, 1 << 31), (1 << 58,)])


def fits(tensor):
    return bytes_needed(tensor) <= tensor.untyped_storage().nbytes()


def state_of(tensor):
    return Geometry.of(tensor), tensor.untyped_storage()._cdata


def numbered(tensor):
    """Growth leaves memory uninitialised, so every step ends with known values in the whole storage."""
    whole = torch.empty(0).set_(tensor.untyped_storage())
    whole.copy_(torch.arange(whole.numel()))


class Memory(RuleBasedStateMachine):
    """Each step runs guarded. If the guards had nothing to say, it is repeated unguarded on twins."""

    def __init__(self):
        super().__init__()
        self.exports = []

    @initialize(borrowed=st.lists(st.booleans(), min_size=SLOTS, max_size=SLOTS))
    def start(self, borrowed):
        def make():
            return [torch.from_numpy(np.arange(6, dtype="float32")) if b else torch.arange(6.0) for b in borrowed]

        self.tensors, self.twins = make(), make()

    def step(self, action, changed, *, grows=False):
        before = state_of(self.tensors[changed])
        try:
            with safetensorops.guard() as found:
                action(self.tensors)
        except RuntimeError:
            assert state_of(self.tensors[changed]) == before, "a failed call changed the tensor"
            self.twins = None  # a failed call may have written, or grown a storage
            return
        if found:
            self.twins = None
        if self.twins is not None:
            with safetensorops.guard("off"):
                action(self.twins)
        if grows:
            for world in filter(None, (self.tensors, self.twins)):
                if world[changed].untyped_storage().nbytes():
                    numbered(world[changed])

    @rule(i=slots, size=sizes | bad_sizes)
    def resize(self, i, size):
        self.step(lambda t: t[i].resize_(size), i, grows=True)

    @rule(i=slots, j=slots)
    def resize_as(self, i, j):
        self.step(lambda t: t[i].resize_as_(t[j], memory_format=torch.contiguous_format), i, grows=True)

    @rule(i=slots, j=slots, offset=st.integers(0, 3), size=sizes | bad_sizes)
    def set_storage(self, i, j, offset, size):
        self.step(lambda t: t[i].set_(t[j].untyped_storage(), offset, size), i, grows=True)

    @rule(i=slots, j=slots)
    def assign_data(self, i, j):
        self.step(lambda t: setattr(t[i], "data", t[j]), i)

    @rule(i=slots, j=slots, how=st.sampled_from(["tail", "alternate", "expand", "fresh"]))
    def view(self, i, j, how):
        def action(t):
            base = torch.atleast_1d(t[j])
            views = {
                "tail": lambda: base[1:],
                "alternate": lambda: base[::2],
                "expand": lambda: base.expand(2, *base.shape),
            }
            t[i] = views.get(how, lambda: torch.arange(6.0))()

        self.step(action, i)

    @rule(i=slots, size=sizes)
    def write_out(self, i, size):
        self.step(lambda t: torch.add(torch.ones(size), 1, out=t[i]), i, grows=True)

    @rule(i=slots)
    def share(self, i):
        self.step(lambda t: t[i].share_memory_(), i)

    @rule(i=slots)
    def free(self, i):
        self.step(lambda t: t[i].untyped_storage().resize_(0), i)

    @rule(i=slots, export=st.sampled_from([torch.Tensor.numpy, np.from_dlpack]))
    def export(self, i, export):
        self.step(lambda t: self.exports.append(export(t[i])), i)

    @rule()
    def drop_exports(self):
        self.exports.clear()

    @invariant()
    def each_tensor_fits_or_refuses(self):
        for i, tensor in enumerate(self.tensors):
            if not fits(tensor):
                for use in (torch.sum, lambda t: t.tolist(), lambda t: torch.save(t, io.BytesIO())):
                    with pytest.raises(UnsafeOperationError):
                        use(tensor)
            elif self.twins is not None:
                assert Geometry.of(tensor) == Geometry.of(self.twins[i])
                assert tensor.tolist() == self.twins[i].tolist()

    @invariant()
    def exports_show_living_memory(self):
        for array in self.exports:
            assert ((array >= 0) & (array == array.round())).all(), "it shows glibc's scribble"


def run_machine():
    warnings.simplefilter("ignore")
    options = settings(
        max_examples=150,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Memory, settings=options)


@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
def test_no_sequence_leaves_a_tensor_without_memory(strict):
    if reason := engine.why_inactive("live-export"):
        pytest.skip(reason)
    ending = isolated(run_machine, {"strict": strict}, seconds=600)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
