"""From results and chunks to OpenAI's replies. They hold deferred parts, so `encoding` must write them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.results import Choice, Result, ToolCall, Usage
from shardstep.cluster.openai.calls import Call
from shardstep.cluster.openai.encoding import Deferred, deferred_list, json_pieces, to_json
from shardstep.cluster.openai.fields import Json
from shardstep.cluster.openai.logprobs import CompletionLogprobs, SharedPrompt, chat_logprobs
from shardstep.cluster.openai.reply_format import Echo, ReplyHead


class Reply:
    """A chat completion or a completion. The choices of each prompt are numbered on from those of the prompt before."""

    stream_end = b"data: [DONE]\n\n"
    streams_context_errors = False

    def __init__(self, call: Call, head: ReplyHead) -> None:
        self._call, self._tokenizer = call, head.tokenizer
        prefix = "chatcmpl" if call.is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{head.key}", "created": head.created, "model": head.model}
        self._begun: dict[int, CompletionLogprobs | None] = {}

    def whole(self, results: Iterable[Result], echoes: Sequence[Echo]) -> Json:
        """Each result is taken only when its choices are written."""
        usages: list[Usage] = []

        def choices() -> Iterator[Iterator[bytes]]:
            for number, (result, echo) in enumerate(zip(results, echoes, strict=True)):
                usages.append(result.usage)
                prompt = SharedPrompt(self._tokenizer, *echo, self._call.echoes, result)
                for choice in result.choices:
                    yield json_pieces(
                        self._choice(number * len(result.choices) + choice.index, choice, prompt)
                        | self._version(result)
                    )

        def usage() -> Iterator[bytes]:
            yield to_json(self._usage(usages))

        kind = "chat.completion" if self._call.is_chat else "text_completion"
        body = {"object": kind, "choices": deferred_list(choices()), "usage": Deferred(usage())}
        return self._head | body | self._chat_prompt_ids(echoes)

    def begin(self, buffers: Sequence[ResultBuffer], echoes: Sequence[Echo]) -> list[Json]:
        """The openai package needs each choice of a chat begun in order, and counts a first chunk's logprobs twice."""
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            self._event([{"index": index, **role}]) | ({} if index else self._chat_prompt_ids(echoes))
            for index in range(len(buffers[0].logs) if self._call.is_chat else 0)
        ]

    def events(self, index: int, chunk: Choice, prompt: SharedPrompt) -> list[Json]:
        has_news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.finish_reason or chunk.logprobs
        if not has_news and not self._call.returns_token_ids:
            return []
        return [self._event([self._choice(index, chunk, prompt, is_chunk=True) | self._version(chunk)])]

    def keep_alive(self) -> list[Json]:
        return []  # These APIs have no event that says nothing.

    def end(self, usages: Sequence[Usage]) -> list[Json]:
        return [self._event([]) | {"usage": self._usage(usages)}] if self._call.streams_usage else []

    def fail(self, body: Json) -> list[Json]:
        return [body]

    def _event(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | ({"usage": None} if self._call.streams_usage else {})

    def _chat_prompt_ids(self, echoes: Sequence[Echo]) -> Json:
        return {"prompt_token_ids": echoes[0][1]} if self._call.is_chat and self._call.returns_token_ids else {}

    def _version(self, source: Result | Choice) -> Json:
        """Of a request's chunks, only the last has it."""
        version = getattr(source, "weights_version", None)
        return {"weights_version": version} if self._call.returns_token_ids and version is not None else {}

    def _choice(self, index: int, choice: Choice, prompt: SharedPrompt, is_chunk: bool = False) -> Json:
        if self._call.wants_no_output:
            choice = replace(choice, text="", token_ids=[], logprobs=[], top_logprobs=[], finish_reason="length")
        if self._call.is_chat:
            logprobs = None if self._call.sampling.logprobs is None else chat_logprobs(self._tokenizer, choice)
            fields = ({"delta": _delta(choice)} if is_chunk else {"message": _message(choice)}) | {"logprobs": logprobs}
        else:
            fields = self._completion_fields(index, choice, prompt)
        token_ids = {"token_ids": choice.token_ids} if self._call.returns_token_ids else {}
        return {"index": index, **fields, "finish_reason": choice.finish_reason, **token_ids}

    def _completion_fields(self, index: int, choice: Choice, prompt: SharedPrompt) -> Json:
        fields: Json = {"text": choice.text}
        if index not in self._begun:
            has_logprobs = self._call.sampling.logprobs is not None
            self._begun[index] = CompletionLogprobs(self._tokenizer, prompt) if has_logprobs else None
            fields["text"] = prompt.echo + choice.text
            fields |= {"prompt_token_ids": prompt.token_ids} if self._call.returns_token_ids else {}
        logprobs = self._begun.pop(index) if choice.finish_reason else self._begun[index]
        return fields | {"logprobs": logprobs and logprobs.add(choice)}

    def _usage(self, usages: Sequence[Usage]) -> Json:
        prompt = sum(usage.prompt_tokens for usage in usages)
        completion = 0 if self._call.wants_no_output else sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
            "completion_tokens_details": {
                name: sum(getattr(usage, name) for usage in usages)
                for name in ("reasoning_tokens", "drafted_tokens", "accepted_tokens")
            },
        }


def _message(choice: Choice) -> Json:
    calls = list(map(_call, choice.tool_calls))
    content = (choice.text or None) if calls else choice.text
    return {"role": "assistant", "content": content} | _extras(choice.reasoning, calls)


def _delta(chunk: Choice) -> Json:
    calls = [{"index": piece.index, **_call(piece)} for piece in chunk.tool_calls]
    return {"content": chunk.text} | _extras(chunk.reasoning, calls)


def _extras(reasoning: str, calls: list[Json]) -> Json:
    return {name: value for name, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}


def _call(call: ToolCall) -> Json:
    """Clients join the texts of a call's pieces, so only the first may have the id and the name."""
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
