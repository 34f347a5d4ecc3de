"""A seeded simulator: several real schedulers in lockstep, each over a fake model that keeps a real paged cache.

The fake model's next token is a hash of all that it reads back through the page tables, so any wrong, stale or shared
page changes the output. What it stores for a token depends on the whole prefix, as real keys and values do. It may also
have a recurrent state, and a short context past which it computes every token differently.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from shardstep.engine.core.limits import CacheShape, Limits, Speculation
from shardstep.engine.core.messages import NO_STATE, NO_TOKEN, Admit, Cancel, Sample
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.core.tables import NO_PAGE

VOCABULARY = 7


def mix(*values):
    return hash(values)  # Of integers, so the same in every process.


def pick(state, rule, position):
    """Half of the tokens are 1, so that drafts are often right."""
    token = mix(state, rule.seed, rule.choice, position) % (2 * VOCABULARY)
    return token if token < VOCABULARY else 1


def solo(admit, choice, windows, is_recurrent=False, short_context=None):
    """A choice's output, and the scores of its prompt, worked out with no pages and no batch."""
    rule, tokens, stored, scores = admit.rule._replace(choice=choice), list(admit.token_ids), [], []
    is_long, recurrent = False, 0
    while len(tokens) < admit.max_length:
        if not is_long and len(tokens) > (short_context or len(tokens)):
            is_long, stored, recurrent = True, [], 0
        position = len(stored)
        seen = [[mix(value, group) for value in stored[first_seen(w, position) :]] for group, w in enumerate(windows)]
        recurrent = mix(recurrent, tokens[position], is_long) if is_recurrent else 0
        stored.append(mix(tokens[position], position, recurrent, is_long, rule.adapter_number, *map(tuple, seen)))
        if position < len(tokens) - 1:
            scores += stored[-1:] if len(tokens) == len(admit.token_ids) else []
            continue
        tokens.append(pick(stored[-1], rule, position + 1))
        if tokens[-1] in rule.stop_token_ids:
            break
    return tokens[len(admit.token_ids) :], scores


def first_seen(window, position):
    return 0 if window is None else max(position - window + 1, 0)


class FakeRunner:
    def __init__(self, shape):
        self.shape = shape
        self.pages, self.swapped, self.last = defaultdict(dict), {}, []
        self.states, self.swapped_states = {}, {}
        self.num_steps = self.num_put_off = 0

    def execute(self, plan):
        self.num_steps += 1
        for source, destination in plan.swaps_out:
            assert destination < self.shape.num_swap_pages
            self.swapped[destination] = dict(self.pages[source])
        for source, destination in plan.swaps_in:
            self.pages[destination] = dict(self.swapped[source])
        self.swap_states(plan)
        samples, written = [], set()
        for index, segment in enumerate(plan.segments):
            if segment.draft_room > len(segment.drafts):
                drafts = [mix(self.num_steps, each) % 2 for each in range(self.num_steps % (segment.draft_room + 1))]
                segment = plan.segments[index] = segment._replace(drafts=drafts)
            use, last = segment.states, segment.start + len(segment.token_ids) - 1
            recurrent = self.states[use.source] if use and use.source != NO_STATE else 0
            for position, token in enumerate([*segment.token_ids, *segment.drafts], segment.start):
                token = self.last[~token].token_id if token < 0 else token
                recurrent = mix(recurrent, token, segment.is_long) if use else 0
                if use and position - segment.start in use.targets:
                    self.states[use.targets[position - segment.start]] = recurrent
                state = self.compute(segment, position, token, recurrent, written)
                if position in segment.scored:
                    samples.append(Sample(segment.history.token_ids[position + 1], state))
                if not segment.samples or position < last:
                    continue
                if segment.rule.runs_on_host and mix(self.num_steps, segment.sequence_id, position) % 3 == 0:
                    samples.append(Sample(NO_TOKEN))  # Rank 0 has put the row off.
                    self.num_put_off += 1
                else:
                    samples.append(Sample(pick(state, segment.rule, position + 1)))
        for source, destination in plan.copies:
            self.pages[destination] = dict(self.pages[source])
        self.last = samples
        return samples

    def swap_states(self, plan):
        for source, destination in plan.state_swaps_out:
            assert destination < self.shape.num_swap_states
            self.swapped_states[destination] = self.states[source]
        for source, destination in plan.state_swaps_in:
            self.states[destination] = self.swapped_states[source]

    def compute(self, segment, position, token, recurrent, written):
        size, seen = self.shape.page_size, []
        for table, window in zip(segment.tables, self.shape.windows, strict=True):
            earlier = range(first_seen(window, position), position)
            seen.append(tuple(self.pages[table[p // size]].get(p % size, 0) for p in earlier))
        state = mix(token, position, recurrent, segment.is_long, segment.rule.adapter_number, *seen)
        for group, table in enumerate(segment.tables):
            page = table[position // size]
            assert 0 <= page < self.shape.num_pages
            assert (page, position % size) not in written, "two tokens of a step write one slot"
            written.add((page, position % size))
            self.pages[page][position % size] = mix(state, group)
        return state


class FakeRank:
    """With `overlaps`, each step is planned before the one before is committed."""

    def __init__(self, limits, shape, overlaps=False):
        self.scheduler, self.runner, self.overlaps = Scheduler(limits, shape), FakeRunner(shape), overlaps
        self.uncommitted = None

    def step(self, commands=()):
        for command in commands:
            self.scheduler.apply(command)
        self.plan = self.scheduler.plan()
        done = (self.plan, self.runner.execute(self.plan))
        if self.overlaps:
            done, self.uncommitted = self.uncommitted, done
        report = self.scheduler.commit(*done) if done else None
        if self.overlaps and self.plan.is_awaited:
            later, self.uncommitted = self.scheduler.commit(*self.uncommitted), None
            lists = ("started", "scored", "outputs", "drafted")
            report = later._replace(**{name: [*getattr(report, name, ()), *getattr(later, name)] for name in lists})
        return report


@dataclass
class Trace:
    tokens: dict = field(default_factory=lambda: defaultdict(list))
    scores: dict = field(default_factory=lambda: defaultdict(list))
    endings: Counter = field(default_factory=Counter)
    reached: Counter = field(default_factory=Counter)


def simulate(seed):
    """Run one random scenario and check it. Returns counts of the paths it reached."""
    try:
        return _simulate(random.Random(seed))
    except Exception as error:
        raise AssertionError(f"simulate({seed}) failed: {error!r}") from error


def _simulate(rng):
    windows = rng.choice([(None,), (None,), (5,), (None, 3), (8, 8, None), (1, 6)])
    shape = CacheShape(rng.choice([1, 2, 4]), windows, rng.randint(6, 14) * len(windows), rng.choice([0, 0, 8, 200]))
    if rng.random() < 0.4:
        shape = replace(shape, num_states=rng.choice([3, 6, 11, 40]), num_swap_states=rng.choice([0, 2, 40]))
    policy, margin = rng.choice(["fifo", "prefill_first"]), rng.choice([0, 0.2])
    limits = Limits(rng.choice([1, 3, 8, 64]), rng.choice([*range(1, 9), 16]), rng.random() < 0.85, policy, margin)
    limits, overlaps = replace(limits, short_context=rng.choice([None, None, None, 4, 9])), rng.random() < 0.5
    if rng.random() < 0.5:
        limits = replace(limits, speculation=Speculation(0.01, rng.random() < 0.7, rng.choice([1, 3, 7])))
    limits = replace(limits, max_adapters=rng.choice([1, 2]))
    ranks = [FakeRank(limits, shape, overlaps) for _ in range(2)]
    admits, script = _random_script(rng, shape.max_length(40))
    trace, cancelled, stalled = Trace(), set(), 0
    for step in range(20_000):
        commands = script.pop(step, [])
        cancelled |= {c.sequence_id for c in commands if isinstance(c, Cancel) and not trace.endings[c.sequence_id]}
        reports = [rank.step(commands) for rank in ranks]
        assert reports[0] == reports[1]
        assert ranks[0].scheduler.digest == ranks[1].scheduler.digest
        _check_plan(ranks[0].plan, limits, shape)
        _record(trace, ranks[0].plan, reports[0], cancelled)
        stalled = 0 if ranks[0].plan.segments or ranks[0].scheduler.is_idle else stalled + 1
        # The only adapter that has a turn may have given way for lack of pages. The next step passes the turn on.
        assert stalled <= 2 * overlaps + any(admit.rule.adapter_number for admit in admits), "no progress"
        if not script and ranks[0].scheduler.is_idle:
            break
    else:
        raise AssertionError("never finished")
    for admit in admits:
        _check_request(admit, trace, cancelled, windows, shape.num_states > 0, limits.short_context)
    everything = [Cancel(admit.sequence_id + i) for admit in admits for i in range(admit.num_choices)]
    ranks[0].step(everything)
    assert ranks[0].step().load.pages_in_use == 0, "leaked pages"
    assert ranks[0].scheduler._tables.swap_pool.num_in_use == 0, "leaked swap pages"
    states = ranks[0].scheduler._tables.states
    assert not states or states.pool.num_in_use == states.swap_pool.num_in_use == 0, "leaked states"
    trace.reached["state_hits"] = trace.reached["hits"] if states else 0
    return trace.reached + Counter(put_off=ranks[0].runner.num_put_off)


def _random_script(rng, max_length):
    stems = [[rng.randrange(VOCABULARY) for _ in range(max_length)] for _ in range(2)]
    admits, script, next_id = [], defaultdict(list), 0
    owners, num_adapters = rng.choice([[""], ["a", "b", "c"]]), rng.choice([0, 0, 0, 4])
    for _ in range(rng.randint(4, 14)):
        length = rng.randint(1, max_length - 1)
        prompt = rng.choice(stems)[: rng.choice([length, rng.randint(0, length)])]
        prompt += [rng.randrange(VOCABULARY) for _ in range(length - len(prompt))]
        rule = SamplingRule(
            seed=rng.randrange(2),
            adapter_number=rng.randrange(num_adapters + 1),
            stop_token_ids=rng.choice([(), (), (0,)]),
            num_prompt_alternatives=rng.choice([-1, -1, -1, 0]),
            **rng.choice(
                [{}, {}, {}, {}, {"processors": (("needs its last token", ""),)}, {"grammar": "so does this"}]
            ),
        )
        limit, choices = rng.randint(length + 1, max_length), rng.choice([1, 1, 3, 6])
        priority, holds = rng.randint(0, 2), rng.random() < 0.2
        admits.append(Admit(next_id, prompt, length, limit, rule, choices, priority, holds, rng.choice(owners)))
        arrival = rng.choice([0, rng.randrange(40)])
        script[arrival].append(admits[-1])
        for sequence_id in range(next_id, next_id + choices):
            if rng.random() < 0.2:
                script[arrival + rng.randrange(30)].append(Cancel(sequence_id, as_finished=rng.random() < 0.3))
        next_id += choices
    return admits, dict(script)


def _check_plan(plan, limits, shape):
    assert sum(len(segment.token_ids) + segment.draft_room for segment in plan.segments) <= limits.max_batch_tokens
    assert len(plan.segments) <= limits.max_batch_requests
    assert len({segment.rule.adapter_number for segment in plan.segments} - {0}) <= limits.max_adapters
    uses = [segment.states for segment in plan.segments if segment.states]
    targets = [slot for use in uses for slot in use.targets.values()]
    assert len(set(targets)) == len(targets) and all(0 <= slot < shape.num_states for slot in targets)
    assert all(use.source in use.targets.values() or use.source not in targets for use in uses), "a state is raced for"
    for segment in plan.segments:
        assert not shape.num_states or len(segment.token_ids) - 1 in segment.states.targets
        for table, window in zip(segment.tables, shape.windows, strict=True):
            if window is not None:
                bound = shape.pages_for(window) + shape.pages_for(len(segment.token_ids) + segment.draft_room) + 2
                assert sum(page != NO_PAGE for page in table) <= bound, "a window holds too many pages"


def _record(trace, plan, report, cancelled):
    trace.reached.update(swaps=len(plan.swaps_in), copies=len(plan.copies), state_swaps=len(plan.state_swaps_in))
    trace.reached.update(fed_forward=sum(segment.token_ids[-1] < 0 for segment in plan.segments))
    if report is None:
        return
    for _, drafted, accepted in report.drafted:
        trace.reached.update(accepted=accepted, rejected=drafted - accepted)
    trace.reached["preemptions"] = report.load.preemptions
    trace.reached.update(hits=sum(started.num_cached_tokens > 0 for started in report.started))
    for sequence_id, sample in report.scored:
        trace.scores[sequence_id].append(sample.logprob)
    for sequence_id, sample, finish_reason in report.outputs:
        assert sequence_id not in cancelled and not trace.endings[sequence_id], "output after the end"
        trace.tokens[sequence_id].append(sample.token_id)
        trace.endings[sequence_id] += finish_reason is not None


def _check_request(admit, trace, cancelled, *model):
    for choice in range(admit.num_choices):
        sequence_id = admit.sequence_id + choice
        tokens, scores = solo(admit, choice, *model)
        if sequence_id in cancelled:
            assert trace.tokens[sequence_id] == tokens[: len(trace.tokens[sequence_id])], "wrong tokens"
            continue
        assert trace.tokens[sequence_id] == tokens, "wrong tokens"
        assert trace.endings[sequence_id] == 1
        is_scored = choice == 0 and admit.rule.num_prompt_alternatives >= 0
        assert trace.scores[sequence_id] == (scores if is_scored else []), "wrong prompt scores"
