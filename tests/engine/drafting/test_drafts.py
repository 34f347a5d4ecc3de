"""Whatever is drafted, tokens and logprobs have the bits of a run without drafts."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

from shardstep.engine.core.history import History
from shardstep.engine.core.limits import CacheShape, Speculation
from shardstep.engine.core.messages import RequestTag, Segment
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.drafting.cache import DraftCache
from shardstep.engine.errors import EngineError
from shardstep.engine.sampling import grammars as grammars_module
from shardstep.engine.sampling.grammars import Grammars, Vocabulary
from shardstep.worker.shard import Shard
from support import models
from support.models import VOCABULARY, random_ids
from support.mtp import add_mtp_layer
from support.ranks import running_group

REPEATING = random_ids(6, seed=1) * 4
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 7}
DIGITS = 'start: /[0-9]{2}/ "; and so the rest is forced; " /[a-z ]*/'
REQUESTS = [
    (REPEATING, {"num_alternatives": 2}, 1),
    (REPEATING + random_ids(3, seed=3), SAMPLED, 2),
    ([5], {"repetition_penalty": 1.2, "frequency_penalty": -0.9, "presence_penalty": 0.4}, 1),
    (REPEATING[:9], {"stop_token_ids": list(range(0, 256, 2)), "min_length": 22, "num_prompt_alternatives": 0}, 1),
    (REPEATING[:3], SAMPLED | {"grammar": DIGITS}, 1),
]
COUNT = 24


def run(group, requests=REQUESTS, count=COUNT):
    outcomes = group.finish([each for prompt, rule, n in requests for each in group.admit(prompt, count, n, **rule)])
    return [(outcome.tokens, outcome.logprobs, outcome.scores) for outcome in outcomes]


def draft_freely(rank, drafter=None):
    """Rows cost nothing, so that every step has all the drafts that it can get."""
    settings = Speculation(0.0, has_model=bool(drafter or rank._model_drafter))
    rank.scheduler = Scheduler(replace(rank._limits, speculation=settings), rank.shard.cache.shape)
    if drafter:
        rank.runner._drafter._model = drafter
    elif rank._model_drafter:
        rank._model_drafter._settings, rank._model_drafter._step_cost = settings, 0.0


class Guesser:
    """Drafts a sequence's true tokens up to a random point, and random ones from there on."""

    def __init__(self, answers):
        self.answers, self.random = answers, random.Random(0)

    def draft(self, plan, wanted):
        drafts = {}
        for segment in wanted:
            done, room = len(segment.history.token_ids) - segment.history.num_prompt_tokens, segment.draft_room
            true = self.answers[segment.sequence_id][0][done : done + self.random.randrange(room + 1)]
            drafts[segment.sequence_id] = (true + self.random.choices(range(VOCABULARY), k=2))[:room]
        return drafts

    def observe(self, plan):
        pass


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tp": 3, "overlap": True}),
        ("gemma2", {"tp": 2, "cache_tokens": 64, "swap_gib": 0.01}),
        ("gpt_oss", {"cache_tokens": 64, "quantize": "int4", "cache_dtype": "int8"}),
        ("qwen3_next", {"tp": 2, "cache_tokens": 96, "overlap": True}),
        ("qwen3_5_text", {"cache_tokens": 96, "swap_gib": 0.01}),
        ("deepseek_v3", {"capture": lambda run: run}),
        ("phi3_longrope", {}),
    ],
)
def test_right_and_random_drafts_change_no_bit(tiny, family, options):
    options, count = {"dtype": "bfloat16", "page_size": 4} | options, 50 if "longrope" in family else COUNT
    same = {name: options[name] for name in ("dtype", "quantize", "cache_dtype") if name in options}
    with running_group(tiny(family), speculate="off", **same) as group:
        expected = run(group, count=count)
    assert not group.drafted
    with running_group(tiny(family), prepare=lambda rank: draft_freely(rank, Guesser(expected)), **options) as group:
        assert run(group, count=count) == expected
    assert group.drafted > group.accepted > 15
    assert bool(group.load.preemptions) == ("cache_tokens" in options) and group.load.pages_in_use == 0


def test_a_look_up_drafts_what_repeats_and_a_grammar_what_it_forces(tiny):
    looping = ([7, 8, 9], {"bias_ids": [7], "bias_values": [99.0]}, 1)
    with running_group(tiny("llama"), speculate="off") as group:
        expected = run(group, [looping, REQUESTS[-1]], 40)
    with running_group(tiny("llama"), tp=2) as group:
        assert run(group, [looping], 40) == expected[:1] and group.accepted > 25
        group.accepted = 0
        assert run(group, REQUESTS[-1:], 40) == expected[1:] and group.accepted > 20
    assert group.ready[0].drafter == "lookup"


@pytest.mark.parametrize(("family", "tp"), [("llama", 1), ("gemma2", 2), ("qwen3_5_text", 3)])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, family, tp):
    requests, options = [(random_ids(40, 1), {}, 1), (random_ids(9, 2), SAMPLED, 2)], {"dtype": "float32"}
    with running_group(tiny(family), speculate="off", **options) as group:
        expected = run(group, requests)
    options |= {"tp": tp, "max_batch_tokens": 24, "draft_model": tiny(family)}
    with running_group(tiny(family), prepare=draft_freely, **options) as group:
        for rank in group.ranks:
            rank.scheduler._limits = replace(rank.scheduler._limits, speculation=Speculation(0.0, True, max_drafts=2))
        assert run(group, requests) == expected
        next_turn = requests[0][0] + expected[0][0] + [1, 2]
        run(group, [(next_turn, {}, 1)])
    assert group.accepted >= 0.95 * group.drafted > 30
    assert group.ready[0].drafter == "draft_model"


def test_a_poor_draft_model_is_soon_left_alone_and_changes_no_bit(tiny, tmp_path):
    """It has one head, so it runs whole on each rank."""
    draft = models.save(models.make_model("llama", num_attention_heads=1, num_key_value_heads=1), tmp_path)
    requests = [(random_ids(9, 2), {"temperature": 1.0, "seed": 1}, 1)]
    with running_group(tiny("qwen2"), speculate="off", dtype="bfloat16") as group:
        expected, busy = run(group, requests, 150), run(group)
    with running_group(tiny("qwen2"), tp=2, draft_model=draft, dtype="bfloat16") as group:
        assert run(group, requests, 150) == expected
        assert 0 < group.drafted < 30
        assert run(group) == busy


def test_a_busy_step_has_no_drafts(tiny):
    with running_group(tiny("llama"), dtype="bfloat16") as group:
        group.finish(group.admit([7] * 20, 12, n=64, bias_ids=[7], bias_values=[99.0]))
    assert group.drafted <= 7


def mtp_logits(folder, longer, tensors, token_ids):
    """Equations 21 to 23 of the DeepSeek-V3 report, with transformers' decoder layer as the block."""
    main, (embedding_norm, hidden_norm, final_norm, projection) = models.reference(folder), tensors

    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, (60,), weight, main.config.rms_norm_eps)

    ids = torch.tensor([token_ids])
    hidden, embedded = main.model(ids[:, :-1]).last_hidden_state, main.model.embed_tokens(ids[:, 1:])
    x = torch.cat([norm(embedded, embedding_norm), norm(hidden, hidden_norm)], 2) @ projection.T
    positions, mask = torch.arange(x.shape[1])[None], torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    x = longer.model.layers[3](x, position_embeddings=main.model.rotary_emb(x, positions), attention_mask=mask)
    return main.lm_head(norm(x, final_norm))[0]


@pytest.mark.parametrize(
    ("family", "tp"), [("deepseek_v3", 2), ("glm4_moe", 1), ("qwen3_next", 3), ("qwen3_5_text", 1)]
)
def test_an_mtp_layer_has_the_logits_of_its_formulas_and_changes_no_bit(tmp_path, family, tp):
    (longer, tensors), folder, seen = add_mtp_layer(tmp_path, family), str(tmp_path), {}

    def record(rank):
        draft_freely(rank)
        sampler = rank._model_drafter.runner._sampler
        sample = sampler.sample

        def recording(rows, batch):
            (segment, _, _), track = rows[0], rank._model_drafter._cache.find(0)
            if rank.shard.placement.rank == 0 and not segment.sequence_id and segment.start < track.length:
                seen[segment.start + len(segment.token_ids) - 1] = sampler._buffers.logits[0].clone()
            return sample(rows, batch)

        sampler.sample = recording

    first, options = [(random_ids(70, 1), {}, 1)], {"dtype": "float32", "max_batch_tokens": 32}
    with running_group(folder, speculate="off", **options) as group:
        expected = run(group, first), run(group)
    with running_group(folder, tp=tp, prepare=record, **options) as group:
        assert (run(group, first), run(group)) == expected
    assert group.ready[0].drafter == "mtp" and group.drafted > 30 and len(seen) > 5
    logits = mtp_logits(folder, longer, tensors, first[0][0] + expected[0][0][0])
    torch.testing.assert_close(torch.stack([*seen.values()]), logits[[*seen]], atol=1e-4, rtol=0)


def test_mtp_is_refused_for_a_checkpoint_without_it(tiny):
    with pytest.raises(EngineError, match="this one has none"), running_group(tiny("glm4_moe"), speculate="mtp"):
        pass


def test_a_limit_on_reasoning_and_processed_logprobs_see_the_drafts(tiny):
    rule = SAMPLED | {"processes_logprobs": True, "reasoning_close": r"\(\)\*", "reasoning_close_ids": [7, 8, 9]}
    requests = [(REPEATING, rule | {"reasoning_limit": limit}, 1) for limit in (2, 5, 11)]
    with running_group(tiny("llama"), speculate="off") as group:
        expected = run(group, requests)
    with running_group(tiny("llama"), prepare=lambda rank: draft_freely(rank, Guesser(expected))) as group:
        assert run(group, requests) == expected
    assert expected[1][0][5:8] == [7, 8, 9] and group.accepted > 15


def test_ranks_that_prefer_unlike_pages_give_a_draft_model_the_same(tiny, monkeypatch):
    load_weights = Shard.load_weights

    def load_with_own_size(shard, splits_rows):
        shard.backend.kernels.page_size = 16 << shard.placement.rank
        load_weights(shard, splits_rows)

    monkeypatch.setattr(Shard, "load_weights", load_with_own_size)
    with running_group(tiny("llama"), tp=2, draft_model=tiny("llama")) as group:
        assert [rank._model_drafter._cache.shape.page_size for rank in group.ranks] == [32, 32]


@pytest.mark.parametrize(("salt", "length"), [("mine", 20), ("theirs", 0)])
def test_a_draft_models_pages_are_taken_over_only_with_the_same_cache_salt(salt, length):
    cache = DraftCache(CacheShape(4, (None,), 32))
    cache.open(0, History(range(20), 20, "mine")).length = 20
    cache.begin_step()
    cache.begin_step()
    cache.inherit(track := cache.open(1, History(range(30), 30, salt)))
    assert track.length == length


@pytest.mark.parametrize(("size", "limit", "drafted"), [(258, 60, "x|zz|y"), (257, 60, "x"), (258, -1, "")])
def test_a_grammar_drafts_only_the_models_ids_and_only_while_it_is_quick(monkeypatch, size, limit, drafted):
    monkeypatch.setattr(grammars_module, "_BUILDING_SECONDS", limit)
    tokenizer = models.byte_tokenizer()
    tokenizer.add_tokens(["zz"])
    grammars = Grammars(Vocabulary(tokenizer.backend_tokenizer.to_str(), size, (models.EOS,)))
    rule, history = SamplingRule(grammar='start: "xzzy" /[0-9]/'), History([0], 1)
    segment = Segment(0, 0, array("i"), [], rule, range(0), True, history, RequestTag(), draft_room=7)
    grammars.allowed(segment)
    assert grammars.improve_drafts(segment, [])
    assert "|".join(tokenizer.convert_ids_to_tokens(grammars.improve_drafts(segment, []))) == drafted


def test_a_sequence_that_is_admitted_again_still_gets_drafts(tiny):
    with running_group(tiny("llama"), draft_model=tiny("llama"), dtype="float32", prepare=draft_freely) as group:
        (first,) = group.generate([REPEATING], 3)
        group.next_id = group.accepted = 0
        group.generate([REPEATING + first.tokens], COUNT)
    assert group.accepted > COUNT // 2
