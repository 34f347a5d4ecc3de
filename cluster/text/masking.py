"""Masking a chat, so that nothing that it holds can spell a control token or a part of one.

The characters that begin or end a control token, such as `<` and `>`, become placeholders. The placeholders are lone
surrogates. No chat can hold one, since the checks of a request refuse them.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.text.controls import ControlTokens
from shardstep.cluster.text.template import ChatTemplate, Message
from shardstep.cluster.text.tool_forms import CALL_TAGS

_FIRST_SURROGATE = 0xD800
_TRUSTED_ROLES = ("assistant", "system", "developer")
_FUNCTION_KEYS = ("name", "description", "parameters", "arguments")


class Masker:
    def __init__(self, controls: ControlTokens, template: ChatTemplate, special_names: Collection[str]) -> None:
        self._template = template
        names = [name.strip() for name in controls.id_of]
        # A template may look for a part of a reasoning tag, as SmolLM3's does for /think.
        self._names = "\0".join(name for name in names if name not in controls.reasoning_tags).lower()
        alphabet = sorted(set(self._names + self._names.upper() + "".join(names)))
        self._hide_all = {ord(each): _FIRST_SURROGATE + i for i, each in enumerate(alphabet) if not each.isspace()}
        self._hide_ends = {ord(end): self._hide_all[ord(end)] for name in names for end in (name[0], name[-1])}
        self._restore = {placeholder: original for original, placeholder in self._hide_all.items()}
        # The template must still find the tags that it looks for, such as the </think> at which it cuts a reply.
        tags = set(re.findall(r"</?[\w:|]+>|\[/?\w+\]", template.source))
        tags = {tag for tag in tags if tag.lower() not in self._names and len(controls.split(tag)) == 1}
        self._tags = _any_tag(tags)
        self._tags_with_reasoning = _any_tag(tags | controls.reasoning_tags)
        # Some programs explain calls in a system message of their own, and send the model's calls back as its text.
        self._tags_with_calls = _any_tag(tags | controls.reasoning_tags | (set(CALL_TAGS) - set(special_names)))
        # It must also find the keys and values that it knows, unless brackets around one would make a control token.
        cores = {re.sub(r"^\W+|\W+$", "", name).lower() for name in set(names) - controls.reasoning_tags}
        self._keywords = {word for word in template.words if word.lower() not in cores}

    def mask(self, chat: Chat) -> Chat:
        return replace(
            chat,
            messages=list(map(self._mask_message, chat.messages)),
            tools=chat.tools and list(map(self._mask_tool_or_call, chat.tools)),
            template_args={name: self._mask_data(value) for name, value in (chat.template_args or {}).items()},
        )

    def unescape(self, text: str, plain_text: str) -> str:
        """A template that writes JSON in ASCII, or a repr, turns the placeholders into escapes."""
        for placeholder in self._restore if "\\ud" in text else ():
            if (escape := f"\\u{placeholder:x}") not in plain_text:
                text = text.replace(escape, chr(placeholder))
        return text

    def restore(self, text: str) -> str:
        return text.translate(self._restore)

    def _mask_message(self, message: Message) -> Message:
        masked = dict(message)
        own_tags = self._tags_with_reasoning if message["role"] in ("user", *_TRUSTED_ROLES) else self._tags
        tags = self._tags_with_calls if message["role"] in _TRUSTED_ROLES else own_tags
        for key, value in message.items():
            if key == "tool_calls":
                masked[key] = list(map(self._mask_tool_or_call, value))
            elif isinstance(value, list):
                masked[key] = [part | {"text": self._mask(part["text"], tags)} for part in value]
            elif key != "role" or not self._template.knows(value):  # Some templates build <|user|> from the role.
                masked[key] = self._mask(value, tags if key == "content" else own_tags)
        return masked

    def _mask_tool_or_call(self, item: Mapping[str, Any]) -> dict[str, Any]:
        function = self._mask_object(item["function"], _FUNCTION_KEYS)
        rest = self._mask_object({**item, "function": None}, ("type", "function", "id"))
        return rest | {"type": item["type"], "function": function}

    def _mask_object(self, data: Mapping[str, Any], kept_keys: Collection[str] = ()) -> dict[str, Any]:
        return {key if key in kept_keys else self._mask_data(key): self._mask_data(item) for key, item in data.items()}

    def _mask_data(self, data: Any) -> Any:
        if isinstance(data, str):
            return data if data in self._keywords else self._mask(data, self._tags)
        if isinstance(data, list):
            return list(map(self._mask_data, data))
        return self._mask_object(data) if isinstance(data, dict) else data

    def _mask(self, text: str, tags: re.Pattern[str]) -> str:
        if text.strip().lower() in self._names:  # The template could supply both ends of a token.
            return text.translate(self._hide_all)
        pieces = tags.split(text)
        pieces[::2] = [piece.translate(self._hide_ends) for piece in pieces[::2]]
        return "".join(pieces)


def _any_tag(tags: Collection[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")
