"""A request's tokens and logprobs have the same bits however it is run."""

import pytest

from support.models import FAMILIES, SMOL, random_ids
from support.ranks import running_group

SHARED = random_ids(17, seed=1)
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 7}
REQUESTS = [
    (SHARED + random_ids(9, seed=2), {}, 1),
    (SHARED + random_ids(3, seed=3), SAMPLED, 3),
    (random_ids(1, seed=4), SAMPLED | {"repetition_penalty": 1.2}, 1),
    (random_ids(11, seed=5), {"num_prompt_alternatives": 0}, 1),
]
WAYS = {
    "threads": {"cores": 2, "page_size": 16},
    "preempted": {"tp": 2, "page_size": 3, "max_batch_tokens": 5},
    "swapped": {"tp": 4, "page_size": 1, "max_batch_tokens": 11, "swap_gib": 0.1, "overlap": True},
    "uneven": {"tp": 5, "page_size": 7, "scheduler": "prefill_first"},
}


def bits(outcomes):
    return [(outcome.tokens, outcome.logprobs, outcome.scores) for outcome in outcomes]


def check_every_way(model, dtype, cramped_tokens=48, **common):
    count = 20
    with running_group(model, dtype=dtype, prefix_cache=False, **common) as group:
        alone = [
            group.generate([prompt], count, choice=choice, **rule)[0]
            for prompt, rule, n in REQUESTS
            for choice in range(n)
        ]
    for way, options in WAYS.items():
        room = {"cache_tokens": cramped_tokens if way in ("preempted", "swapped") else 512}
        with running_group(model, dtype=dtype, **room, **options, **common) as group:
            together = group.finish([each for p, rule, n in REQUESTS for each in group.admit(p, count, n, **rule)])
            again = group.generate([REQUESTS[0][0]], count) if way == "threads" else None
        assert bits(together) == bits(alone), way
        assert all(rank.is_exact for rank in group.ready)
        assert bool(group.load.preemptions) == (way in ("preempted", "swapped"))
        assert bool(group.load.swaps) == (way == "swapped")
        assert together[1].cached > 0 or way in ("preempted", "swapped") or group.ready[0].shape.num_states
        if group.ready[0].shape.num_states and way == "threads":  # A hit needs a state that an earlier step has left.
            assert again[0].cached == 16 and bits(again) == bits(alone[:1])


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, "bfloat16") for family in FAMILIES]
    + [(family, "float32") for family in ("llama", "gpt2", "gemma2", "gpt_oss", "qwen3_moe")],
)
def test_bits_do_not_depend_on_mates_chunks_hits_preemption_swaps_forks_threads_or_tp(tiny, family, dtype):
    check_every_way(tiny(family), dtype, 24 if family in ("mistral", "phi3") else 48)  # These slide in every layer.


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma4_text"])
def test_nor_do_those_with_an_int8_cache(tiny, family):
    check_every_way(tiny(family), "bfloat16", cache_dtype="int8")


@pytest.mark.parametrize(
    ("family", "code"),
    [("gpt2", "int8"), ("gpt_oss", "int4"), ("deepseek_v3", "int4"), ("qwen3_next", "int4"), ("gemma4_text", "int8")],
)
def test_nor_do_those_with_weights_quantised_at_load(tiny, family, code):
    check_every_way(tiny(family), "bfloat16", quantize=code)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_nor_do_those_of_a_real_model(dtype):
    check_every_way(SMOL, dtype)
