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
    "gpt2": ("gpt2", {"n_inner": 77, "scale_attn_by_inverse_layer_idx": True}),
}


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
    return reference(name)(torch.tensor([token_ids]), use_cache=False).logits[0]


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
