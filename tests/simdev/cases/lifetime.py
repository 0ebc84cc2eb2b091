"""One end of a copy is freed or moved before the device gets to it."""

import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from safetensorops._guards.devices.device_memory import HOLDS
from tests.simdev import device as sim
from tests.simdev.cases import lookalike, repaired
from tests.simdev.rigs import N, device, did_not_wait, fetch, host, numpy, on_device, pinned, resizable, send, settle

FREED, MOVED = "freed-in-flight", "moved-in-flight"


class Tagged(torch.Tensor):
    pass


def on_side_stream(call):
    side = torch.Stream(device())
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        return call()


@repaired(FREED, on="sim")
def result_dropped():
    sim.state.pins_results = False
    on_device().to(torch.tensor(5), non_blocking=True)
    settle()


@repaired(FREED)
def destination_is_a_temporary():
    host(0.0).copy_(on_device(), non_blocking=True)
    settle()


@repaired(FREED)
def source_is_a_temporary():
    settle(send(host()))


@repaired(FREED)
def flag_by_position():
    settle(host().to(device(), torch.float32, True), on_device(0.0).copy_(host(), True))


@repaired(FREED)
def every_argument_by_name():
    settle(on_device(0.0).copy_(other=host(), non_blocking=True), host().to(device=device(), non_blocking=True))


@repaired(FREED)
def source_loses_its_memory_to_data():
    source = host()
    sent = send(source)
    source.data = torch.zeros(1)
    settle(sent)


@repaired(FREED, on="sim")
def source_is_a_strided_view():
    settle(send(host().view(16, 16).t()[::2]))


@repaired(FREED, on="sim mps", needs_numpy=True)
def source_is_borrowed_from_numpy():
    on_device()
    settle(send(torch.from_numpy(numpy().full(N, 7, "float32"))))


@repaired(FREED)
def source_is_a_subclass():
    settle(send(host().as_subclass(Tagged)))


@repaired(FREED)
def source_wraps_other_tensors():
    from torch.testing._internal.two_tensor import TwoTensor  # slow to import

    sent = send(TwoTensor(host(), host()))
    settle(sent.a, sent.b)


@repaired(FREED, on="sim")
def source_is_sparse():
    settle(send(host().to_sparse())._values())


@repaired(FREED, on="sim")
def source_is_compressed_sparse():
    send(host().view(16, 16).to_sparse_csr())
    settle()


@repaired(FREED)
def copy_under_a_function_mode():
    with torch.device("cpu"):
        sent = send(host())
    settle(sent)


@repaired(FREED, on="sim")
def method_named_after_the_device():
    settle(host().sim(non_blocking=True))


@repaired(FREED, on="sim")
def legacy_type():
    settle(host().type(on_device().type(), True))


@repaired(FREED)
def foreach_copy():
    destinations = [on_device(0.0), on_device(0.0)]
    torch._foreach_copy_(destinations, [host(), host()], non_blocking=True)
    settle(*destinations)


@repaired(FREED)
def module_moved():
    module = torch.nn.Module()
    module.weight, module.scale = torch.nn.Parameter(host()), torch.nn.Buffer(host())
    module.to(device(), non_blocking=True)
    settle(module.weight.detach(), module.scale)


@repaired(FREED)
def storage_copy():
    destination = on_device(0.0)
    destination.untyped_storage().copy_(host().untyped_storage(), non_blocking=True)
    settle(destination)


@repaired(FREED, on="sim")
def storage_sent():
    storage = host().untyped_storage().to(device=device(), non_blocking=True)
    settle(torch.empty(0, device=device()).set_(storage))


@repaired(FREED, on="sim cuda xpu", devices=2)
def second_device():
    with torch.accelerator.device_index(1):
        sent = host().to(f"{device().type}:1", non_blocking=True)
    settle(sent)


@repaired(FREED, on="sim cuda xpu")
def source_sent_on_a_side_stream():
    settle(on_side_stream(lambda: send(host())))


@repaired(FREED)
def source_is_a_transposed_block():
    settle(send(host().view(16, 16).t()))


@repaired(FREED)
def every_source_of_a_long_run():
    settle(*[send(host()) for _ in range(150)])


@repaired(FREED, needs_core=True)
def copies_through_torch_ops():
    sent = [torch.ops.aten._to_copy.default(host(), device=device(), non_blocking=True)]
    sent.append(torch.ops.aten.copy_(on_device(0.0), host(), True))
    sent.append(torch.ops.aten.to.device(host(), device(), torch.float32, True))
    settle(*sent)


@repaired(FREED, on="sim")
def memory_unregistered_by_a_finalizer():
    sim.state.stages_pageable_uploads = True
    source = sim.register(host())
    weakref.finalize(source, sim.unregister, source.data_ptr())
    sent = send(source[:8])
    del source
    settle(sent)


@repaired(FREED, on="sim cuda", needs_numpy=True)
def pinned_slice_seen_through_numpy():
    sent = send(torch.from_numpy(pinned().numpy()[8:]))
    torch.zeros(N, pin_memory=True)
    settle(sent)


def reuse_device_memory():
    return [on_device(1.0) for _ in range(4)]


@repaired(FREED, on="sim")
def device_source_freed_under_a_side_stream():
    source = [on_device()]
    fetched = on_side_stream(lambda: fetch(source.pop()))
    reuse_device_memory()
    settle(fetched)


@repaired(FREED, on="sim")
def device_storage_emptied_under_a_side_stream():
    source = on_device()
    fetched = on_side_stream(lambda: fetch(source))
    source.untyped_storage().resize_(0)
    reuse_device_memory()
    settle(fetched)


@repaired(FREED, on="sim")
def device_destination_freed_under_a_side_stream():
    destination, source = [on_device()], pinned()
    on_side_stream(lambda: destination.pop().copy_(source, non_blocking=True))
    settle(*reuse_device_memory(), value=1.0)


def fetched_and_freed(make):
    """The memory belongs to a side stream, and the default stream copies it."""
    with (side := torch.Stream(device())):
        source = make()
    side.synchronize()
    fetched = fetch(source)
    del source
    with side:
        reuse_device_memory()
    settle(fetched)


@repaired(FREED, on="sim", needs_core=True)
def side_stream_memory_freed_under_the_default_stream():
    fetched_and_freed(on_device)


@repaired(FREED, on="sim", needs_core=True)
def result_of_a_side_stream_freed_under_the_default_stream():
    operand = on_device()
    fetched_and_freed(lambda: operand * 1)


@repaired(FREED, on="sim", needs_core=True)
def storage_regrown_on_a_side_stream_and_freed_under_the_default_stream():
    def regrow():
        emptied[0].untyped_storage().resize_(emptied[0].nbytes)
        return emptied.pop().copy_(host())

    emptied = [on_device()]
    emptied[0].untyped_storage().resize_(0)
    fetched_and_freed(regrow)


@repaired(FREED, on="sim")
def source_of_a_copy_between_devices_freed():
    source = [on_device()]
    moved = on_side_stream(lambda: source.pop().to("sim:1", non_blocking=True))
    reuse_device_memory()
    settle(moved)


@repaired(MOVED)
def destination_grown():
    destination = resizable(0.0).copy_(on_device(), non_blocking=True)
    settle(destination.resize_(64 * N)[:N])


@repaired(MOVED, on="sim cuda mps")
def source_grown_like_a_template():
    source = resizable()
    sent = send(source)
    source.resize_as_(torch.empty(64 * N))
    settle(sent)


@repaired(MOVED, on="sim cuda mps")
def source_grown_by_set():
    source = resizable()
    sent = send(source)
    torch.empty(0).set_(source.untyped_storage(), 0, (64 * N,))
    settle(sent)


@repaired(MOVED, on="sim cuda mps")
def source_storage_emptied():
    source = resizable()
    sent = send(source)
    source.untyped_storage().resize_(0)
    settle(sent)


@repaired(MOVED)
def destination_shared():
    settle(resizable(0.0).copy_(on_device(), non_blocking=True).share_memory_())


@repaired(MOVED, on="sim cuda mps")
def source_reused_as_an_empty_out():
    source = resizable()
    sent = send(source)
    torch.ones(64 * N, out=source.resize_(0))
    settle(sent)


@lookalike(FREED)
def many_copies_stay_asynchronous():
    sent = [send(source) for source in [pinned() for _ in range(200)]]
    fetched = fetch(sent[0])
    assert type(fetched) is torch.Tensor and not vars(fetched)
    did_not_wait()
    settle(fetched, *sent)


@lookalike(FREED)
def no_graph_is_held():
    weight = torch.ones(N, requires_grad=True)
    factor = host()
    memory = StorageWeakRef(factor.untyped_storage())
    source = weight * factor
    alive = weakref.ref(source)
    on_device(0.0).copy_(source, non_blocking=True)
    del source, factor
    assert alive() is None and memory.expired()


@lookalike(FREED, on="sim")
def no_device_memory_is_held():
    source = host()
    source.data, fetched = source.data, fetch(on_device())
    torch.utils.swap_tensors(source, send(source))
    del source
    assert sim.state.device_bytes == 0 and fetched.is_cpu


@lookalike(FREED, on="sim")
def copies_without_a_device_make_no_event():
    source = host()
    assert source.to("cpu", non_blocking=True) is source
    assert source.to("meta", non_blocking=True).is_meta
    torch.empty(N).copy_(source.to(torch.float64, non_blocking=True), non_blocking=True)
    source.to(device(), copy=True)
    source.to(device(), torch.float32, False, True)
    assert sim.state.records == 0


@lookalike(FREED, on="sim")
def transforms_and_fake_tensors():
    source = pinned(2, N)
    torch.func.vmap(send)(source)
    torch.func.functionalize(send)(source)
    torch.func.grad(lambda row: send(row).sum())(source[0])
    with torch._subclasses.FakeTensorMode():
        send(torch.ones(N))
    settle()


@lookalike(FREED, on="sim")
def side_stream_copy_shows_nothing_more_to_a_mode():
    seen = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    source = on_device()
    with Log():
        fetched = on_side_stream(lambda: fetch(source))
    assert (seen, source._version) == ([torch.ops.aten._to_copy.default], 0)
    settle(fetched)


@lookalike(FREED, on="sim", needs_core=True)
def copies_on_the_stream_that_owns_the_memory():
    first, second = on_device(), on_device()
    with (side := torch.Stream(device())):
        own = send(pinned())
        own.copy_(pinned(), non_blocking=True)
        fetch(own + 1)
    for _ in range(3):
        second.copy_(first, non_blocking=True)
        second.copy_(pinned(), non_blocking=True)
    assert sim.state.shares == 0 and not HOLDS.addresses
    side.synchronize()


@lookalike(MOVED)
def resizing_within_the_storage():
    source = host()
    sent = send(source)
    source.resize_(4).resize_(16, 16).resize_as_(torch.empty(N))
    torch.empty(0).set_(source.untyped_storage(), 0, (N,))
    did_not_wait()
    settle(sent)
