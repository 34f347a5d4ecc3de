"""One open request: its text so far, its usage and its ending."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardstep.cluster.api.alternatives import Alternatives
from shardstep.cluster.api.checks import Chat, Request
from shardstep.cluster.api.handle import Feed
from shardstep.cluster.api.results import Error, FinishReason, Summary, Timings, Usage
from shardstep.cluster.requests.meter import Meter
from shardstep.cluster.requests.quota import count_bytes
from shardstep.cluster.text.detokenizer import Detokenizer
from shardstep.cluster.text.stops import StopFinder, Stops
from shardstep.engine.core.messages import Admit, Output, Sample

STRIKES_FOR_TRIAL = 2

Key = tuple[str, str]
"""A request's owner and its id."""


@dataclass(frozen=True)
class Decoding:
    """What it takes to turn a model's tokens into text."""

    decode: Callable[[list[int]], str]
    special_names: Mapping[int, str] = field(default_factory=dict)


@dataclass(slots=True)
class _Choice:
    """One that has had a token."""

    detokenizer: Detokenizer
    stop_finder: StopFinder
    last_token: float | None = None
    num_in_group: int = 0
    """How many tokens the present group has given it. The first comes from a prefill, and the others from decoding."""

    def flush(self) -> str:
        return self.stop_finder.flush() + self.detokenizer.flush()


class OpenRequest:
    """It keeps neither the prompt as it was given nor the `Sampling`: the command holds them in far less memory."""

    def __init__(
        self, request: Request, command: Admit, feed: Feed, decoding: Decoding, meter: Meter, submitted: float
    ) -> None:
        sampling = request.sampling
        self.key: Key = request.owner, request.request_id
        self.command = command
        self.num_bytes = count_bytes(request, command)
        self.hold = request.hold
        self.feed = feed
        self.sequence_ids = range(command.sequence_id, command.sequence_id + command.num_choices)
        self.is_running = False
        """Whether the present group has begun on it."""
        self.strikes = 0
        """How many groups have failed under it since one last decoded for every open choice that has begun.

        A token from a prefill proves too little: each replay gives one, also to a request that then crashes decoding.
        """
        self._prompt_logprobs: list[float | None] = []
        self._prompt_alternatives = Alternatives()
        self._meter = meter
        self._submitted = submitted
        self._decode = decoding.decode
        # A reply is a text of its own, so a tokeniser that marks the start of a word gives it no leading space.
        self._text_before = () if isinstance(request.prompt, Chat) else command.token_ids
        self._stops = Stops(sampling.stop or (), decoding.special_names)
        self._min_tokens, self._has_timestamps = sampling.min_tokens or 0, sampling.timestamps
        self._has_scores = sampling.prompt_logprobs is not None
        self._choices: dict[int, _Choice] = {}
        self._num_open = command.num_choices
        self._num_cached = 0
        self._queued: float | None = None
        self._first_token: float | None = None

    @property
    def open_ids(self) -> list[int]:
        return [self.sequence_ids[index] for index, log in enumerate(self.feed.logs) if not log.finish_reason]

    @property
    def has_started(self) -> bool:
        return self._queued is not None

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= STRIKES_FOR_TRIAL

    def is_decoding(self, sequence_id: int) -> bool:
        """Whether the choice's last token came from decoding."""
        return self._choices[sequence_id - self.sequence_ids.start].num_in_group > 1

    def renumber(self, first_id: int) -> None:
        self.command = self.command._replace(sequence_id=first_id)
        self.sequence_ids = range(first_id, first_id + self.command.num_choices)

    def tokens_left(self, sequence_id: int) -> int:
        output = self.feed.logs[sequence_id - self.sequence_ids.start].token_ids
        return self.command.max_length - self.command.num_prompt_tokens - len(output)

    def start(self, num_cached: int, now: float) -> None:
        self.is_running = True
        if self._queued is None:
            self._num_cached, self._queued = num_cached, now - self._submitted
            self._meter.note_start(self._queued, self.command.num_prompt_tokens, num_cached)

    def resume(self) -> Admit:
        """The command with which a group carries on. The state of the text stays here, so it needs no replay."""
        command = self.command
        for choice in self._choices.values():
            choice.num_in_group = 0
        if self._choices or 0 < len(self._prompt_logprobs) == command.num_prompt_tokens - 1:
            command = command._replace(rule=command.rule._replace(num_prompt_alternatives=-1))
        else:
            self._prompt_logprobs, self._prompt_alternatives = [], Alternatives()
        if not self._choices:
            return command
        logs = enumerate(self.feed.logs)
        return command._replace(resumed=[(index, log.token_ids[:]) for index, log in logs if not log.finish_reason])

    def add_score(self, sample: Sample) -> None:
        """Of the prompt's next token."""
        self._prompt_logprobs.append(sample.logprob)
        self._prompt_alternatives.append(sample.alternatives)

    def add(self, output: Output, now: float) -> FinishReason | None:
        """Take a token, and say why its choice has ended, if it has. With the last choice, the request ends."""
        index, sample, elapsed = output.sequence_id - self.sequence_ids.start, output.sample, now - self._submitted
        reason = output.finish_reason
        if self._first_token is None:
            self._first_token = elapsed
            self._meter.note_first_token(elapsed)
        if (choice := self._choices.get(index)) is None:
            choice = _Choice(Detokenizer(self._decode, self._text_before), StopFinder(self._stops))
            self._choices[index] = choice
        self._meter.note_token(None if choice.last_token is None else now - choice.last_token)
        choice.last_token = now
        choice.num_in_group += 1
        text = "" if reason == "stop" else choice.detokenizer.add(sample.token_id)
        may_stop = len(self.feed.logs[index].token_ids) + 1 >= self._min_tokens
        text, has_stopped = choice.stop_finder.add(sample.token_id, text, may_stop)
        if has_stopped:
            reason = "stop"
        elif reason:
            text += choice.flush()
        with self.feed.writing() as logs:
            log = logs[index]
            log.token_ids.append(sample.token_id)
            log.texts.append(text)
            if sample.logprob is not None:
                log.logprobs.append(sample.logprob)
                log.top_logprobs.append(sample.alternatives)
            if self._has_timestamps:
                log.timestamps.append(elapsed)
            log.finish_reason = reason
            self._num_open -= reason is not None
            if reason and not self._num_open:
                self.end(reason, now)
        if self.strikes and (reason or choice.num_in_group == 2):
            decoded = {place for place, each in self._choices.items() if each.num_in_group > 1}
            if decoded and all(place in decoded or logs[place].finish_reason for place in self._choices):
                self.strikes = 0
        return reason

    def end(self, reason: FinishReason, now: float, error: Error | None = None) -> None:
        self._meter.note_end(reason, now - self._submitted)
        with self.feed.writing() as logs:
            for index, choice in self._choices.items():
                if not logs[index].finish_reason:
                    logs[index].texts.append(choice.flush())
            summary = Summary(
                usage=Usage(self.command.num_prompt_tokens, self._num_cached, sum(len(log.token_ids) for log in logs)),
                prompt_logprobs=[None, *self._prompt_logprobs] if self._has_scores else None,
                seed=self.command.rule.seed,
                timings=Timings(self._queued, self._first_token, now - self._submitted),
                error=error,
            )
            self.feed.finish(summary, reason, self._prompt_alternatives if self._has_scores else None)
