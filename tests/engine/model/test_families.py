"""Every family against transformers in fp32, through real ranks."""

import pytest

from support import models
from support.models import FAMILIES, RECURRENT, random_ids
from support.ranks import assert_matches_reference, running_group

NUM_NEW = 20
SHARED = random_ids(24, seed=1)
PROMPTS = [
    SHARED + random_ids(16, seed=2),
    SHARED + random_ids(5, seed=3),
    random_ids(1, seed=4),
    random_ids(19, seed=5),
]
SMALL_STEPS = {"page_size": 4, "max_batch_tokens": 13, "dtype": "float32"}


@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_prefill_matches_the_reference_cold_and_warm(tiny, family, tp):
    with running_group(tiny(family), tp=tp, **SMALL_STEPS) as group:
        cold = group.generate(PROMPTS, NUM_NEW)
        warm = group.generate(PROMPTS, NUM_NEW)
    # The first prompt leaves no recurrent state where the second branches off.
    assert [outcome.cached for outcome in cold] == [0, 0 if family in RECURRENT else len(SHARED), 0, 0]
    assert [outcome.cached for outcome in warm] == [(len(prompt) - 1) // 4 * 4 for prompt in PROMPTS]
    assert_matches_reference(tiny(family), PROMPTS * 2, cold + warm)


@pytest.mark.parametrize("swap_gib", [0, 0.01])
@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_preempted_requests_match_the_reference(tiny, family, tp, swap_gib):
    prompts = [random_ids(3, seed) for seed in range(9)]
    with running_group(tiny(family), tp=tp, cache_tokens=40, swap_gib=swap_gib, **SMALL_STEPS) as group:
        outcomes = group.generate(prompts, NUM_NEW)
    assert group.load.preemptions > 0
    assert group.load.swaps == (group.load.preemptions if swap_gib else 0)
    assert group.load.pages_in_use == 0
    assert_matches_reference(tiny(family), prompts, outcomes)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_plain_kernels_serve_every_family(tiny, family, attention):
    with running_group(tiny(family), tp=2, attention=attention, **SMALL_STEPS) as group:
        outcomes = group.generate(PROMPTS, 6)
    assert group.ready[0].kernels == attention
    assert not group.ready[0].is_exact
    assert_matches_reference(tiny(family), PROMPTS, outcomes)


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "gpt_oss"])
def test_ranks_on_different_nodes_give_the_bits_of_one_rank(tiny, family):
    with running_group(tiny(family), tp=3, on_one_node=False, **SMALL_STEPS) as group:
        apart = group.generate(PROMPTS, 6, temperature=1.0)
    assert {rank.collectives for rank in group.ready} == {"gloo"}
    with running_group(tiny(family), **SMALL_STEPS) as group:
        alone = group.generate(PROMPTS, 6, temperature=1.0)
    assert [(a.tokens, a.logprobs) for a in apart] == [(a.tokens, a.logprobs) for a in alone]


@pytest.mark.parametrize("attention", ["native", "sdpa", "eager"])
def test_a_cache_full_of_nan_changes_nothing(tiny, attention):
    def poison(rank):
        for slot in rank.shard.cache.slots:
            slot.fill_(0xFF)

    with running_group(tiny("gpt_oss"), attention=attention, prepare=poison, **SMALL_STEPS) as group:
        outcomes = group.generate(PROMPTS, 6)
    assert_matches_reference(tiny("gpt_oss"), PROMPTS, outcomes)


def test_a_sliding_model_runs_far_past_the_size_of_its_cache(tiny):
    with running_group(tiny("mistral"), cache_tokens=12, **SMALL_STEPS) as group:
        outcomes = group.generate(PROMPTS[:1], 150)
    assert group.ready[0].shape.num_pages == 3
    assert_matches_reference(tiny("mistral"), PROMPTS[:1], outcomes)


def test_forked_choices_equal_choices_that_run_alone(tiny):
    with running_group(tiny("gemma2"), tp=2, prefix_cache=False, **SMALL_STEPS) as group:
        forked = group.generate(PROMPTS[1:2], 10, n=3, temperature=1.0)
        alone = [group.generate(PROMPTS[1:2], 10, choice=choice, temperature=1.0)[0] for choice in range(3)]
    assert [(o.tokens, o.logprobs) for o in forked] == [(o.tokens, o.logprobs) for o in alone]
    assert len({tuple(outcome.tokens) for outcome in forked}) == 3


def test_sharded_safetensors_load(tmp_path):
    folder = models.save(models.make_model("llama"), tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    with running_group(folder, tp=2, **SMALL_STEPS) as group:
        assert_matches_reference(folder, PROMPTS, group.generate(PROMPTS, 4))


def test_a_trained_head_counts_even_if_the_config_calls_it_tied(tmp_path):
    model = models.make_model("llama")
    folder = models.save(model, tmp_path)
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(folder)
    with running_group(folder, tp=2, **SMALL_STEPS) as group:
        assert_matches_reference(folder, PROMPTS, group.generate(PROMPTS, 4))


def test_weight_and_cache_bytes_of_a_rank_fall_with_tp(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 768, "num_key_value_heads": 3, "num_hidden_layers": 2}
    folder = models.save(models.make_model("llama", vocab_size=1536, **sizes), tmp_path)
    largest = []
    for tp in (1, 2, 3):
        with running_group(folder, tp=tp) as group:
            largest.append(
                [max(rank.weight_bytes for rank in group.ready), max(rank.cache_bytes for rank in group.ready)]
            )
    assert largest == [[largest[0][0] // tp, largest[0][1] // tp] for tp in (1, 2, 3)]
