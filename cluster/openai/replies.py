"""From results and chunks to OpenAI's replies. They hold deferred parts, so `encoding` must write them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardstep.cluster.api.results import Choice, Result, Usage
from shardstep.cluster.openai.calls import Call
from shardstep.cluster.openai.encoding import Deferred, deferred_list, json_pieces, to_json
from shardstep.cluster.openai.logprobs import CompletionLogprobs, SharedPrompt, chat_logprobs
from shardstep.cluster.text.tokenizer import Tokenizer

Echo = tuple[Any, list[int]]
"""A prompt as it was given, and its token ids if the call's `needs_prompt_ids` says so."""


class Reply:
    """Builds the reply to one call. The choices of each prompt are numbered on from those of the prompt before."""

    def __init__(self, call: Call, model: str, tokenizer: Tokenizer, key: str, created: int) -> None:
        self._call, self._tokenizer = call, tokenizer
        self._head = {"id": f"{'chatcmpl' if call.is_chat else 'cmpl'}-{key}", "created": created, "model": model}
        self._begun: dict[int, CompletionLogprobs | None] = {}

    def whole(self, results: Iterable[Result], echoes: Sequence[Echo]) -> dict[str, Any]:
        """Each result is taken only when its choices are written."""
        usages: list[Usage] = []

        def choices() -> Iterator[Iterator[bytes]]:
            for number, (result, echo) in enumerate(zip(results, echoes, strict=True)):
                usages.append(result.usage)
                prompt = self.share(echo, result)
                for choice in result.choices:
                    yield json_pieces(self._choice(number * len(result.choices) + choice.index, choice, prompt))

        def usage() -> Iterator[bytes]:
            yield to_json(self._usage(usages))

        kind = "chat.completion" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": deferred_list(choices()), "usage": Deferred(usage())}

    def share(self, echo: Echo, scored: Result | None) -> SharedPrompt:
        """`scored` has the prompt's logprobs, which an echo with logprobs needs."""
        return SharedPrompt(self._tokenizer, *echo, self._call.echoes, scored)

    def role_event(self, index: int) -> dict[str, Any]:
        """The openai package needs each choice of a chat begun in order, and counts a first chunk's logprobs twice."""
        delta = {"role": "assistant", "content": ""}
        return self._event([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def event(self, index: int, chunk: Choice, prompt: SharedPrompt) -> dict[str, Any]:
        choice = self._choice(index, chunk, prompt)
        if message := choice.pop("message", None):
            choice["delta"] = {"content": message["content"]}
        return self._event([choice])

    def last_event(self, usages: Sequence[Usage]) -> dict[str, Any]:
        return self._event([]) | {"usage": self._usage(usages)}

    def _event(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | ({"usage": None} if self._call.streams_usage else {})

    def _choice(self, index: int, choice: Choice, prompt: SharedPrompt) -> dict[str, Any]:
        if self._call.wants_no_output:
            choice = replace(choice, text="", token_ids=[], logprobs=[], top_logprobs=[], finish_reason="length")
        fields = self._chat_fields(choice) if self._call.is_chat else self._completion_fields(index, choice, prompt)
        return {"index": index, **fields, "finish_reason": choice.finish_reason}

    def _chat_fields(self, choice: Choice) -> dict[str, Any]:
        logprobs = None if self._call.sampling.logprobs is None else chat_logprobs(self._tokenizer, choice)
        return {"message": {"role": "assistant", "content": choice.text}, "logprobs": logprobs}

    def _completion_fields(self, index: int, choice: Choice, prompt: SharedPrompt) -> dict[str, Any]:
        text = choice.text
        if index not in self._begun:
            has_logprobs = self._call.sampling.logprobs is not None
            self._begun[index] = CompletionLogprobs(self._tokenizer, prompt) if has_logprobs else None
            text = prompt.echo + text
        logprobs = self._begun.pop(index) if choice.finish_reason else self._begun[index]
        return {"text": text, "logprobs": logprobs and logprobs.add(choice)}

    def _usage(self, usages: Sequence[Usage]) -> dict[str, Any]:
        prompt = sum(usage.prompt_tokens for usage in usages)
        completion = 0 if self._call.wants_no_output else sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
        }
