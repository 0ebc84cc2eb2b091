"""Real models compile to the same graphs and bits in both tiers, from the same cache entries, with no finding."""

import pytest
import torch

import safetensorops
from tests.workloads import fingerprint

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

DECODERS = "llama mistral qwen2 qwen3 gemma gemma2 phi phi3 gpt2 gpt_neox opt bloom falcon olmo2 mixtral".split()
ENCODERS = "bert roberta distilbert albert electra".split()
SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "embedding_size": 32,
    "word_embed_proj_dim": 32,
    "intermediate_size": 32,
    "ffn_dim": 32,
    "hidden_dim": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def small(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL)
    kind = transformers.AutoModelForCausalLM if name in DECODERS else transformers.AutoModelForMaskedLM
    return kind.from_config(config)


def training(name, backend):
    model = small(name)
    compiled, optimizer, losses = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        tokens = torch.randint(3, 64, (2, 8))
        losses.append(compiled(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    return losses


@torch.no_grad()
def decoding(name, backend):
    """A static cache is an argument that the graph writes."""
    model = small(name).eval()
    cache, compiled = transformers.StaticCache(model.config, 8), torch.compile(model, backend=backend)
    model(torch.full((1, 3), 5), past_key_values=cache)
    return [compiled(torch.full((1, 1), token), past_key_values=cache).logits for token in (6, 7, 8)]


def observe(work, name, backend):
    torch._dynamo.reset()
    (counters := torch._dynamo.utils.counters).clear()
    bits = fingerprint(work(name, backend))
    misses = counters["inductor"]["fxgraph_cache_miss"], counters["aot_autograd"]["autograd_cache_miss"]
    return (bits, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())), misses


@pytest.mark.parametrize(
    ("work", "name", "backend"),
    [
        *((training, name, "aot_eager") for name in DECODERS + ENCODERS),
        (decoding, "gpt2", "aot_eager"),
        (decoding, "llama", "inductor"),
        (training, "bert", "inductor"),
    ],
)
def test_compiling_is_as_on_plain_torch(work, name, backend):
    plain, _ = observe(work, name, backend)
    assert plain[1] > 0
    for strict in (False, True):
        safetensorops.install(strict=strict)
        guarded, misses = observe(work, name, backend)
        assert (guarded, safetensorops.findings()) == (plain, [])
        assert backend != "inductor" or misses == (0, 0)
