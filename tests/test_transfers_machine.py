"""Random programs on the simulated device, against a model in which every copy runs the moment it is queued."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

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


class Work(NamedTuple):
    stream: torch.Stream
    is_copy: bool
    event: "torch.Event | None"


@dataclass(eq=False)
class Slot:
    """Some memory on the device, and the work that the next to use it must follow."""

    tensor: torch.Tensor
    value: float = 0.0
    writes: list[Work] = field(default_factory=list)
    reads: list[Work] = field(default_factory=list)


class Streams(RuleBasedStateMachine):
    """Copies and kernels on three streams. The program waits for those kinds of work that it `minds`."""

    def __init__(self, minds):
        super().__init__()
        self.minds, self.streams = minds, [torch.accelerator.current_stream(), torch.Stream("sim"), torch.Stream("sim")]
        rows, columns = torch.zeros(2, N).to("sim"), torch.zeros(N, 2).to("sim")
        self.slots = [*map(Slot, (*rows, *columns.t()))]
        self.expected, self.values = [], map(float, range(10**6, 0, -100))
        self.own_waits = sim.state.waits, sim.state.stream_waits

    def wait(self, stream, earlier, way):
        for work in earlier:
            if work.stream != stream and ("copies" if work.is_copy else "kernels") in self.minds:
                (third,) = (each for each in self.streams if each not in (stream, work.stream))
                for waiter, other in [(stream, work.stream)] if way else [(third, work.stream), (stream, third)]:
                    if work.event and other == work.stream:
                        waiter.wait_event(work.event)
                    else:
                        waiter.wait_stream(other)
                    self.own_waits = self.own_waits[0], self.own_waits[1] + 1

    def run(self, call, how, *, reads=(), writes=(), is_copy=False):
        stream, way, records = self.streams[how[0]], *how[1:]
        self.wait(stream, [work for slot in (*reads, *writes) for work in slot.writes], way)
        self.wait(stream, [work for slot in writes for work in slot.reads], way)
        with stream:
            result = call()
        work = Work(stream, is_copy, stream.record_event() if records else None)
        for slot in reads:
            slot.reads.append(work)
        for slot in writes:
            slot.writes, slot.reads = [*slot.writes[-2:], work], [each for each in slot.reads if each.stream != stream]
        return result

    slots_ = st.integers(0, 3)
    hows = st.tuples(st.integers(0, 2), st.booleans(), st.booleans())

    @rule(to=slots_, how=hows, count=st.sampled_from([1, 1, 6]))
    def upload(self, to, how, count):
        slot = self.slots[to]
        slot.value = next(self.values)
        source = torch.full((N,), slot.value)
        copy = partial(slot.tensor.copy_, source, non_blocking=True)
        self.run(lambda: [copy() for _ in range(count)], how, writes=[slot], is_copy=True)
        self.expected.append((source, slot.value))

    @rule(source=slots_, how=hows)
    def download(self, source, how):
        slot = self.slots[source]
        fetched = self.run(partial(slot.tensor.to, "cpu", non_blocking=True), how, reads=[slot], is_copy=True)
        self.expected.append((fetched, slot.value))

    @rule(source=slots_, to=slots_, how=hows)
    def compute(self, source, to, how):
        operand, out = self.slots[source], self.slots[to]
        self.run(partial(torch.add, operand.tensor, 1, out=out.tensor), how, reads=[operand], writes=[out])
        out.value = operand.value + 1

    @rule(producer=hows, consumer=hows)
    def prefetch_use_and_free(self, producer, consumer):
        source = torch.full((N,), next(self.values))
        batch = Slot(None)
        batch.tensor = self.run(partial(source.to, "sim", non_blocking=True), producer, writes=[batch], is_copy=True)
        result = self.run(partial(torch.neg, batch.tensor), consumer, reads=[batch])
        if "kernels" in self.minds:
            batch.tensor.record_stream(self.streams[consumer[0]])
        self.expected += [(source, source[0].item()), (result, -source[0].item())]

    @rule(stream=st.integers(0, 2), count=st.integers(1, 20))
    def progress(self, stream, count):
        sim.step(count, self.streams[stream])

    @rule(order=st.permutations(range(3)))
    def finish(self, order):
        for index in order:
            self.streams[index].synchronize()
        self.own_waits = self.own_waits[0] + len(order), self.own_waits[1]
        for tensor, value in (*self.expected, *((slot.tensor, slot.value) for slot in self.slots)):
            assert tensor.cpu().tolist() == [value] * N
        self.expected.clear()

    @invariant()
    def only_the_program_waits(self):
        assert sim.state.waits == self.own_waits[0]
        if self.minds == {"copies", "kernels"}:
            assert sim.state.stream_waits == self.own_waits[1] and not safetensorops.findings()

    def teardown(self):
        self.finish([2, 1, 0])


def explore(machine=Copies, examples=60, **options):
    quick = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(
        machine, settings=settings(quick, max_examples=examples, stateful_step_count=40, **options)
    )


@pytest.mark.skipif(not _hooks.backend().is_native, reason="it needs the native core")
@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
@on_simulated_device
def test_random_programs_match_the_model(strict):
    safetensorops.install(strict=strict)
    explore()


@pytest.mark.skipif(not _hooks.backend().is_native, reason="it needs the native core")
@pytest.mark.parametrize(
    ("strict", "minds"), [(False, "kernels"), (True, ""), (False, "copies kernels"), (True, "copies kernels")]
)
@on_simulated_device
def test_random_programs_on_several_streams_match_the_model(strict, minds):
    safetensorops.install(strict=strict)
    explore(partial(Streams, set(minds.split())), examples=15)
    assert bool(safetensorops.findings()) == ("copies" not in minds)


@pytest.mark.parametrize("minds", [None, "kernels", "copies"])
@on_simulated_device
def test_they_do_not_on_plain_torch(minds):
    machine = Copies if minds is None else partial(Streams, {minds})
    with pytest.raises(AssertionError):
        explore(machine, phases=[Phase.generate], report_multiple_bugs=False)
