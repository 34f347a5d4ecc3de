"""A seeded simulator of a small request that arrives while others take all of some resource."""

import random
from collections import Counter

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit, Sample
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.core.scheduler import Scheduler

MAX_WAIT_STEPS = 3
_SMALL_ID, _SMALL_TOKENS = 10**6, 8


class Stepper:
    """A scheduler with no model behind it. Every sequence gets tokens of its own, so that no pages merge."""

    def __init__(self, limits, shape, overlaps=False):
        self.scheduler, self.overlaps, self.uncommitted = Scheduler(limits, shape), overlaps, None

    def step(self, *commands):
        """Returns the ids that gained a token."""
        for command in commands:
            self.scheduler.apply(command)
        done = self.plan = self.scheduler.plan()
        if self.overlaps:
            done, self.uncommitted = self.uncommitted, done
        if done is None:
            return []
        samples = [Sample(segment.sequence_id) for segment in done.segments if segment.samples]
        return [output.sequence_id for output in self.scheduler.commit(done, samples).outputs]


def admit(first_id, prompt_length, new, num_choices=1, **options):
    prompt = [first_id] * prompt_length
    return Admit(first_id, prompt, prompt_length, prompt_length + new, SamplingRule(), num_choices, **options)


def simulate_fairness(seed):
    try:
        return _simulate(random.Random(seed))
    except Exception as error:
        raise AssertionError(f"simulate_fairness({seed}) failed: {error!r}") from error


def _simulate(rng):
    windows = rng.choice([(None,), (None, 12)])
    shape = CacheShape(4, windows, rng.choice([120, 10_000]) * len(windows), rng.choice([0, 500]))
    limits = Limits(rng.choice([16, 64]), rng.choice([8, 32]), rng.random() < 0.8, "fifo", rng.choice([0, 0.02]))
    stepper = Stepper(limits, shape, overlaps=rng.random() < 0.5)
    kind = rng.choice(["choices", "requests", "prompt"])
    hogs = {
        "choices": [admit(1000 * i, rng.randint(1, 12), 90, 64) for i in range(rng.choice([1, 3, 12]))],
        "requests": [admit(i, rng.randint(1, 60), 90) for i in range(80)],
        "prompt": [admit(0, min(shape.max_length(1500) // 2, 700), 20)],
    }[kind]
    # Within one key, single requests are first come, first served.
    is_other_key = kind == "requests" or rng.random() < 0.5
    priority = rng.choice([-9, 0, 9])
    stepper.step(*hogs)
    for _ in range(rng.randrange(3 if kind == "prompt" else 80)):
        stepper.step()
    if rng.random() < 0.3:  # A prompt that needs most of the cache waits ahead of it.
        stepper.step(admit(_SMALL_ID - 1, shape.max_length(30_000) * 9 // 10, 2, owner=rng.choice(["", "third"])))
    preemptions = stepper.scheduler.load.preemptions
    commands = [admit(_SMALL_ID, 5, _SMALL_TOKENS, priority=priority, owner="other" if is_other_key else "")]
    waited = 0
    while _SMALL_ID not in stepper.step(*commands):
        commands, waited = [], waited + 1
        assert waited <= MAX_WAIT_STEPS, "it was kept waiting"
    has_displaced = stepper.scheduler.load.preemptions > preemptions
    for _ in range(_SMALL_TOKENS - 1):
        assert _SMALL_ID in stepper.step(), "it missed a step"
    return Counter({kind: 1, "displaced": has_displaced})
