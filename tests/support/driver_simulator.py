"""A seeded simulator of the driver's bookkeeping, over the fake ranks, which die at random or of poisoned requests.

Commands and reports are delayed, and those under way are lost with the group.
"""

import random
from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace

from shardstep import Overloaded, Sampling
from shardstep.cluster.api.checks import check_request
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.requests.quota import Quota
from shardstep.cluster.requests.restarts import Blame, Restarts
from shardstep.cluster.text.detokenizer import Detokenizer
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit, Report
from shardstep.engine.core.rule import SamplingRule
from support.simulator import VOCABULARY, FakeRank, solo


def decode(token_ids):
    return "".join("abcdefg"[token_id] for token_id in token_ids)


def fake_tokenizer(decode):
    return SimpleNamespace(detokenizer=lambda prompt, _: Detokenizer(decode, prompt), special_names={})


TOKENIZER = fake_tokenizer(decode)
TOKENIZER_STEPS = "every token but the first of a group"


class Crash(Exception):
    pass


class FakeGroup:
    """`poisons` maps the seed of a request to the position at which it crashes a step, or to `TOKENIZER_STEPS`."""

    def __init__(self, limits, shape, overlaps, poisons):
        self.rank, self.commands, self.reports = FakeRank(limits, shape, overlaps), deque(), deque()
        self.decodable = set()
        execute, scheduler = self.rank.runner.execute, self.rank.scheduler

        def risky_execute(plan):
            self.reports.append(Report(scheduler.take_started(), [], [], scheduler.load))
            for segment in plan.segments:
                poison = poisons.get(segment.rule.seed)
                if poison in range(segment.start, segment.start + len(segment.token_ids)):
                    raise Crash
                if poison == TOKENIZER_STEPS and (segment.sequence_id, segment.start) in self.decodable:
                    raise Crash
                if segment.samples:
                    self.decodable.add((segment.sequence_id, segment.start + len(segment.token_ids)))
            return execute(plan)

        self.rank.runner.execute = risky_execute

    def step(self, num_commands):
        commands = [self.commands.popleft() for _ in range(min(num_commands, len(self.commands)))]
        if report := self.rank.step(commands):
            self.reports.append(report)


def simulate_driver(seed):
    """Run one random scenario and check it. Returns counts of what happened."""
    try:
        return _Scenario(random.Random(seed)).run()
    except Exception as error:
        raise AssertionError(f"simulate_driver({seed}) failed: {error!r}") from error


class _Replica:
    def __init__(self, index):
        self.index, self.group, self.restarts, self.is_gone = index, None, Restarts(9), False

    def send(self, command):
        if self.group:
            self.group.commands.append(command)


class _Scenario:
    def __init__(self, rng):
        self.rng, self.reached, self.now = rng, Counter(), 0
        self.windows = rng.choice([(None,), (None, 3)])
        shape = CacheShape(
            rng.choice([1, 4]), self.windows, rng.randint(27, 40) * len(self.windows), rng.choice([0, 50])
        )
        limits = Limits(rng.choice([3, 8, 64]), rng.randint(1, 6), rng.random() < 0.8)
        self.poisons, self.requests, self.cancelled = {}, [], set()
        overlaps = rng.random() < 0.5
        self.make_group = lambda: FakeGroup(limits, shape, overlaps, self.poisons)
        self.replicas = [_Replica(index) for index in range(rng.choice([1, 1, 2, 3]))]
        self.kills_in_a_row = 0
        self.owners, self.max_queue = rng.choice([[""], ["a", "b"]]), rng.choice([2, 1000])
        self.dispatcher = Dispatcher(
            [replica.send for replica in self.replicas], TOKENIZER, Quota(self.max_queue), lambda: self.now
        )
        self.start(self.replicas[0], None)

    def run(self):
        rng, num_requests = self.rng, self.rng.randint(3, 12)
        for _ in range(50_000):
            if len(self.requests) < num_requests and rng.random() < 0.2:
                self.submit()
            if self.requests and rng.random() < 0.01:
                handle = rng.choice(self.requests)[0]
                self.cancelled |= set() if handle.done() else {handle}
                handle.cancel()
            self.now += 1
            self.dispatcher.expire()
            for replica in self.replicas:
                if not replica.is_gone:
                    self.advance(replica)
            if len(self.requests) == num_requests and self.dispatcher._ledger.is_empty:
                break
        else:
            raise AssertionError("never finished")
        for request in self.requests:
            self.check(*request)
        self.check_no_page_is_left()
        return self.reached

    def submit(self):
        rng, seed = self.rng, len(self.requests) + 1
        prompt = [rng.randrange(VOCABULARY) for _ in range(rng.choice([rng.randint(1, 9)] * 9 + [17]))]
        stop, is_scored = rng.choice([None, ["ab"], ["cdc", "ff"]]), rng.random() < 0.3
        rule = SamplingRule(seed=seed, stop_token_ids=rng.choice([(), (0,)]), num_prompt_alternatives=is_scored - 1)
        hold = rng.choice([None, None, 5.0])
        admit = Admit(0, prompt, len(prompt), len(prompt) + rng.randint(1, 10), rule, rng.choice([1, 3]), 0, bool(hold))
        if rng.random() < 0.1:
            self.poisons[seed] = rng.choice([rng.randrange(len(prompt) - 1, admit.max_length), TOKENIZER_STEPS])
        sampling = Sampling(stop=stop, prompt_logprobs=0 if is_scored else None)
        request = check_request(prompt, sampling, None, 0, rng.choice([None] * 7 + [60]), hold)
        owner = rng.choice(self.owners)
        request, admit = replace(request, owner=owner), admit._replace(owner=owner)
        waiting = Counter(each.key[0] for each in self.dispatcher._ledger._requests.values() if not each.has_started)
        try:
            handle = self.dispatcher.open(request, admit, self.now)
        except Overloaded:
            assert waiting.total() >= self.max_queue, "refused with room in the queue"
            assert waiting[owner] >= self.max_queue / len(self.owners), "refused within its share"
            self.poisons.pop(seed, None)
            self.reached["refused"] += 1
            return
        assert waiting[owner] < self.max_queue and waiting.total() < 2 * self.max_queue, "the queue is over its bound"
        self.requests.append((handle, admit, stop or ()))

    def start(self, replica, probe_length):
        replica.group = self.make_group()
        self.dispatcher.note_serving(replica.index, 64, probe_length)

    def advance(self, replica):
        rng = self.rng
        if replica.group is None:
            if rng.random() < 0.3:
                self.start(replica, rng.choice([2, 7]))
            elif rng.random() < 0.05 and self.kills_in_a_row < 3:  # As it loads.
                self.kills_in_a_row += 1
                self.fail(replica)
            elif replica.index and rng.random() < 0.05:  # Its node is lost, and there is never room again.
                replica.is_gone = True
                self.reached["stranded"] += 1
                self.dispatcher.note_stranded(replica.index)
            return
        # Two kills under a request on trial would make it the cause, so a poisoned batch gets only one.
        if self.kills_in_a_row < (1 if self.poisons else 3) and rng.random() < 0.03:
            self.kills_in_a_row += 1
            self.reached["kills"] += 1
            return self.fail(replica)
        try:
            replica.group.step(rng.choice([0, 1, 99]))
        except Crash:
            self.deliver(replica, len(replica.group.reports))
            return self.fail(replica)
        self.deliver(replica, rng.choice([0, 1, 99]))

    def deliver(self, replica, count):
        for _ in range(min(count, len(replica.group.reports))):
            if self.dispatcher.note_report(replica.index, replica.group.reports.popleft()):
                replica.restarts.note_progress()
                # With several replicas, a token on one does not clear the suspects on another.
                self.kills_in_a_row *= any(request.strikes for request in self.dispatcher._ledger._requests.values())

    def fail(self, replica):
        replica.group = None
        blame = self.dispatcher.note_failure(replica.index, "Crash.")
        self.reached["traced"] += blame is Blame.REQUEST
        assert replica.restarts.wait_after(blame, 0) is not None, "gave up"

    def check(self, handle, admit, stops):
        result = handle.result(timeout=0)
        assert not result.error or admit.rule.seed in self.poisons, "an innocent request failed"
        for choice in result.choices:
            tokens, scores = solo(admit, choice.index, self.windows)
            text = decode(tokens[:-1] if tokens[-1] in admit.rule.stop_token_ids else tokens)
            if matches := [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]:
                tokens, text = tokens[: min(matches)[0]], text[: min(matches)[1]]
            if choice.finish_reason in ("cancelled", "timeout", "error"):
                assert (choice.finish_reason == "cancelled") == (handle in self.cancelled)
                assert choice.token_ids == tokens[: len(choice.token_ids)], "wrong tokens"
            else:
                assert (choice.token_ids, choice.text) == (tokens, text), "wrong output"
                assert result.prompt_logprobs in (None, [None, *scores]), "wrong prompt scores"
                self.reached["whole"] += 1

    def check_no_page_is_left(self):
        self.poisons.clear()
        self.now += 10
        self.dispatcher.expire()
        for replica in self.replicas:
            for _ in range(10 if replica.group else 0):
                replica.group.step(999)
                self.deliver(replica, 999)
        assert self.dispatcher._ledger.load.pages_in_use == 0, "leaked pages"
        assert self.dispatcher._quota._waiting.total == self.dispatcher._quota._bytes.total == 0, "leaked quota"
