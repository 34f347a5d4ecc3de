"""Models outside our families, on transformers' own modules."""

import shutil

import pytest
import torch

from shardstep.cluster.models import describe
from shardstep.engine.errors import EngineError
from support import models
from support.models import HYBRID, random_ids, reference_logits
from support.ranks import running_group

PROMPTS = [random_ids(30, seed=1), random_ids(30, seed=1)[:17] + random_ids(4, seed=2), random_ids(2, seed=3)]
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
FALLBACKS = {
    "olmo2": {},
    "phi": {"hidden_size": 96, "return_dict": False},
    "granitemoe": {"logits_scaling": 2.0, "attention_multiplier": 0.4},
    "gpt_neox": {"hidden_size": 96},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 60},
    "starcoder2": {"sliding_window": 8},
    "cohere2": HYBRID,
    "gemma": {"head_dim": 12, "sliding_window": 4},  # It names a window, and does not use it.
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v2": LATENT | {"v_head_dim": 6, "first_k_dense_replace": 3},
}


@pytest.mark.parametrize("model_type", FALLBACKS)
def test_a_fallback_decoder_matches_its_own_forward_pass(tmp_path, model_type):
    folder = models.save(models.make_model(model_type, **FALLBACKS[model_type]), tmp_path)
    with running_group(folder, dtype="float32", page_size=4, max_batch_tokens=11, cache_tokens=48) as group:
        outcomes = group.generate(PROMPTS, 12)
    assert outcomes[1].cached == 16
    assert not group.ready[0].is_exact
    assert (8 in group.ready[0].shape.windows) == (model_type in ("starcoder2", "cohere2"))
    for prompt, outcome in zip(PROMPTS, outcomes, strict=True):
        expected = reference_logits(folder, prompt + outcome.tokens[:-1])[len(prompt) - 1 :]
        assert outcome.tokens == expected.argmax(1).tolist()
        torch.testing.assert_close(torch.tensor(outcome.logprobs), expected.log_softmax(1).amax(1), atol=1e-4, rtol=0)


def test_a_fallback_decoder_runs_in_bf16(tmp_path):
    folder = models.save(models.make_model("olmo2").bfloat16(), tmp_path)
    with running_group(folder) as group:
        (outcome,) = group.generate(PROMPTS[:1], 1, num_prompt_alternatives=0)
    expected = reference_logits(folder, PROMPTS[0]).log_softmax(1)[range(29), PROMPTS[0][1:]]
    assert (torch.tensor(outcome.scores) - expected).abs().mean() < 0.05


OWN_CODE = """
from transformers import Olmo2Config, Olmo2ForCausalLM
class Config(Olmo2Config):
    model_type = "own"
class Model(Olmo2ForCausalLM):
    config_class = Config
"""


def test_a_model_with_its_own_code_runs(tmp_path):
    plain = models.save(models.make_model("olmo2"), tmp_path / "plain")
    folder = shutil.copytree(plain, tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    models.edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with running_group(str(folder), trust_remote_code=True) as group:
        assert group.generate(PROMPTS[:1], 6)[0].tokens == models.reference_greedy(plain, PROMPTS[0], 6)


LLAMA4 = {"head_dim": 10, "intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0, 1]}


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("llama4_text", LLAMA4 | {"attention_chunk_size": 100}, "neither causal nor a sliding window"),
        (
            "llama4_text",
            LLAMA4 | {"layer_types": ["full_attention"] * 3, "floor_scale": 4, "attn_scale": 1.0},
            "would differ from those of its own forward pass",
        ),
        ("gpt_neox_japanese", {"hidden_size": 96}, "attention registry"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_would_be_silently_wrong_is_refused(tmp_path, monkeypatch, model_type, changes, cause, dtype):
    for refusal in ("_refuse_unsupported", "_refuse_own_attention"):  # So that the check itself must find it.
        monkeypatch.setattr(describe, refusal, lambda *_: None)
    folder = models.save(models.make_model(model_type, **changes), tmp_path)
    with pytest.raises(EngineError, match=cause), running_group(folder, dtype=dtype):
        pass
