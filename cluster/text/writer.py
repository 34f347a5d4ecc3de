"""Writing one request's result: its text, its logprobs, its usage and its timings."""

from collections.abc import Callable
from functools import partial

from shardstep.cluster.api.buffer import Alternatives, ResultBuffer
from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.meter import Meter
from shardstep.cluster.api.results import Error, FinishReason, Summary, Timings, Usage
from shardstep.cluster.replies.plan import ReplyPlan
from shardstep.cluster.text.choices import ParsedChoice, PlainChoice
from shardstep.cluster.text.stops import StopFinder, Stops
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.engine.core.messages import Admit, Sample


class ResultWriter:
    """The state of the text lives here, on the driver, so it needs no replay when a group of ranks is replaced.

    It keeps neither the prompt as it was given nor the `Sampling`, which can take many times the command's memory.
    """

    def __init__(
        self,
        request: Request,
        command: Admit,
        tokenizer: Tokenizer,
        meter: Meter,
        submitted: float,
        plan: ReplyPlan | None = None,
    ) -> None:
        """Without a `plan`, the whole output is text."""
        sampling = request.sampling
        self.buffer = ResultBuffer(request.request_id, sampling, command.num_choices, command.num_prompt_tokens)
        self._command, self._meter, self._submitted = command, meter, submitted
        skips_special = sampling.skip_special_tokens is not False
        # A chat's reply is a text of its own, so a tokeniser that marks the start of a word gives it no leading space.
        is_new_text = isinstance(request.prompt, Chat) and not request.prompt.continue_last
        self._new_detokenizer = partial(tokenizer.detokenizer, () if is_new_text else command.token_ids, skips_special)
        self._plan, self._hidden_names = plan, tokenizer.special_names if skips_special else {}
        self._stops = Stops(sampling.stop or (), self._hidden_names)
        self._min_tokens, self._has_timestamps = sampling.min_tokens or 0, sampling.timestamps
        self._prompt_logprobs: list[float | None] = [None]  # Nothing predicts the first token.
        self._prompt_alternatives = None if sampling.prompt_logprobs is None else Alternatives()
        self._texts: dict[int, PlainChoice] = {}  # Of the choices that have had a token.
        self._num_cached = self._num_drafted = self._num_accepted = self.weights_version = 0
        self._queued: float | None = None
        self._first_token: float | None = None

    def start(self, num_cached: int, now: float) -> None:
        self._num_cached, self._queued = num_cached, now - self._submitted
        self._meter.note_start(self._queued, self._command.num_prompt_tokens, num_cached)

    def count_drafts(self, num_drafted: int, num_accepted: int) -> None:
        self._num_drafted += num_drafted
        self._num_accepted += num_accepted

    def add_prompt_score(self, sample: Sample) -> None:
        assert self._prompt_alternatives is not None
        self._prompt_logprobs.append(sample.logprob)
        self._prompt_alternatives.append(sample.alternatives)

    def add_token(
        self, choice: int, sample: Sample, reason: FinishReason | None, now: float, on_stop_string: Callable[[], object]
    ) -> None:
        """`on_stop_string` is called before a reader can see that a stop string has ended the choice."""
        log, elapsed = self.buffer.logs[choice], now - self._submitted
        if log.finish_reason:
            return  # The ranks had run on past a stop string.
        if self._first_token is None:
            self._first_token = elapsed
            self._meter.note_first_token(elapsed)
        state = self._texts.get(choice) or self._begin_choice(choice)
        self._meter.note_token(None if state.last_token_at is None else now - state.last_token_at)
        state.last_token_at = now
        if state.add(sample.token_id, reason == "stop", len(log.token_ids) + 1 >= self._min_tokens):
            reason = "stop"
            on_stop_string()
        elif reason:
            state.flush(reason)
        with self.buffer.writing():
            log.token_ids.append(sample.token_id)
            if sample.logprob is not None:
                log.logprobs.append(sample.logprob)
                log.top_logprobs.append(sample.alternatives)
            if self._has_timestamps:
                log.timestamps.append(elapsed)
            state.write(log, reason)
            if reason and all(each.finish_reason for each in self.buffer.logs):
                self.end(reason, now)

    def end(self, reason: FinishReason, now: float, error: Error | None = None) -> None:
        self._meter.note_end(reason, now - self._submitted)
        with self.buffer.writing() as logs:
            for choice, state in self._texts.items():
                if not logs[choice].finish_reason:
                    state.flush(reason)
                    state.write(logs[choice], reason)
            num_tokens = sum(len(log.token_ids) for log in logs)
            num_reasoned = sum(state.num_reasoning_tokens for state in self._texts.values())
            drafts = self._num_drafted, min(self._num_accepted, num_tokens)  # A stop string may cut a step's tokens.
            summary = Summary(
                usage=Usage(self._command.num_prompt_tokens, self._num_cached, num_tokens, num_reasoned, *drafts),
                prompt_logprobs=None if self._prompt_alternatives is None else self._prompt_logprobs,
                seed=self._command.rule.seed,
                timings=Timings(self._queued, self._first_token, now - self._submitted),
                error=error,
                weights_version=self.weights_version,
            )
            self.buffer.finish(summary, reason, self._prompt_alternatives)

    def _begin_choice(self, choice: int) -> PlainChoice:
        parts = self._new_detokenizer(), StopFinder(self._stops)
        state = ParsedChoice(*parts, self._plan, choice, self._hidden_names) if self._plan else PlainChoice(*parts)
        return self._texts.setdefault(choice, state)
