"""A model's chat template, and the form in which it takes messages."""

import re
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.api.options import read_text

Message = dict[str, Any]

_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "observation")
_FIRST, _SECOND, _UNREAD = "firstprobe", "secondprobe", "unreadprobe"


def replace_chat_template(tokenizer: Any, path: str) -> None:
    """`tokenizer` is transformers' own, or None for a model without one."""
    if tokenizer is None:
        raise InvalidOption("chat_template cannot apply, since the model has no tokeniser.")
    tokenizer.chat_template = read_text(Path(path).expanduser(), "chat template")
    if "messages" not in tokenizer.chat_template:
        raise InvalidOption(f"The chat template {path} does not use the variable messages.")
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise InvalidOption(f"Line {error.lineno} of the chat template {path} is not Jinja: {error.message}") from None
    except Exception:  # A template may refuse this chat, and take others.
        return


class ChatTemplate:
    """Wraps a tokeniser of transformers. What its template takes is found by trying it, once for each role."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.get_chat_template())
        self._quoted_words = frozenset(re.findall(r"""["'](\w+)(?=["'])""", self.source))
        self._forms = lru_cache(maxsize=None)(self._try_forms)

    def render(self, messages: list[Message], continue_last: bool = False, opens_turn: bool = True) -> str:
        ending = {"add_generation_prompt": opens_turn and not continue_last, "continue_final_message": continue_last}
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **ending))

    def adapt(self, message: Message) -> Message:
        """The message with a role that the template knows, and with its content in a form that the template shows."""
        role, content = message["role"], message["content"]
        role = "system" if role == "developer" and role not in self._quoted_words else role
        takes_text, takes_parts = self._forms(role if self.knows(role) else "user")
        if isinstance(content, list) and not takes_parts:
            content = "\n".join(part["text"] for part in content)
        if isinstance(content, str) and not takes_text:
            content = [{"type": "text", "text": content}]
        return message | {"role": role, "content": content}

    def knows(self, role: str) -> bool:
        return role in _COMMON_ROLES or role in self._quoted_words

    @cached_property
    def sample(self) -> str:
        """What the template writes around a message of each common role."""
        contents = ("a", [{"type": "text", "text": "a"}])
        return "\n".join(self._try(role, content=each, name="a") for role in _COMMON_ROLES for each in contents)

    def _try_forms(self, role: str) -> tuple[bool, bool]:
        """Whether this role's content may be text, and whether it may be several parts."""
        # A template that prints the list itself shows the unread key. Some show only a first part.
        parts = [{"type": "text", "text": text, "unread": _UNREAD} for text in (_FIRST, _SECOND)]
        shown = self._try(role, content=parts)
        reads_parts = _FIRST in shown and _UNREAD not in shown
        return not reads_parts or _FIRST in self._try(role, content=_FIRST), reads_parts and _SECOND in shown

    def _try(self, role: str, **fields: Any) -> str:
        """A short chat around one message, rendered. It is empty if the template refuses it."""
        before = {"system": [], "developer": [], "user": [], "assistant": ["user"]}.get(role, ["user", "assistant"])
        after = ["user"] if role in ("system", "developer", "assistant") else []
        for content in ("a", [{"type": "text", "text": "a"}]):
            chat = [{"role": other, "content": content} for other in before + after]
            chat.insert(len(before), {"role": role, **fields})
            try:
                return self.render(chat)
            except Exception:  # A template may raise any exception.
                continue
        return ""
