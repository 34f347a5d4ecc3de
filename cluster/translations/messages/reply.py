"""From chunks to a message and its events."""

from collections.abc import Collection, Sequence
from hashlib import sha256

from shardstep.cluster.api.results import Usage
from shardstep.cluster.openai.encoding import Deferred
from shardstep.cluster.openai.fields import Json
from shardstep.cluster.openai.reply_format import ReplyHead
from shardstep.cluster.translations.parts import Part, PartsReply

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(PartsReply):
    """A call is held back until it is whole, since the anthropic package completes half a call's JSON by itself."""

    streams_context_errors = False

    def __init__(self, eager_tools: Collection[str], max_tokens: int | None, head: ReplyHead) -> None:
        """The calls of `eager_tools` are not held back: their caller has asked for that."""
        super().__init__()
        self._eager_tools, self._max_tokens, self._head = eager_tools, max_tokens, head
        self._content: list[Json] = []
        self._index = -1

    def _first_events(self) -> list[Json]:
        """The prefix hit is not known yet. The last event has the counts that hold."""
        (self._buffer,) = self._buffers
        return [{"type": "message_start", "message": self._message(Usage(self._buffer.num_prompt_tokens))}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def end(self, usages: Sequence[Usage]) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(usages[0]), "usage": _usage(usages[0])}
        return [last | self._token_ids(), {"type": "message_stop"}]

    def fail(self, body: Json) -> list[Json]:
        return [body]

    def _begin_part(self, part: Part) -> list[Json]:
        return [] if self._is_held(part) else [self._start(part)]

    def _grow_part(self, part: Part, piece: str) -> list[Json]:
        return [] if self._is_held(part) else [self._delta(*_DELTAS[part.kind], piece)]

    def _end_part(self, part: Part, is_cut: bool) -> list[Json]:
        events = [self._start(part), self._delta(*_DELTAS["call"], part.text)] if self._is_held(part) else []
        self._content.append(block := _block(part, part.text))
        if part.kind == "reasoning":
            # Clients keep only thinking that has a signature. It is not checked, since a caller may send any history.
            block["signature"] = sha256(part.text.encode()).hexdigest()
            events.append(self._delta("signature_delta", "signature", block["signature"]))
        return [*events, {"type": "content_block_stop", "index": self._index}]

    def _summarise(self, usage: Usage) -> Json:
        return self._message(usage) | self._stop(usage) | self._token_ids()

    def _is_held(self, part: Part) -> bool:
        return part.kind == "call" and part.call.name not in self._eager_tools

    def _start(self, part: Part) -> Json:
        self._index += 1
        return {"type": "content_block_start", "index": self._index, "content_block": _block(part, "")}

    def _delta(self, kind: str, key: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, key: text}}

    def _message(self, usage: Usage) -> Json:
        return {
            "id": f"msg_{self._head.key}",
            "type": "message",
            "role": "assistant",
            "model": self._head.model,
            "content": list(self._content),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _stop(self, usage: Usage) -> Json:
        (log,) = self._buffer.logs
        if self._is_cut:
            reason = "max_tokens" if usage.completion_tokens == self._max_tokens else "model_context_window_exceeded"
        elif log.stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if log.finish_reason == "tool_calls" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": log.stop_string}


def _block(part: Part, text: str) -> Json:
    if part.kind == "call":
        return {
            "type": "tool_use",
            "id": part.call.id,
            "name": part.call.name,
            "input": Deferred([text.encode() or b"{}"]),
        }
    return (
        {"type": "text", "text": text}
        if part.kind == "text"
        else {"type": "thinking", "thinking": text, "signature": ""}
    )


def _usage(usage: Usage) -> Json:
    """Anthropic's input tokens are those that did not come from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
