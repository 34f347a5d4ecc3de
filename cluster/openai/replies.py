"""From results and chunks to OpenAI's replies."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardstep.cluster.api.results import Choice, Chunk, Result, Usage
from shardstep.cluster.openai.calls import Call

if TYPE_CHECKING:
    from shardstep.cluster.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.

Echo = tuple[Any, list[int]]
"""A prompt as it was given, and its token ids if the call echoes it."""
Scores = Iterator[tuple[int, float | None, dict[int, float] | None]]


def to_json(value: object) -> bytes:
    """Strict JSON: NaN and infinities become null. A lone surrogate goes out as the escape that it came in."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=vars)
    except ValueError:
        text = json.dumps(
            json.loads(json.dumps(value, default=vars), parse_constant=lambda _: None), ensure_ascii=False
        )
    return text.encode(errors="backslashreplace")


class Reply:
    """For one call. The choices of its second prompt are numbered on from those of its first."""

    def __init__(self, call: Call, model: str, tokenizer: "Tokenizer", key: str, created: int) -> None:
        self._call, self._tokenizer = call, tokenizer
        self._head = {"id": f"{'chatcmpl' if call.is_chat else 'cmpl'}-{key}", "created": created, "model": model}
        self._offsets: dict[int, int] = {}

    def whole(self, results: Sequence[Result], echoes: Sequence[Echo]) -> dict[str, Any]:
        choices = [
            self._choice(number * len(result.choices) + choice.index, choice, echo, result)
            for number, (result, echo) in enumerate(zip(results, echoes, strict=True))
            for choice in result.choices
        ]
        kind = "chat.completion" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage([each.usage for each in results])}

    def event(self, index: int, chunk: Choice, echo: Echo, scored: Result | Chunk | None = None) -> dict[str, Any]:
        """`scored` has the prompt's logprobs, which an echo with logprobs needs."""
        is_first = index not in self._offsets
        choice = self._choice(index, chunk, echo, scored)
        if message := choice.pop("message", None):
            choice["delta"] = message if is_first else {"content": message["content"]}
        return self._event([choice]) | ({"usage": None} if self._call.streams_usage else {})

    def last_event(self, usages: Sequence[Usage]) -> dict[str, Any]:
        return self._event([]) | {"usage": self._usage(usages)}

    def _event(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, index: int, choice: Choice, echo: Echo, scored: Result | Chunk | None) -> dict[str, Any]:
        call, is_first = self._call, index not in self._offsets
        self._offsets.setdefault(index, 0)
        if call.wants_no_output:
            choice = replace(choice, text="", token_ids=[], logprobs=[], top_logprobs=[], finish_reason="length")
        has_logprobs = call.sampling.logprobs is not None
        scores = list(zip(choice.token_ids, choice.logprobs or (), choice.top_logprobs or (), strict=has_logprobs))
        if call.is_chat:
            content = {"message": {"role": "assistant", "content": choice.text}}
            logprobs: Any = {"content": [self._chat_token(*score) for score in scores]}
        else:
            text, every = choice.text, list[Any](scores)
            if call.echoes and is_first:
                prompt, token_ids = echo
                text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(token_ids)) + text
                if scored and scored.prompt_logprobs and scored.prompt_top_logprobs:
                    every[:0] = zip(token_ids, scored.prompt_logprobs, scored.prompt_top_logprobs, strict=True)
            content, logprobs = dict[str, Any](text=text), self._completion_logprobs(index, iter(every))
        return {
            "index": index,
            **content,
            "logprobs": logprobs if has_logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    def _completion_logprobs(self, index: int, scores: Scores) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprob, alternatives in scores:
            top: dict[str, float] | None = None
            if logprob is not None:
                logprob = max(logprob, _LEAST_LOGPROB)
                top = {}
                for other, value in ({**(alternatives or {}), token_id: logprob}).items():
                    top.setdefault(self._spell(other), max(value, _LEAST_LOGPROB))
            for column, cell in zip(
                columns.values(), (self._spell(token_id), logprob, top, self._offsets[index]), strict=True
            ):
                column.append(cell)
            # A character counts at its first byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token_id))
        return columns

    def _chat_token(
        self, token_id: int, logprob: float, alternatives: dict[int, float] | None = None
    ) -> dict[str, Any]:
        spelling = {"token": self._spell(token_id), "bytes": list(self._tokenizer.token_bytes(token_id))}
        top = (
            {} if alternatives is None else {"top_logprobs": [self._chat_token(*pair) for pair in alternatives.items()]}
        )
        return {**spelling, "logprob": max(logprob, _LEAST_LOGPROB), **top}

    def _spell(self, token_id: int) -> str:
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _usage(self, usages: Sequence[Usage]) -> dict[str, Any]:
        prompt = sum(usage.prompt_tokens for usage in usages)
        completion = 0 if self._call.wants_no_output else sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
        }
