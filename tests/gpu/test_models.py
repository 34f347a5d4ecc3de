"""Whole models on the GPU path, against transformers. Without a GPU, fewer of them run, in Triton's interpreter."""

import sys

import pytest
import torch

from shardstep.engine.kernels.flash.versions import FlashVersion
from shardstep.worker import backend
from support import models
from support.gpu import HAS_GPU, needs_gpu, record
from support.kernels import FLASH, flash_package
from support.models import FAMILIES, random_ids, reference_logits
from support.ranks import assert_matches_reference, group_of_processes, running_group

pytestmark = pytest.mark.gpu

NUM_NEW = 12 if HAS_GPU else 3
PROMPTS = [random_ids(14, seed=1), random_ids(14, seed=1)[:9] + random_ids(2, seed=2), random_ids(1, seed=3)]
SMALL_STEPS = {"page_size": 4, "max_batch_tokens": 13, "on_gpu": HAS_GPU}
DISTINCT = ["llama_biased", "phi3", "gemma3_text", "gpt2", "qwen3_next", "deepseek_v3", "minimax_m2", "gemma4_text"]
# Large enough for tensor cores, for several tiles of keys, and for every size of matmul tile.
WIDE = {"hidden_size": 768, "intermediate_size": 2064, "head_dim": 128, "max_position_embeddings": 2048}


def assert_scores_are_close(folder, prompts, outcomes):
    """In 16 bits a token may differ from the reference's, so only the logprobs of those that came out are compared."""
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        expected = reference_logits(folder, prompt + outcome.tokens[:-1])[len(prompt) - 1 :].log_softmax(1)
        errors = torch.tensor(outcome.logprobs) - expected[range(len(expected)), outcome.tokens]
        assert errors.abs().mean() < 0.05


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    def folder(family):
        model_type, changes = FAMILIES[family]
        model = models.make_model(
            model_type, **changes | WIDE | ({"sliding_window": 150} if "sliding_window" in changes else {})
        )
        for parameter in model.parameters():
            parameter *= 0.2 if parameter.dim() > 1 else 1
        return models.save(model, tmp_path_factory.mktemp(family))

    return folder


@pytest.mark.parametrize(
    ("family", "tp"),
    [*((family, 1) for family in (FAMILIES if HAS_GPU else DISTINCT)), ("gemma2", 2), *[("gpt_oss", 3)] * HAS_GPU],
)
def test_triton_matches_the_reference(tiny, family, tp):
    with running_group(tiny(family), attention="triton", dtype="float32", tp=tp, **SMALL_STEPS) as group:
        outcomes = group.generate(PROMPTS, NUM_NEW)
    assert group.ready[0].has_graphs == (HAS_GPU and tp == 1)  # Here the ranks share one GPU, over gloo.
    assert_matches_reference(tiny(family), PROMPTS, outcomes)


@pytest.mark.parametrize("attention", FLASH)
def test_flash_attention_serves_padded_steps(tmp_path, monkeypatch, attention):
    package = flash_package(FLASH[attention])
    is_real = package is sys.modules.get(FLASH[attention].module)
    monkeypatch.setattr(FlashVersion, "load", lambda *_, **__: package)
    monkeypatch.setattr(backend, "describe_gpu", lambda _: (9, False))
    folder = models.save(models.make_model("gemma2", **FAMILIES["gemma2"][1] | {"head_dim": 16}), tmp_path)
    options = SMALL_STEPS | {"page_size": None if attention == "flash_attention_2" else 4, "max_batch_requests": 4}
    capture = None if is_real else (lambda run: run) if HAS_GPU else record
    with running_group(folder, attention=attention, dtype="float16", capture=capture, **options) as group:
        outcomes = group.generate(PROMPTS, NUM_NEW)
    assert group.ready[0].kernels == attention and group.ready[0].has_graphs
    assert_scores_are_close(folder, PROMPTS, outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["triton" if HAS_GPU else "auto"])
def test_a_compiled_step_matches_the_reference(tiny, attention):
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with running_group(tiny("llama"), attention=attention, dtype="float32", compile=True, **SMALL_STEPS) as group:
        compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        outcomes = group.generate(PROMPTS, NUM_NEW)
    assert graphs < compiled == torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert group.ready[0].has_graphs == HAS_GPU and not group.ready[0].is_exact
    assert_matches_reference(tiny("llama"), PROMPTS, outcomes)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_fallback_decoder_runs_on_triton_attention(tmp_path, compiles):
    folder = models.save(models.make_model("granite"), tmp_path)
    with running_group(folder, attention="triton", dtype="float32", compile=compiles, **SMALL_STEPS) as group:
        assert_matches_reference(folder, PROMPTS, group.generate(PROMPTS, NUM_NEW))


@needs_gpu
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_plain_kernels_run_on_a_gpu(tiny, attention):
    with running_group(tiny("gpt_oss"), attention=attention, dtype="float32", **SMALL_STEPS) as group:
        assert_matches_reference(tiny("gpt_oss"), PROMPTS, group.generate(PROMPTS, NUM_NEW))


@needs_gpu
@pytest.mark.parametrize(("family", "dtype"), [("llama", "bfloat16"), ("gemma2", "float16"), ("mixtral", "float16")])
def test_long_prompts_in_16_bits_are_close_to_the_reference(wide, family, dtype):
    folder, prompts = wide(family), [random_ids(length, length) for length in (900, 200, 3)]
    with running_group(folder, on_gpu=True, dtype=dtype, max_batch_tokens=512) as group:
        assert_scores_are_close(folder, prompts, group.generate(prompts, 40))


@needs_gpu
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", "bfloat16"), ("gemma3_text", "bfloat16"), ("gpt_oss", "bfloat16"), ("qwen3", "float32")],
)
def test_exact_bits_do_not_depend_on_batch_chunks_graphs_preemption_or_tp(wide, family, dtype):
    folder, prompts = wide(family), [random_ids(length, length) for length in (300, 170, 2, *range(20, 60))]
    rule = {"temperature": 0.9, "top_p": 0.9, "seed": 7, "num_prompt_alternatives": 0}
    common = {"on_gpu": True, "exact": True, "dtype": dtype}
    with running_group(folder, max_batch_tokens=7, cuda_graphs=False, overlap=False, **common) as group:
        alone = [group.generate([prompt], 20, **rule)[0] for prompt in prompts[:4]]
    for options in ({"max_batch_tokens": 512}, {"tp": 3, "max_batch_tokens": 64, "cache_tokens": 384}):
        with running_group(folder, **common, **options) as group:
            together = group.generate(prompts, 20, **rule)[:4]
        assert group.ready[0].is_exact
        assert [(o.tokens, o.logprobs, o.scores) for o in together] == [(o.tokens, o.logprobs, o.scores) for o in alone]


@needs_gpu
def test_two_ranks_gather_over_nccl_inside_graphs(tiny):
    """On a single GPU, each rank claims a host of its own, so that NCCL lets them share it over loopback."""
    is_shared = torch.cuda.device_count() < 2
    environments = [{"NCCL_HOSTID": f"host-{rank}"} if is_shared else {} for rank in range(2)]
    options = {"tp": 2, "dtype": "float32", "attention": "triton", "page_size": 4, "max_batch_tokens": 13}
    with group_of_processes(tiny("llama"), environments, gpus=[0, 0 if is_shared else 1], **options) as group:
        outcomes = group.generate(PROMPTS, NUM_NEW)
    assert all(rank.has_graphs for rank in group.ready)
    assert [o.tokens for o in outcomes] == [models.reference_greedy(tiny("llama"), p, NUM_NEW) for p in PROMPTS]
