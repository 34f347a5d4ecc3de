"""Chats as data sets store them, brought to OpenAI's shape."""

import re
from typing import Any

from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.batch.cells import parse_literal

NOT_A_LIST = "are neither JSON nor a plain Python list. Save them as JSON."
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
    "function_call": "assistant",
}


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(item, dict) for item in prompt)


def parse_chat(text: str) -> list[dict[str, Any]] | None:
    """The messages that the text spells, or None if it is other text."""
    parsed: Any = parse_literal(text.strip()) if re.match(r"\s*\[\s*\{", text) else None
    if is_chat(parsed) and all(any(item.keys() >= keys for keys in _MESSAGE_KEYS) for item in parsed):
        return list(parsed)
    if parsed is None and re.match(r"\[\{'(role|content|from|value)': .*\}\]\s*$", text, re.DOTALL):
        raise InvalidRequest(f"The messages {brief(text)} {NOT_A_LIST}")
    return None


def to_openai(message: dict[str, Any]) -> dict[str, Any]:
    """`weight` tells a trainer which messages to learn from, and means nothing to a prompt."""
    if message.get("role") is not None or "from" not in message:
        return {key: value for key, value in message.items() if key != "weight"}
    if (role := _SHAREGPT_ROLES.get(str(message["from"]).lower())) is None:
        raise InvalidRequest(f"A message is from {brief(message['from'])}, not from {', '.join(_SHAREGPT_ROLES)}.")
    if str(message["from"]).lower() == "function_call":
        return {"role": role, "tool_calls": _read_calls(message.get("value"))}
    return {"role": role, "content": message.get("value")} | ({"name": message["name"]} if message.get("name") else {})


def _read_calls(value: Any) -> list[dict[str, Any]]:
    """ShareGPT has a call, or a list of calls, as JSON text."""
    parsed = parse_literal(value.strip()) if isinstance(value, str) else value
    functions = parsed if isinstance(parsed, list) else [parsed]
    if not functions or not all(isinstance(each, dict) and each.keys() <= {"name", "arguments"} for each in functions):
        raise InvalidRequest(f"A function_call must be JSON with a name and arguments, not {brief(value)}.")
    return [{"type": "function", "function": function} for function in functions]
