"""Programs that make a model without values and then load it. Each checks that it has arrived whole."""

import torch
import torch.distributed as dist

import safetensorops
from safetensorops._findings import reporting
from tests.workloads import encoder, tokens
from tests.workloads.distributed import RANKS, _on_ranks


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)).eval()


def _agree(model, original):
    ids = tokens()[0]
    assert torch.equal(model(ids).logits, original(ids).logits)


def from_pretrained(folder):
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    original = _llama()
    original.save_pretrained(folder)
    _agree(AutoModelForCausalLM.from_pretrained(folder), original)
    _agree(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"), original)
    with_new_head = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.bfloat16)
    assert with_new_head(tokens()[0][:1]).logits.isfinite().all()


def dispatched_by_accelerate(folder):
    from accelerate import init_empty_weights, load_checkpoint_and_dispatch

    original = _llama()
    original.save_pretrained(folder)
    for is_emptied in False, True:
        with init_empty_weights():
            model = _llama()
        if is_emptied:
            model.model.layers.to_empty(device="cpu")
        model.tie_weights()
        _agree(load_checkpoint_and_dispatch(model, str(folder), device_map={"": "cpu"}), original)


def _original():
    torch.manual_seed(0)
    return encoder().eval()


def _sharded_and_empty():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = encoder().eval()
    mesh = init_device_mesh("cpu", (RANKS,))
    for part in (*model[1:3], model):
        fully_shard(part, mesh=mesh)
    return model.to_empty(device="cpu")


def _matches_original(model):
    original, ids = _original(), tokens()[0]
    assert torch.allclose(model(ids), original(ids), atol=1e-5)


def distributed_checkpoint(folder):
    import torch.distributed.checkpoint as checkpoint

    def program():
        checkpoint.save(_original().state_dict(), checkpoint_id=folder / "saved")
        model = _sharded_and_empty()
        checkpoint.load(model.state_dict(), checkpoint_id=folder / "saved")
        _matches_original(model)

    return _on_ranks(program, folder)


def broadcast_from_rank_zero(folder):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    def program():
        model, is_root = _sharded_and_empty(), dist.get_rank() == 0
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, _original().state_dict() if is_root else {}, options=options)
        _matches_original(model)
        replica = _original() if is_root else _original().to_empty(device="cpu")
        _matches_original(torch.nn.parallel.DistributedDataParallel(replica))

    return _on_ranks(program, folder)


def shard_left_out(folder):
    def program():
        model = _sharded_and_empty()
        for name, weight in model.named_parameters():
            if name != "4.weight":
                torch.nn.init.ones_(weight)
        model(tokens()[0])
        (finding,) = safetensorops.findings()
        assert ".4.weight since" in finding.message
        reporting.forget()

    return _on_ranks(program, folder)


def distributed_weight(is_initialised):
    """As one rank of two. It is initialised with the very bytes that it holds, so that only a hook can tell."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    layer, mesh = torch.nn.Linear(4, 4, bias=False, device="meta"), init_device_mesh("cpu", (2,))
    layer.weight = torch.nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0)]))
    weight = layer.to_empty(device="cpu").weight.detach()
    if is_initialised:
        weight.copy_(weight.clone())
    weight.to_local() * 2
