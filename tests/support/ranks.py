"""A real group of ranks on threads instead of Ray actors, which makes a matrix of models and sizes quick."""

import os
import pickle
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch

from shardstep.cluster.api.options import Options
from shardstep.cluster.models.resolve import resolve_model
from shardstep.cluster.replicas.channel import Channel
from shardstep.cluster.startup import group_config
from shardstep.engine.core.messages import Admit, Load
from shardstep.engine.core.rule import SamplingRule
from shardstep.worker.config import RankPlacement
from shardstep.worker.rendezvous import Listeners
from shardstep.worker.session import Session
from shardstep.worker.shard import Shard
from shardstep.worker.wire import Stop
from support import rank_process
from support.models import reference_logits


def make_config(model, on_gpu=False, **options):
    options = Options(**{"cache_tokens": 2048, **options})
    resolved = resolve_model(model, options)
    resolved.files.fetch_weights()
    return replace(group_config(resolved, options, on_gpu), collective_timeout=180)


def make_placements(tp, on_one_node=True, gpus=None, cores=1):
    # One core each: the native thread pool belongs to the process, and here the ranks share one.
    return [
        RankPlacement(
            rank, "127.0.0.1", tuple(range(tp)) if on_one_node else (rank,), cores, gpus[rank] if gpus else None
        )
        for rank in range(tp)
    ]


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    logits: dict = field(default_factory=dict)
    """By the position that they were computed at."""
    cached: int = 0
    finish_reason: str | None = None


class Driver:
    """Sends prompts down a channel, and collects what comes back."""

    def __init__(self, rendezvous):
        self.channel = Channel(rendezvous)
        self.reports = self.channel.reports()
        self.outcomes = defaultdict(Outcome)
        self.load = Load()
        self.next_id = self.drafted = self.accepted = 0
        self.runs = []

    def admit(self, prompt, count, n=1, **rule):
        rule = SamplingRule(**{"num_alternatives": 0, **rule})
        # Made before the ranks can look them up, since a rank's thread records logits in them.
        outcomes = {sequence_id: Outcome() for sequence_id in range(self.next_id, self.next_id + n)}
        self.outcomes.update(outcomes)
        self.channel.send(Admit(self.next_id, prompt, len(prompt), len(prompt) + count, rule, n))
        self.next_id += n
        return list(outcomes.values())

    def read(self):
        report = next(self.reports, None)
        assert report, [run.result() for run in self.runs]
        self.load = report.load
        for _, drafted, accepted in report.drafted:
            self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
        for sequence_id, cached in report.started:
            self.outcomes[sequence_id].cached = cached
        for sequence_id, sample in report.scored:
            self.outcomes[sequence_id].scores.append(sample.logprob)
        for sequence_id, sample, finish_reason in report.outputs:
            outcome = self.outcomes[sequence_id]
            outcome.tokens.append(sample.token_id)
            outcome.logprobs.append(sample.logprob)
            outcome.finish_reason = finish_reason

    def finish(self, outcomes):
        while not all(outcome.finish_reason for outcome in outcomes):
            self.read()
        return outcomes

    def generate(self, prompts, count, **rule):
        return self.finish([outcome for prompt in prompts for outcome in self.admit(prompt, count, **rule)])


@contextmanager
def running_group(model, on_one_node=True, prepare=lambda rank: None, on_gpu=False, capture=None, cores=1, **options):
    """Yields a `Driver`. `prepare` sees each rank's loaded session. `capture` stands in for CUDA graphs."""
    config = make_config(model, on_gpu, **options)
    placements = make_placements(config.tp, on_one_node, [0] * config.tp * on_gpu, cores)
    listeners = Listeners(placements[0].host)

    class TestSession(Session):
        def _choose_capture(self):
            return (lambda: capture) if capture else super()._choose_capture()

    def load(placement):
        return TestSession(Shard(config, placement), listeners.rendezvous, listeners if placement.rank == 0 else None)

    with ThreadPoolExecutor(config.tp) as threads:
        ranks = list(threads.map(load, placements))
        ready = list(threads.map(lambda rank: rank.warm_up(rank.shape), ranks))
        driver = Driver(listeners.rendezvous)
        driver.ranks, driver.ready = ranks, ready
        for rank in ranks:
            _record_logits(rank, driver.outcomes)
            prepare(rank)
        driver.runs = [threads.submit(rank.run) for rank in ranks]
        try:
            yield driver
        finally:
            driver.channel.send(Stop.ABORT)
            driver.channel.close()


@contextmanager
def group_of_processes(model, environments, gpus=None, free_bytes=None, **options):
    """Yields a `Driver`. Afterwards its `endings` have what each rank planned, and which heavy modules it imported."""
    config = make_config(model, gpus is not None, **options)
    with ExitStack() as stack:
        processes, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        for environment in environments:
            environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
            process = subprocess.Popen([sys.executable, "-P", rank_process.__file__], env=environment, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        placements = make_placements(config.tp, gpus=gpus)
        starts = [(config, placement, free_bytes and free_bytes[placement.rank]) for placement in placements]
        rendezvous = _tell_all(processes, starts)[0]
        ready = _tell_all(processes, [rendezvous] * config.tp)
        driver = Driver(rendezvous)
        driver.ready = ready
        yield driver
        driver.channel.send(Stop.DRAIN)
        driver.channel.close()
        driver.endings = [pickle.load(process.stdout) for process in processes]


def assert_matches_reference(model, prompts, outcomes):
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        expected = reference_logits(model, prompt + outcome.tokens[:-1])[len(prompt) - 1 :]
        assert outcome.tokens == expected.argmax(1).tolist()
        found = torch.stack([logits for _, logits in sorted(outcome.logits.items())])
        torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)


def _tell_all(processes, values):
    for process, value in zip(processes, values, strict=True):
        pickle.dump(value, process.stdin)
        process.stdin.flush()
    return [pickle.load(process.stdout) for process in processes]


def _record_logits(session, outcomes):
    """Each rank fills in its part of the vocabulary, before the collective that ends the step."""
    sampler, split = session.runner._sampler, session._model.vocabulary
    sample, own = sampler.sample, split[session.shard.placement.rank]

    def recording(logits_rows, logits_batch):
        for row, (segment, _, given_id) in enumerate(logits_rows):
            if given_id is None:
                position = segment.start + len(segment.token_ids) - 1
                logits = outcomes[segment.sequence_id].logits.setdefault(position, torch.empty(split[-1].stop))
                whole = sampler._buffers.logits[row, own.start : own.stop]
                logits[own.start : own.stop] = sampler.own_logits[row] if sampler._candidates else whole
        return sample(logits_rows, logits_batch)

    sampler.sample = recording
