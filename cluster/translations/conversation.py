"""From another API's items or blocks to a chat completion that any chat template takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.openai.bodies import CHAT
from shardstep.cluster.openai.calls import HTTP_SAMPLING_FIELDS, Call, read_call
from shardstep.cluster.openai.fields import Json, naming_fields, without_nulls
from shardstep.engine.core.sampling import Sampling

SHARED_FIELDS = {
    *(name for name in HTTP_SAMPLING_FIELDS if name != "n"),
    *("model", "stream", "priority", "chat_template_kwargs", "structured_outputs", "return_token_ids"),
}
"""These mean in every API what they mean in a chat completion."""


class Conversation:
    """Neighbours with one role become one message, since many templates insist that roles alternate.

    Many also refuse a system message that is not the first. A later one becomes the user's text where it stands, which
    keeps the prefix of the conversation, and so its cached pages.
    """

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add_texts(self, role: str, texts: list[str]) -> None:
        """Empty text counts only where it is all of the user's turn."""
        texts, last_role = [text for text in texts if text], self._messages[-1]["role"] if self._messages else "system"
        if not texts and (role != "user" or last_role == "tool"):
            return
        if role in ("system", "developer"):
            role = "system" if last_role == "system" else "user"
        self._last(role)["content"] += texts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._last("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._last("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": ["\n".join(texts)]})

    def messages(self) -> list[Json]:
        return list(map(_finish, self._messages))

    def _last(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def _finish(message: Json) -> Json:
    texts = message["content"]
    content = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    reasoning = "\n".join(message.get("reasoning_content", ())) or None
    return without_nulls(message | {"content": content, "reasoning_content": reasoning})


def read_as_chat(body: Json, translated: Json, names: Mapping[str, str]) -> Call:
    """`translated` has fields of a chat completion, and `names` says what the caller's API calls them."""
    shared = {name: value for name, value in body.items() if name in SHARED_FIELDS}
    translated = without_nulls(translated)
    names = {name: own for name, own in names.items() if name in translated}
    with naming_fields(names):
        call = read_call(CHAT, shared | translated, Sampling(n=1))
    names |= {pools: names.get(chats, chats) for pools, chats in call.field_names.items()}
    # Agents send a max_tokens that suits a hosted model, whatever this one's cache holds.
    return replace(call, field_names=names, clips_max_tokens=True)


def without_types(tools: list[Any], prefixes: tuple[str, ...]) -> list[Any]:
    """A hosted tool's type may end with a date."""

    def is_left_out(tool: object) -> bool:
        return isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind.startswith(prefixes)

    return [tool for tool in tools if not is_left_out(tool)]


def unsupported(kind: object, what: str, param: str) -> InvalidRequest:
    return InvalidRequest(
        f"{what} of the type {brief(kind)} is not supported, and leaving it out could change the answer.", param
    )
