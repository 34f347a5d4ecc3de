"""Where a model with recurrent layers gets its prefix hits."""

import pytest

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit, Cancel
from shardstep.engine.core.rule import SamplingRule
from support.simulator import FakeRank


class Conversations:
    def __init__(self, num_states=16):
        self.rank, self.count = FakeRank(Limits(64, 8), CacheShape(16, (None,), 400, num_states=num_states)), 0

    def ask(self, prompt, count=1, **fields):
        """Returns how many tokens were cached, and the output."""
        self.count += 1
        reports = [
            self.rank.step([Admit(self.count, prompt, len(prompt), len(prompt) + count, SamplingRule(), **fields)])
        ]
        while not self.rank.scheduler.is_idle:
            reports.append(self.rank.step())
        return reports[0].started[0].num_cached_tokens, [out.sample.token_id for r in reports for out in r.outputs]


def text(length, seed):
    return [seed * 10_000 + index for index in range(length)]


def test_the_next_turn_starts_from_the_last_page_of_the_answer():
    chat = Conversations()
    _, answer = chat.ask(text(50, 1), 100)
    assert chat.ask(text(50, 1) + answer + text(9, 2))[0] == 144


@pytest.mark.parametrize("length", range(48, 66))
def test_a_turn_whose_template_rewrites_the_end_of_the_last_prompt_still_hits(length):
    chat = Conversations()
    chat.ask(text(length, 1), 200)
    assert chat.ask(text(length - 5, 1) + text(30, 2))[0] >= length - 24


def test_the_third_request_with_a_shared_start_hits_all_of_it():
    chat = Conversations()
    assert [chat.ask(text(100, 1) + text(60, seed))[0] for seed in (2, 3, 4)] == [0, 0, 96]


def test_a_second_question_about_a_long_text_recomputes_little_of_it():
    chat = Conversations()
    chat.ask(text(2000, 1) + text(60, 2))
    assert chat.ask(text(2000, 1) + text(60, 3))[0] > 1750


@pytest.mark.parametrize("holds_pages", [False, True])
def test_a_hold_keeps_a_state_that_other_requests_would_push_out(holds_pages):
    chat = Conversations(num_states=8)
    _, answer = chat.ask(text(50, 1), 20, holds_pages=holds_pages)
    for seed in range(2, 12):
        chat.ask(text(40, seed))
    assert chat.ask(text(50, 1) + answer)[0] == (64 if holds_pages else 0)
    chat.rank.step([Cancel(1)])
    assert chat.rank.scheduler._states.pool.num_in_use == 0


def test_a_long_answer_pushes_out_no_other_conversations_state():
    chat = Conversations(num_states=8)
    chat.ask(text(50, 1))
    chat.ask(text(20, 2), 600)
    assert chat.ask(text(60, 1))[0] == 48


def test_prompts_that_come_and_go_during_a_long_answer_leave_the_state_for_its_next_turn():
    chat = Conversations()
    chat.rank.step([Admit(0, text(60, 0), 60, 260, SamplingRule())])
    seed = 100
    while not chat.rank.scheduler.is_idle:
        seed += 1
        chat.rank.step([Admit(seed, text(40, seed), 40, 41, SamplingRule())])
        for _ in range(3):
            chat.rank.step()
    assert chat.ask(text(56, 0) + text(30, 1))[0] == 48
