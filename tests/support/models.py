"""Tiny random models, and transformers as the reference for them."""

import json
import os
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
EOS, VOCABULARY = 256, 263  # The tokeniser has 257 ids, so the model has rows that it does not know.
CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"

# Six query heads on two KV heads: tp=3 must repeat a KV head. No size is a multiple of a vector's.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
HYBRID = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GEMMA = HYBRID | {"head_dim": 18, "query_pre_attn_scalar": 11, "final_logit_softcapping": 2.0}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "head_dim": 10,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 11,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 2.0,
}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 9,
    "linear_value_head_dim": 19,
}
QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 21,
    "shared_expert_intermediate_size": 25,
}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 23,
    "kv_lora_rank": 19,
    "qk_nope_head_dim": 9,
    "qk_rope_head_dim": 6,
    "v_head_dim": 11,
}
GROUPED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 13,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **parameters}}


SHORT = {"original_max_position_embeddings": 64}
FAMILIES = {
    "llama": ("llama", {}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama_llama3": ("llama", rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "llama_yarn": ("llama", rope("yarn", factor=4.0, **SHORT) | {"hidden_act": "gelu"}),
    "mistral": ("mistral", {"sliding_window": 8, "head_dim": 12}),
    "ministral": ("ministral", HYBRID | {"head_dim": 10}),
    "qwen2": ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen2_unused_window": ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0}),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "smollm3": ("smollm3", HYBRID | {"use_sliding_window": True, "no_rope_layers": [1, 0, 1]}),
    "phi3": ("phi3", {"sliding_window": 9} | rope("default", partial_rotary_factor=0.6)),
    "phi3_longrope": ("phi3", rope("longrope", short_factor=[1.5] * 5, long_factor=[4.0] * 5, **SHORT) | SHORT),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5}),
    "gemma3_text": ("gemma3_text", GEMMA),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21, "mlp_only_layers": [1]},
    ),
    "gpt_oss": (
        "gpt_oss",
        HYBRID | EXPERTS | {"head_dim": 16, "swiglu_limit": 1.0} | rope("yarn", factor=4.0, **SHORT),
    ),
    "olmo3": ("olmo3", HYBRID | {"attention_bias": True}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 12} | rope("yarn", factor=16.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.5),
    ),
    "qwen3_next": ("qwen3_next", DELTA | QWEN_EXPERTS | {"mlp_only_layers": [0], "attention_bias": True}),
    "qwen3_5_text": ("qwen3_5_text", DELTA),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", DELTA | QWEN_EXPERTS | {"linear_conv_kernel_dim": 3}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | GROUPED | rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.7, **SHORT),
    ),
    "glm4_moe": ("glm4_moe", GROUPED | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True}),
    "minimax_m2": ("minimax_m2", EXPERTS | {"head_dim": 12, "rotary_dim": 6}),
    "gemma4_text": ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 21},
    ),
    "gpt2": ("gpt2", {"n_inner": 77, "scale_attn_by_inverse_layer_idx": True}),
}
RECURRENT = [name for name, (_, sizes) in FAMILIES.items() if "linear_num_key_heads" in sizes]


def make_model(model_type, **changes):
    sizes = {name: value for name, value in SIZES.items() if model_type != "gpt2" or name != "num_key_value_heads"}
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    return randomise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def randomise(model):
    """Large enough that attention is sharp and every norm and bias matters."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(parameter + 0.2 * noise if parameter.dim() == 1 else 0.15 * noise)
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            tensor += 0.2 * torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            tensor.copy_(torch.randn(tensor.shape, generator=generator) - 3)  # So that a state remembers for a while.
    return model.eval()


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@cache
def reference(name):
    options = {
        "dtype": torch.float32,
        "attn_implementation": "eager",
        "experts_implementation": "eager",
        "return_dict": True,
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options).requires_grad_(False)
    for layer in model.model.layers if model.config.model_type == "gpt_oss" else ():
        layer.mlp.experts.limit = model.config.swiglu_limit  # transformers 5.17 has 7, whatever the config says.
    return model


def reference_logits(name, token_ids):
    """`name` may also be a model that is loaded already."""
    return (reference(name) if isinstance(name, str) else name)(torch.tensor([token_ids]), use_cache=False).logits[0]


def reference_greedy(name, prompt, count):
    """Exactly `count` tokens, past any EOS."""
    token_ids = list(prompt)
    for _ in range(count):
        token_ids.append(int(reference_logits(name, token_ids)[-1].argmax()))
    return token_ids[len(prompt) :]


def random_ids(length, seed):
    return torch.randint(EOS, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def edit_json(path, **changes):
    """None removes a key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({name: value for name, value in content.items() if changes.get(name, 0) is not None}))


def rewrite_middle(path):
    """Other values in the middle of a weights file, written in place. Its size and mtime stay as they were."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(before.st_size // 8 * 4)
        file.write(bytes(4096))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
