"""One open request: its text so far, its usage and its ending."""

from collections.abc import Callable

from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.handle import Feed
from shardstep.cluster.api.results import Error, FinishReason, Summary, Timings, Usage
from shardstep.cluster.requests.meter import Meter
from shardstep.cluster.text.detokenizer import Detokenizer
from shardstep.cluster.text.stops import StopFinder
from shardstep.engine.core.messages import Admit, Output, Sample

STRIKES_FOR_TRIAL = 2

Key = tuple[str, str]
"""A request's owner and its id."""


class Entry:
    def __init__(
        self,
        request: Request,
        command: Admit,
        feed: Feed,
        decode: Callable[[list[int]], str],
        meter: Meter,
        submitted: float,
    ) -> None:
        self.request = request
        self.key: Key = request.owner, request.request_id
        self.command = command
        self.hold = request.hold
        self.feed = feed
        self.sequence_ids = range(command.sequence_id, command.sequence_id + command.num_choices)
        self.scores: list[Sample] = []
        self.is_running = False
        """Whether the present group has begun on it."""
        self.strikes = 0
        """How many groups have failed under it since its last token."""
        self._meter = meter
        self._submitted = submitted
        self._last_tokens: dict[int, float] = {}
        self._detokenizers = [Detokenizer(decode, command.token_ids) for _ in self.sequence_ids]
        self._stops = [StopFinder(request.sampling.stop or ()) for _ in self.sequence_ids]
        self._num_open = command.num_choices
        self._num_cached = 0
        self._queued: float | None = None
        self._first_token: float | None = None

    @property
    def open_ids(self) -> list[int]:
        return [self.sequence_ids[index] for index, log in enumerate(self.feed.logs) if not log.finish_reason]

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= STRIKES_FOR_TRIAL

    def renumber(self, first_id: int) -> None:
        self.command = self.command._replace(sequence_id=first_id)
        self.sequence_ids = range(first_id, first_id + self.command.num_choices)

    def tokens_left(self, sequence_id: int) -> int:
        return self.command.max_length - self.command.num_prompt_tokens - len(self._output_of(sequence_id))

    def start(self, num_cached: int, now: float) -> None:
        self.is_running = True
        if self._queued is None:
            self._num_cached, self._queued = num_cached, now - self._submitted
            self._meter.note_start(self._queued, self.command.num_prompt_tokens, num_cached)

    def resume(self) -> list[Admit]:
        """The commands with which a new group carries on. The state of the text stays here, so it needs no replay."""
        command = self.command
        if not self.scores or len(self.scores) < command.num_prompt_tokens - 1:
            self.scores.clear()
        else:
            command = command._replace(rule=command.rule._replace(num_prompt_alternatives=-1))
        if self._first_token is None:
            return [command]
        return [
            command._replace(
                sequence_id=sequence_id,
                token_ids=[*command.token_ids, *self._output_of(sequence_id)],
                rule=command.rule._replace(choice=self.sequence_ids.index(sequence_id), num_prompt_alternatives=-1),
                num_choices=1,
            )
            for sequence_id in self.open_ids
        ]

    def add(self, output: Output, now: float) -> FinishReason | None:
        """Take a token, and say why its choice has ended, if it has. With the last choice, the request ends."""
        index, sample, elapsed = output.sequence_id - self.sequence_ids.start, output.sample, now - self._submitted
        sampling, reason = self.request.sampling, output.finish_reason
        self.strikes = 0
        if self._first_token is None:
            self._first_token = elapsed
            self._meter.note_first_token(elapsed)
        self._meter.note_token(now - self._last_tokens[index] if index in self._last_tokens else None)
        self._last_tokens[index] = now
        text = "" if reason == "stop" else self._detokenizers[index].add(sample.token_id)
        may_stop = len(self.feed.logs[index].token_ids) + 1 >= (sampling.min_tokens or 0)
        text, has_stopped = self._stops[index].add(text, may_stop)
        if has_stopped:
            reason = "stop"
        elif reason:
            text += self._flush(index)
        with self.feed.writing() as logs:
            log = logs[index]
            log.token_ids.append(sample.token_id)
            log.texts.append(text)
            if sample.logprob is not None:
                log.logprobs.append(sample.logprob)
                log.top_logprobs.append(dict(sample.alternatives))
            if sampling.timestamps:
                log.timestamps.append(elapsed)
            log.finish_reason = reason
            self._num_open -= reason is not None
            if reason and not self._num_open:
                self.end(reason, now)
        return reason

    def end(self, reason: FinishReason, now: float, error: Error | None = None) -> None:
        self._meter.note_end(reason, now - self._submitted)
        has_scores = self.request.sampling.prompt_logprobs is not None
        with self.feed.writing() as logs:
            for index, log in enumerate(logs):
                if not log.finish_reason:
                    log.texts.append(self._flush(index))
            summary = Summary(
                usage=Usage(self.command.num_prompt_tokens, self._num_cached, sum(len(log.token_ids) for log in logs)),
                prompt_logprobs=[None, *(score.logprob for score in self.scores)] if has_scores else None,
                prompt_top_logprobs=[None, *(dict(score.alternatives) for score in self.scores)]
                if has_scores
                else None,
                seed=self.command.rule.seed,
                timings=Timings(self._queued, self._first_token, now - self._submitted),
                error=error,
            )
            self.feed.finish(summary, reason)

    def _output_of(self, sequence_id: int) -> list[int]:
        return self.feed.logs[self.sequence_ids.index(sequence_id)].token_ids

    def _flush(self, index: int) -> str:
        return self._stops[index].flush() + self._detokenizers[index].flush()
