"""Programs of two ranks, which meet through a file and talk over loopback."""

import os
import sys

import torch
import torch.distributed as dist

import safetensorops
from safetensorops._checking import containment
from tests.workloads import classifying, convnet, encoder, fingerprint, images, tokens, train

RANKS = 2


def _on_ranks(program, folder):
    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=RANKS)
        (folder / str(rank)).write_text(fingerprint(program()))
        dist.barrier()
        dist.destroy_process_group()
        assert not safetensorops.findings(), safetensorops.findings()
        assert not containment.bugs, containment.bugs

    torch.multiprocessing.start_processes(run, nprocs=RANKS, start_method="fork")  # ranks inherit the guards
    return [(folder / str(rank)).read_text() for rank in range(RANKS)]


def _train_on_own_data(model, make_batch):
    torch.manual_seed(dist.get_rank())
    return train(model, classifying(model, make_batch))


def data_parallel(folder):
    def program():
        model = torch.nn.parallel.DistributedDataParallel(convnet(), gradient_as_bucket_view=True)
        return _train_on_own_data(model, images), model.state_dict()

    return _on_ranks(program, folder)


def fsdp1(folder):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, wrap

    def variant(**options):
        by_layer = wrap.ModuleWrapPolicy({torch.nn.TransformerEncoderLayer})
        model = FullyShardedDataParallel(encoder(), device_id=torch.device("cpu"), auto_wrap_policy=by_layer, **options)
        return _train_on_own_data(model, tokens), list(model.parameters())

    in_bf16 = MixedPrecision(torch.bfloat16, torch.float32)
    return _on_ranks(lambda: (variant(), variant(use_orig_params=True, mixed_precision=in_bf16)), folder)


def fsdp2(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def program():
        model, mesh = encoder(), init_device_mesh("cpu", (RANKS,))
        for part in (*model[1:3], model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return _train_on_own_data(model, tokens), [weight.full_tensor() for weight in model.state_dict().values()]

    return _on_ranks(program, folder)
