"""Random programs on the simulated device, against a model in which every copy runs the moment it is queued."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from torch.multiprocessing.reductions import StorageWeakRef

import safetensorops
from safetensorops import _hooks
from safetensorops._guards.devices.ledger import LEDGER
from tests.simdev import device as sim
from tests.simdev.child import on_simulated_device

N = 64
picks = st.integers(0, 7)


@dataclass
class Buffer:
    tensor: torch.Tensor
    value: float
    stream: torch.Stream
    """All its copies use this stream, since ordering streams with one another is the program's task."""


class Copies(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        sim.run()
        sim.state.dangling = 0
        self.streams = [torch.accelerator.current_stream(0), torch.Stream("sim:0"), torch.Stream("sim:1")]
        self.buffers, self.sent, self.dropped, self.events = [], [], [], []
        self.values = map(float, range(1, 10**6))

    def pick(self, number):
        return self.buffers[number % len(self.buffers)]

    def on_device(self, value, stream):
        with torch.Stream(stream.device):  # a stream of its own, so that this does not drain the others
            return torch.full((N,), value).to(stream.device)

    @rule(memory=st.sampled_from(["pageable", "pinned", "registered"]), stream=st.integers(0, 2))
    def allocate(self, memory, stream):
        value = next(self.values)
        tensor = torch.full((N,), value, pin_memory=memory == "pinned")
        self.buffers.append(
            Buffer(sim.register(tensor) if memory == "registered" else tensor, value, self.streams[stream])
        )

    @rule(stream=st.integers(0, 2), count=st.sampled_from([1, 3, 70]))
    def send_temporaries(self, stream, count):
        value = next(self.values)
        with self.streams[stream] as chosen:
            for _ in range(count):
                source = torch.full((N,), value)
                sent = source.to(chosen.device, non_blocking=True)
        self.sent.append((sent, value))
        self.dropped.append(StorageWeakRef(source.untyped_storage()))

    @precondition(lambda self: self.buffers)
    @rule(number=picks)
    def send(self, number):
        buffer = self.pick(number)
        with buffer.stream:
            self.sent.append((buffer.tensor[:N].to(buffer.stream.device, non_blocking=True), buffer.value))

    @precondition(lambda self: self.buffers)
    @rule(number=picks)
    def receive(self, number):
        buffer = self.pick(number)
        buffer.value = next(self.values)
        source = self.on_device(buffer.value, buffer.stream)
        with buffer.stream:
            buffer.tensor[:N].copy_(source, non_blocking=True)

    @precondition(lambda self: self.buffers)
    @rule(number=picks)
    def read(self, number):
        buffer = self.pick(number)
        assert buffer.tensor[:N].tolist() == [buffer.value] * N

    @precondition(lambda self: self.buffers)
    @rule(number=picks)
    def overwrite(self, number):
        buffer = self.pick(number)
        buffer.value = next(self.values)
        buffer.tensor.fill_(buffer.value)

    @precondition(lambda self: self.buffers)
    @rule(number=picks)
    def grow(self, number):
        tensor = self.pick(number).tensor
        tensor.resize_(len(tensor) + N)

    @precondition(lambda self: self.buffers)
    @rule(number=picks, by_resizing=st.booleans())
    def free(self, number, by_resizing):
        storage = self.buffers.pop(number % len(self.buffers)).tensor.untyped_storage()
        self.dropped.append(StorageWeakRef(storage))
        if by_resizing:
            storage.resize_(0)

    @rule(stream=st.integers(0, 2), count=st.integers(1, 80))
    def progress(self, stream, count):
        sim.step(count, self.streams[stream])

    @rule(stream=st.integers(0, 2))
    def record(self, stream):
        self.events.append(self.streams[stream].record_event())

    @rule(number=picks)
    def wait_for_one(self, number):
        choices = self.events + self.streams
        choices[number % len(choices)].synchronize()

    @rule()
    def synchronize(self):
        for device in range(2):
            torch.accelerator.synchronize(device)
        assert all(memory.expired() for memory in self.dropped) and not LEDGER.is_busy()
        assert all(tensor.tolist() == [value] * N for tensor, value in self.sent)
        self.sent.clear()

    @invariant()
    def no_copy_meets_freed_memory(self):
        assert sim.state.dangling == 0

    def teardown(self):
        self.synchronize()
        self.no_copy_meets_freed_memory()


def explore(**options):
    quick = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(Copies, settings=settings(quick, max_examples=60, stateful_step_count=40, **options))


@pytest.mark.skipif(not _hooks.backend().is_native, reason="it needs the native core")
@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
@on_simulated_device
def test_random_programs_match_the_model(strict):
    safetensorops.install(strict=strict)
    explore()


@on_simulated_device
def test_they_do_not_on_plain_torch():
    with pytest.raises(AssertionError):
        explore(phases=[Phase.generate], report_multiple_bugs=False)
