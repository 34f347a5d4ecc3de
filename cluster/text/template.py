"""A model's chat template, and the shape in which it takes messages."""

import re
from functools import cached_property, lru_cache
from typing import Any

Message = dict[str, Any]

_FIRST, _SECOND, _UNREAD = "FirstProbe", "SecondProbe", "UnreadProbe"


class ChatTemplate:
    """Wraps a tokeniser of transformers. What its template takes is found by trying it, once for each role."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._forms = lru_cache(maxsize=32)(self._try_forms)

    def render(self, messages: list[Message]) -> str:
        return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The messages with roles that the template knows, and with their content in a form that it shows."""
        return list(map(self._adapt, messages))

    @cached_property
    def source(self) -> str:
        return str(self._tokenizer.get_chat_template())

    @cached_property
    def _knows_developer(self) -> bool:
        return bool(re.search("""["']developer["']""", self.source))

    def _adapt(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        role = "system" if role == "developer" and not self._knows_developer else role
        takes_text, takes_parts = self._forms(role if role in ("system", "developer", "assistant", "tool") else "user")
        if isinstance(content, list) and not takes_parts:
            content = "\n".join(part["text"] for part in content)
        if isinstance(content, str) and not takes_text:
            content = [{"type": "text", "text": content}]
        return message | {"role": role, "content": content}

    def _try_forms(self, role: str) -> tuple[bool, bool]:
        """Whether this role's content may be text, and whether it may be several parts."""
        # A template that prints the list itself shows the unread key. Some show only a first part.
        shown = self._try(role, [{"type": "text", "text": text, "unread": _UNREAD} for text in (_FIRST, _SECOND)])
        reads_parts = _FIRST in shown and _UNREAD not in shown
        return not reads_parts or _FIRST in self._try(role, _FIRST), reads_parts and _SECOND in shown

    def _try(self, role: str, content: Any) -> str:
        """A short chat around one message, rendered. It is empty if the template refuses it."""
        roles = {"user": ["user"], "assistant": ["user", role, "user"], "tool": ["user", "assistant", role]}
        for other in ("a", [{"type": "text", "text": "a"}]):
            chat = [
                {"role": each, "content": content if each == role else other}
                for each in roles.get(role, [role, "user"])
            ]
            try:
                return self.render(chat)
            except Exception:  # Templates raise what they like.
                continue
        return ""
