"""Every language model of transformers that can be made tiny: built, trained, saved, loaded and asked for text.

`python -m tests.workloads.architectures [--strict] [MODEL_TYPE...]` prints the findings of each.
"""

import sys
import tempfile
import warnings

import torch

import safetensorops

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim lru_width",
    64: "intermediate_size ffn_dim d_ff n_inner d_inner dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size hidden_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size head_dim d_kv kv_lora_rank q_lora_rank v_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim chunk_size mamba_chunk_size"
    " mamba_d_state state_size ssm_state_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace",
    99: "vocab_size",
}
_MOST_WEIGHTS = 3_000_000


def _tiny_config(model_type):
    from transformers import CONFIG_MAPPING

    usual = vars(CONFIG_MAPPING[model_type]())
    options = {name: size for size, names in _SIZES.items() for name in names.split() if usual.get(name) is not None}
    options |= {name: 1 for name in usual if name.endswith("_token_id")}
    if usual.get("is_encoder_decoder"):
        options["decoder_start_token_id"] = 1
    return CONFIG_MAPPING[model_type](**options)


def architectures():
    """The class that builds each model type."""
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM
    from transformers.models.auto import modeling_auto as auto

    return {
        **dict.fromkeys(auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, AutoModelForMaskedLM),
        **dict.fromkeys(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM),
        **dict.fromkeys(auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, AutoModelForSeq2SeqLM),
    }


def life_of(model_type, maker):
    """Returns whether the model has generated text, which a masked one cannot."""
    config = _tiny_config(model_type)
    with torch.device("meta"):
        if maker.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it does not become tiny")
    model, tokens = maker.from_config(config), torch.randint(3, 90, (2, 8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(2):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = maker.from_pretrained(folder)
        loaded(input_ids=tokens, labels=tokens)
        return loaded.can_generate() and len(loaded.generate(tokens, max_new_tokens=2, do_sample=False)) == 2


def survey(model_types=(), *, strict=False):
    """Yield each model type, with whether it has generated or with its error, and with its findings."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for model_type, maker in architectures().items():
        if model_types and model_type not in model_types:
            continue
        torch.manual_seed(0)
        with warnings.catch_warnings(), safetensorops.guard("log", strict=strict) as findings:
            warnings.simplefilter("ignore")
            try:
                outcome = life_of(model_type, maker)
            except Exception as error:
                outcome = error.with_traceback(None)
        yield model_type, outcome, findings


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if name != "--strict"]
    for name, ending, findings in survey(names, strict="--strict" in sys.argv):
        print(name, repr(ending)[:100], *findings, sep="\n  " if findings else " ", flush=True)
