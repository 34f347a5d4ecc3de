"""The style that GPUs take by default, on CPU ranks that share no memory."""

from collections import Counter

import pytest

from support.models import FAMILIES, SIZES, VOCABULARY, random_ids
from support.ranks import assert_matches_reference, running_group

PROMPTS = [random_ids(length, seed=length) for length in (30, 1, 7)]
APART = {"on_one_node": False, "exact": False, "dtype": "float32", "page_size": 4, "max_batch_tokens": 13}


@pytest.mark.parametrize("tp", [2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_the_reference(tiny, family, tp):
    with running_group(tiny(family), tp=tp, **APART) as group:
        outcomes = group.generate(PROMPTS, 5)
    assert all(rank.shard.weights.sharding.splits_rows for rank in group.ranks)
    assert not group.ready[0].is_exact
    assert_matches_reference(tiny(family), PROMPTS, outcomes)


@pytest.mark.parametrize(
    "rule", [{}, {"top_k": 5}, {"top_p": 0.8}, {"repetition_penalty": 1.5}, {"num_prompt_alternatives": 0}]
)
def test_a_seed_gives_the_tokens_of_one_rank(tiny, rule):
    runs = []
    for tp in (1, 3):
        with running_group(tiny("llama"), tp=tp, **APART) as group:
            runs.append(group.generate(PROMPTS, 8, temperature=1.0, seed=3, **rule))
    for alone, apart in zip(*runs, strict=True):
        assert apart.tokens == alone.tokens
        assert apart.logprobs + apart.scores == pytest.approx(alone.logprobs + alone.scores, abs=1e-4)


@pytest.mark.parametrize(("rule", "has_whole_logits"), [({}, False), ({"temperature": 1.0, "top_p": 0.5}, True)])
def test_a_step_has_two_all_reduces_a_layer_and_sends_whole_logits_only_if_it_must(tiny, rule, has_whole_logits):
    summed, gathered = Counter(), Counter()

    def count(rank):
        collectives = rank._collectives
        add, gather = collectives._sum, collectives._all_gather
        if collectives.rank == 0:
            collectives._sum = lambda x: (summed.update([(x.numel(), str(x.dtype))]), add(x))
            collectives._all_gather = lambda out, own: (gathered.update([out.numel()]), gather(out, own))

    with running_group(tiny("mixtral"), tp=2, prepare=count, **APART | {"dtype": "bfloat16"}) as group:
        group.generate([[1]], 1, **rule)
    assert summed[SIZES["hidden_size"], "torch.bfloat16"] == 2 * SIZES["num_hidden_layers"]
    assert gathered.total() == 1
    assert (next(iter(gathered)) >= VOCABULARY) == has_whole_logits


def test_ranks_that_share_memory_stay_exact(tiny):
    with running_group(tiny("llama"), tp=2, exact=False) as group:
        assert [(rank.collectives, rank.is_exact) for rank in group.ready] == [("shared memory", True)] * 2
