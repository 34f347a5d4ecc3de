from collections import Counter

from shardstep.engine.core.adapter_turns import TURN_STEPS
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit
from shardstep.engine.core.rule import SamplingRule
from support.simulator import FakeRank


def test_more_adapters_than_slots_get_equal_turns_and_requests_without_one_never_wait():
    rank, served = FakeRank(Limits(64, 16, max_adapters=2), CacheShape(16, (1,), 64)), Counter()
    commands = [Admit(number, [1], 1, 10_000, SamplingRule(adapter_number=number)) for number in range(6)]
    for _ in range(5 * TURN_STEPS):
        served.update(output.sequence_id for output in rank.step(commands).outputs)
        commands = []
    assert served == {0: 5 * TURN_STEPS} | dict.fromkeys(range(1, 6), 2 * TURN_STEPS)
