"""Correct CUDA programs, which the guards must leave exactly as they are. Each returns some tensors."""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests import standin


class Program(NamedTuple):
    function: Callable[[], list]
    needs_gpu: bool = False
    """It uses cuDNN, Triton or NCCL, or values that kernels compute."""
    is_repeatable: bool = True
    """It makes the same calls each time. One with threads may not."""
    allocator: str = ""


PROGRAMS = {}


def program(**options):
    def register(function):
        PROGRAMS[function.__name__] = Program(function, **options)
        return function

    return register


def mlp(width=64, depth=3):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))


def trained(model, steps=3):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(steps):
        loss = model(torch.randn(8, 64).pin_memory().cuda(non_blocking=True)).square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss]


def mesh():
    """Two ranks whose collectives do nothing on the stand-in, and one with NCCL on a GPU."""
    from torch.distributed.device_mesh import init_device_mesh

    torch.cuda.set_device(0)
    if standin.IS_LOADED:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    else:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    return init_device_mesh("cuda", (dist.get_world_size(),))


# Training


@program()
def training_with_a_prefetcher():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Flatten(), nn.Linear(128, 10)).cuda()
    optimizer, side, main, losses = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.cuda.Stream(),
        torch.cuda.current_stream(),
        [],
    )
    for step in range(8):
        batch = torch.randint(100, (16, 16)).pin_memory(), torch.randint(10, (16,)).pin_memory()
        with torch.cuda.stream(side):
            ids, labels = (each.cuda(non_blocking=True) for each in batch)
            (ready := torch.cuda.Event()).record()
        main.wait_stream(side) if step % 2 else ready.wait()
        ids.record_stream(main), labels.record_stream(main)
        (loss := F.cross_entropy(model(ids), labels)).backward()
        optimizer.step(), optimizer.zero_grad()
        losses.append(loss.detach().to("cpu", non_blocking=True))
    main.synchronize()
    return losses


@program()
def captured_step_with_autocast_and_a_scaler():
    model, scaler, batch = mlp().cuda(), torch.amp.GradScaler(init_scale=4.0), torch.randn(32, 64).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", cache_enabled=False):
            loss = model(batch).float().square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        loss = step()
    graph.replay()
    return [loss]


@program()
def graph_trees_with_an_offloaded_output():
    model, batch, kept = mlp().cuda(), torch.randn(32, 64).cuda(), []
    options = {"backend": "cudagraphs"} if standin.IS_LOADED else {"mode": "reduce-overhead"}
    step = torch.compile(lambda batch: model(batch).tanh(), **options)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        result = step(batch.clone())
        kept.append(result.detach().to("cpu", non_blocking=True))
        loss = result.sum()
        del result
        loss.backward()
        model.zero_grad()
        del loss
    torch.cuda.synchronize()
    return kept


# Decoding


@program()
def decoding_with_staged_inputs_and_a_growing_cache():
    table, project, head = (
        nn.Embedding(100, 64).cuda().half(),
        nn.Linear(64, 192).cuda().half(),
        nn.Linear(64, 100).cuda().half(),
    )
    staging, token, sampled = torch.zeros(1, dtype=torch.long).pin_memory(), torch.zeros(1, dtype=torch.long).cuda(), []
    keys = values = torch.zeros(1, 1, 0, 64, dtype=torch.half).cuda()
    side, done = torch.cuda.Stream(), torch.cuda.Event()
    with torch.no_grad():
        for step in range(12):
            staging[0] = step
            query, key, value = project(table(token.copy_(staging, non_blocking=True))).view(3, 1, 1, 1, 64)
            keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
            best = head(F.scaled_dot_product_attention(query, keys, values)).argmax(-1)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                sampled.append(best.to("cpu", non_blocking=True))
                done.record()
            done.synchronize()
    return sampled


# Sharding


@program()
def fsdp2_with_offloading():
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    devices, model = mesh(), mlp()
    for module in (*model, model):
        fully_shard(module, mesh=devices, offload_policy=CPUOffloadPolicy())
    return trained(model)


@program()
def fsdp1_with_mixed_precision():
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    mesh()
    options = {"mixed_precision": MixedPrecision(torch.bfloat16), "auto_wrap_policy": ModuleWrapPolicy([nn.Linear])}
    return trained(FullyShardedDataParallel(mlp(), device_id=0, use_orig_params=True, **options))


@program()
def distributed_weight_initialised_after_to_empty():
    from torch.distributed.tensor import Shard, distribute_tensor

    devices, layer = mesh(), nn.Linear(64, 64, bias=False, device="meta")
    layer.weight = nn.Parameter(distribute_tensor(layer.weight, devices, [Shard(0)]))
    nn.init.ones_(layer.to_empty(device="cuda").weight)
    return [layer.weight.to_local() * 2]


# Offloading


@program()
def activations_offloaded_on_a_side_stream():
    model, side, main = mlp(1024, 6).cuda(), torch.cuda.Stream(), torch.cuda.current_stream()

    def save(tensor):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            saved = tensor.to("cpu", non_blocking=True)
        main.wait_stream(side)
        return saved

    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved.cuda(non_blocking=True)):
            loss = model(torch.ones(2048, 1024).cuda()).sum()
        loss.backward()
    return [loss]


@program()
def weights_streamed_in_a_layer_ahead():
    weights, hidden = [torch.eye(1024).pin_memory() for _ in range(6)], torch.ones(64, 1024).cuda()
    side, main, ahead = torch.cuda.Stream(), torch.cuda.current_stream(), None
    for weight in (*weights, None):
        main.wait_stream(side)
        present = ahead
        side.wait_stream(main)
        with torch.cuda.stream(side):
            ahead = None if weight is None else weight.cuda(non_blocking=True)
        hidden = hidden if present is None else hidden @ present
    return [hidden]


# Streams and captures that torch does not make itself


@program()
def external_stream_destroyed_before_its_tensor():
    target, handle, runtime = torch.zeros(1 << 16).cuda(), ctypes.c_void_p(), torch.cuda.cudart()
    source = torch.ones(1 << 16).pin_memory()
    torch.cuda.check_error(runtime.cudaStreamCreate(ctypes.addressof(handle)))
    with torch.cuda.stream(stream := torch.cuda.ExternalStream(handle.value)):
        target.copy_(torch.ones(1 << 16), non_blocking=True)
    stream.synchronize()
    torch.cuda.check_error(runtime.cudaStreamDestroy(handle.value))
    result = target.cpu()
    del target
    return [result, source.cuda(non_blocking=True)]


@program()
def capture_begun_beneath_the_python_class():
    source, target, graph = torch.ones(256).pin_memory(), torch.zeros(256).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch._C._CUDAGraph.capture_begin(graph, pool=None, capture_error_mode="global")
        for _ in range(8):
            target.copy_(source, non_blocking=True)
        torch._C._CUDAGraph.capture_end(graph)
    graph.replay()
    return [target]


@program(is_repeatable=False)
def capture_beside_a_thread_that_copies():
    source, target, operand = torch.ones(256).pin_memory(), torch.zeros(256).cuda(), torch.ones(256).cuda()
    side, graph, stop = torch.cuda.Stream(), torch.cuda.CUDAGraph(), threading.Event()

    def copy():
        with torch.cuda.stream(side):
            while not stop.wait(0.001):
                target.copy_(source, non_blocking=True)

    (thread := threading.Thread(target=copy, daemon=True)).start()
    time.sleep(0.05)
    with torch.cuda.graph(graph):
        result = operand.clone()
        time.sleep(0.05)
    assert thread.is_alive()
    stop.set(), thread.join()
    graph.replay()
    return [result]


@program()
def downloads_that_have_finished_when_they_return():
    source, strided = torch.ones(64, 32).cuda(), torch.zeros(64, 64).pin_memory()[:, :32]
    return [host.zero_().copy_(source, non_blocking=True).sum() for host in (strided, torch.zeros(64, 32)) * 200]


# What only a GPU can run


@program(needs_gpu=True, allocator="backend:cudaMallocAsync")
def prefetcher_with_the_drivers_allocator():
    return training_with_a_prefetcher()


@program(needs_gpu=True, allocator="expandable_segments:True")
def offloading_with_expandable_segments():
    return activations_offloaded_on_a_side_stream()


@program(needs_gpu=True)
def attention_backends():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    gradients = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        heads = 2 if backend is SDPBackend.FLASH_ATTENTION else 8
        shapes = (2, 8, 33, 64), (2, heads, 47, 64), (2, heads, 47, 64)
        operands = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        with sdpa_kernel(backend):
            F.scaled_dot_product_attention(*operands, enable_gqa=heads != 8).square().sum().backward()
        gradients += [operand.grad for operand in operands]
    parts = [torch.randn(length, 8, 64, device="cuda", dtype=torch.bfloat16) for length in (5, 17)]
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    return [*gradients, F.scaled_dot_product_attention(jagged, jagged, jagged).values()]


@program(needs_gpu=True)
def cudnn_layers_and_losses():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Dropout(), nn.LayerNorm(7)
    network = nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last)
    with torch.autocast("cuda", torch.bfloat16):
        image = network(torch.randn(4, 3, 16, 16).to("cuda", memory_format=torch.channels_last))
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(9, 2, 5).cuda(), [9, 9])
    steps, _ = nn.utils.rnn.pad_packed_sequence(nn.LSTM(5, 6, 2, bidirectional=True).cuda()(packed)[0])
    loss = F.ctc_loss(
        steps.log_softmax(-1), *(torch.tensor(each, dtype=torch.int32) for each in ([1, 2, 3, 4], [9, 9], [2, 2]))
    )
    bags = nn.EmbeddingBag(10, 4, mode="max").cuda()(torch.tensor([1, 2, 9]).cuda(), torch.tensor([0, 0]).cuda())
    (image.float().square().sum() + loss + bags.sum()).backward()
    return [image, loss, bags]


@program(needs_gpu=True)
def products_of_eight_bit_floats():
    if torch.cuda.get_device_capability() < (8, 9):
        return []
    operand, one = torch.randn(32, 64).cuda().to(torch.float8_e4m3fn), torch.ones(()).cuda()
    return [torch._scaled_mm(operand, operand.t(), one, one, out_dtype=torch.bfloat16)]


@program(needs_gpu=True)
def inductor_with_padded_strides():
    model = nn.Sequential(nn.Linear(64, 1027), nn.LayerNorm(1027), nn.GELU(), nn.Linear(1027, 8)).cuda()
    return trained(torch.compile(model, mode="reduce-overhead"), 5)


@program(needs_gpu=True)
def compiled_backward_frees_its_inputs():
    model, batch = mlp(1024, 8).cuda(), torch.randn(8192, 1024).cuda()
    step = torch.compile(model)
    for _ in range(3):
        (loss := step(batch).sum()).backward()
        model.zero_grad()
    return [loss]


@program(needs_gpu=True)
def indices_filled_by_triton():
    from tests.triton_kernels import count_up

    table, rows = torch.ones(16, 4).cuda(), []
    for _ in range(5):
        ids = torch.full((16,), -1, dtype=torch.int32, device="cuda")
        count_up[(1,)](ids)
        rows.append(F.embedding(ids, table))
    return rows


@program(needs_gpu=True)
def ddp_and_an_asynchronous_collective():
    mesh()
    total = torch.ones(256).cuda(non_blocking=True)
    dist.all_reduce(total, async_op=True).wait()
    return [total, *trained(nn.parallel.DistributedDataParallel(mlp().cuda(), gradient_as_bucket_view=True))]
