"""Random scenarios. A failure names its seed, and `simulate(seed)` replays it."""

from collections import Counter

import pytest

from shardstep.engine.core.history import History
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.pages import PagePool
from shardstep.engine.core.states import States
from shardstep.engine.core.tables import PageTables
from support.simulator import simulate

SEEDS = range(400)


def test_random_scenarios_give_the_outputs_of_solo_runs():
    reached = sum(map(simulate, SEEDS), Counter())
    assert min(reached[path] for path in ("hits", "preemptions", "swaps", "copies", "fed_forward", "put_off")) > 100
    assert min(reached[path] for path in ("state_hits", "state_swaps", "accepted", "rejected")) > 50


def fork_without_copying(original):
    return lambda self, parent, child: original(self, parent, child) and []


def hash_without_the_prefix(_):
    return lambda self, index, size: self.token_ids[index * size : (index + 1) * size].tobytes()


def reach_one_page_short(original):
    return lambda self, window, pages: original(self, window and max(window - self.page_size, 1), pages)


def release_all_but_one(original):
    return lambda self, pages: original(self, pages[:-1] if len(pages) == 3 else pages)


def publish_a_page_that_is_written_again(original):
    def grow(self, sequence):
        runs_on_host, sequence.runs_on_host = sequence.runs_on_host, False
        original(self, sequence)
        sequence.runs_on_host = runs_on_host

    return grow


def overwrite_a_shared_state(_):
    return lambda self, page: True


def compute_a_last_token_with_the_others(_):
    return lambda self, sequence: sequence.num_to_compute


@pytest.mark.parametrize(
    ("owner", "method", "plant"),
    [
        (PageTables, "fork", fork_without_copying),
        (History, "prefix_hash", hash_without_the_prefix),
        (CacheShape, "reach", reach_one_page_short),
        (PagePool, "release", release_all_but_one),
        (PageTables, "grow", publish_a_page_that_is_written_again),
        (PagePool, "is_private", overwrite_a_shared_state),
        (States, "limit_tokens", compute_a_last_token_with_the_others),
        (PageTables, "roll_back", lambda _: lambda self, sequence: None),
        (History, "rename", lambda _: lambda self, mark: None),
    ],
)
def test_the_simulator_catches_a_planted_bug_and_names_the_seed(monkeypatch, owner, method, plant):
    monkeypatch.setattr(owner, method, plant(getattr(owner, method)))
    with pytest.raises(AssertionError, match=r"simulate\(\d+\) failed"):
        for seed in SEEDS:
            simulate(seed)
