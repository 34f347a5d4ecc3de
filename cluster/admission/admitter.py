"""Checking a request against the model and the cache, and resolving its defaults, before any rank sees it."""

import json
import math
import secrets
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardstep.cluster.admission.grammar_compiler import GrammarCompiler
from shardstep.cluster.admission.reply_planner import PlannedReply, ReplyPlanner
from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.errors import ContextExceeded, InvalidRequest, describe
from shardstep.cluster.models.defaults import Defaults
from shardstep.cluster.replies.plan import ReplyPlan
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.engine.core.messages import Admit
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.core.sampling import PLAIN_DEFAULTS, Sampling
from shardstep.engine.sampling.processors import make_processor

_GREEDY_TEMPERATURE = 1e-4  # At or below this, sampling would differ from greedy only in a near tie.
_MAX_CHARACTERS_PER_TOKEN = 256  # No vocabulary's mean comes near this, so longer text is refused untokenised.
MAX_LOGPROBS = 1 << 24
"""The most logprobs that one request may ask for, alternatives included."""
_SEED_BITS = 53  # JSON readers keep an integer of this size exactly.


@dataclass(frozen=True)
class Admitter:
    """Turns a checked request into the `Admit` command for the ranks."""

    tokenizer: Tokenizer
    defaults: Defaults
    vocab_size: int
    max_context: int
    max_cached: int
    """The longest sequence that the cache can carry."""
    processors: tuple[str, ...]
    grammar_compiler: GrammarCompiler
    reply_planner: ReplyPlanner

    def resolve(self, request: Request) -> tuple[Request, Admit, ReplyPlan | None]:
        """The request with its defaults filled in, its command without a sequence id, and how to parse its replies."""
        given = {name: value for name, value in vars(request.sampling).items() if value is not None}
        sampling = replace(self.defaults.sampling, **{"seed": secrets.randbits(_SEED_BITS), **given})
        if "temperature" not in given and sampling.do_sample is False:
            sampling = replace(sampling, temperature=0.0)
        token_ids = self.tokenize(request.prompt)
        max_length = self._max_length(len(token_ids), sampling, "max_tokens" in given and not request.clips_max_tokens)
        reply = self.reply_planner.plan(request.prompt, sampling, token_ids)
        command = Admit(
            sequence_id=0,
            token_ids=array("i", token_ids),
            num_prompt_tokens=len(token_ids),
            max_length=_fit_logprobs(len(token_ids), max_length, sampling, "max_tokens" in given),
            rule=self._rule(sampling, len(token_ids), request.owner, reply),
            num_choices=sampling.n or 1,
            priority=request.priority,
            holds_pages=bool(request.hold),
            owner=request.owner,
        )
        return replace(request, sampling=sampling), command, reply.plan

    def tokenize(self, prompt: str | list[int] | Chat, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, Chat) and len(prompt.messages) > self.max_context:
            raise self._too_long(f"{len(prompt.messages):,} messages")
        size = sum(map(len, prompt.texts())) if isinstance(prompt, Chat) else len(prompt)
        if not isinstance(prompt, list) and size > self.max_context * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{size:,} characters")
        if isinstance(prompt, Chat):
            self.reply_planner.check_tools(prompt)
        token_ids = self.tokenizer.encode(prompt, add_special_tokens)
        if not token_ids:
            raise InvalidRequest("The prompt is empty: it gives no tokens.", "prompt")
        self._check_ids("The prompt", token_ids)
        return token_ids

    def _too_long(self, size: str) -> ContextExceeded:
        return ContextExceeded(f"The prompt has {size}; the context holds {self.max_context:,} tokens.", "prompt")

    def _max_length(self, num_prompt: int, sampling: Sampling, has_own_max_tokens: bool) -> int:
        for limit, name in ((self.max_context, "context"), (self.max_cached, "cache")):
            if num_prompt >= limit:
                message = f"The prompt has {num_prompt:,} tokens; the {name} holds {limit:,}, output included."
                raise ContextExceeded(message, "prompt", num_prompt, limit - 1)
        stated = self.defaults.max_length or 0
        wanted = (
            num_prompt + sampling.max_tokens if sampling.max_tokens else stated if stated > num_prompt else math.inf
        )
        max_length = int(min(wanted, self.max_context))
        if has_own_max_tokens and max_length > self.max_cached:
            raise InvalidRequest(
                f"The prompt's {num_prompt:,} tokens and max_tokens={sampling.max_tokens:,} need room for "
                f"{max_length:,}; the cache holds {self.max_cached:,}. Lower max_tokens, or raise cache_tokens.",
                "max_tokens",
            )
        return min(max_length, self.max_cached)

    def _rule(self, sampling: Sampling, num_prompt: int, owner: str, reply: PlannedReply) -> SamplingRule:
        self._check_ids("stop_token_ids", sampling.stop_token_ids or ())
        self._check_ids("logit_bias", sampling.logit_bias or ())
        grammar, grammar_seconds = reply.grammar or self.grammar_compiler.grammar_of(sampling)
        # Nothing but EOS can follow a grammar's end.
        eos_ids = () if sampling.ignore_eos and not grammar else self.defaults.eos_token_ids
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        return SamplingRule(
            **{name: value for name in PLAIN_DEFAULTS if (value := getattr(sampling, name)) is not None},
            temperature=temperature if temperature > _GREEDY_TEMPERATURE else 0.0,
            seed=sampling.seed or 0,
            num_alternatives=self._count_alternatives(sampling.logprobs),
            num_prompt_alternatives=self._count_alternatives(sampling.prompt_logprobs),
            stop_token_ids=array("i", sorted({*eos_ids, *reply.end_token_ids, *(sampling.stop_token_ids or ())})),
            min_length=num_prompt + (sampling.min_tokens or 0),
            bias_ids=array("i", sampling.logit_bias or ()),
            bias_values=array("f", (sampling.logit_bias or {}).values()),
            processors=self._processors(sampling.processor_args or {}),
            grammar=grammar,
            grammar_seconds=grammar_seconds,
            **reply.reasoning_limit,
            cache_salt=f"{owner}\0{sampling.cache_salt}" if sampling.cache_salt else owner,
            processes_logprobs=sampling.logprobs_mode == "processed",
        )

    def _processors(self, processor_args: Mapping[str, Any]) -> list[tuple[str, str]]:
        """The chosen processors, in the pool's order. A request names one by its import path or its last part."""
        chosen = {}
        for name, arguments in processor_args.items():
            paths = [path for path in self.processors if name in (path, path.replace(":", ".").rpartition(".")[2])]
            if len(paths) != 1:
                known = ", ".join(self.processors) or "none"
                raise InvalidRequest(
                    f"processor_args names {name}, which is not one of the pool's processors ({known}).",
                    "processor_args",
                )
            chosen[paths[0]] = json.dumps(arguments)
            try:
                make_processor(paths[0], chosen[paths[0]])
            except Exception as error:
                message = f"The logits processor {name} refused its arguments: {describe(error)}"
                raise InvalidRequest(message, "processor_args") from error
        return [(path, chosen[path]) for path in self.processors if path in chosen]

    def _count_alternatives(self, asked: int | None) -> int:
        return -1 if asked is None else min(asked, self.vocab_size)

    def _check_ids(self, name: str, token_ids: Iterable[int]) -> None:
        if (largest := max(token_ids, default=0)) >= self.vocab_size:
            message = f"{name} has the token id {largest}; the model's ids end at {self.vocab_size - 1}."
            raise InvalidRequest(message, name.removeprefix("The "))


def _fit_logprobs(num_prompt: int, max_length: int, sampling: Sampling, has_own_max_tokens: bool) -> int:
    """Without a `max_tokens` of the request's own, the output ends at the limit, as it does at that of the context."""
    of_prompt = 0 if sampling.prompt_logprobs is None else num_prompt * (1 + sampling.prompt_logprobs)
    per_position = 0 if sampling.logprobs is None else (sampling.n or 1) * (1 + sampling.logprobs)
    total = of_prompt + (max_length - num_prompt) * per_position
    if total <= MAX_LOGPROBS:
        return max_length
    if has_own_max_tokens or of_prompt + max(sampling.min_tokens or 0, 1) * per_position > MAX_LOGPROBS:
        raise InvalidRequest(
            f"The answer could hold {total:,} logprobs, alternatives included; the limit is {MAX_LOGPROBS:,}. Lower n, "
            "max_tokens or the number of alternatives.",
            "prompt_logprobs" if of_prompt > MAX_LOGPROBS else "logprobs",
        )
    return num_prompt + (MAX_LOGPROBS - of_prompt) // per_position
