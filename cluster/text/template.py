"""A model's chat template, and the form in which it takes messages."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.defaults import DEFAULT_NAMESPACE

from shardstep.cluster.api.chat import REASONING_ALIASES, REASONING_EFFORTS, Chat
from shardstep.cluster.api.errors import InvalidOption, InvalidRequest
from shardstep.cluster.api.options import read_text

Message = Mapping[str, Any]

_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "observation")
_RESERVED = ("messages", "conversations", "self", "raise_exception", "strftime_now", *DEFAULT_NAMESPACE)
_FIRST, _SECOND, _UNREAD = "firstprobe", "secondprobe", "unreadprobe"


def replace_chat_template(tokenizer: Any, path: str) -> None:
    """`tokenizer` is transformers' own, or None for a model without one."""
    if tokenizer is None:
        raise InvalidOption("chat_template cannot apply, since the model has no tokeniser.")
    tokenizer.chat_template = read_text(Path(path).expanduser(), "chat template")
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise InvalidOption(f"Line {error.lineno} of the chat template {path} is not Jinja: {error.message}") from None
    except Exception:  # A template may refuse this chat, and take others.
        pass
    if "messages" not in tokenizer.chat_template:
        raise InvalidOption(f"The chat template {path} does not use the variable messages.")


def as_text(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


class ChatTemplate:
    """One template of a tokeniser of transformers. What it takes is found by trying it, once for each role."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self.source = tokenizer, source
        self.words = frozenset(re.findall(r"\w+", source))
        self._quoted_words = frozenset(re.findall(r"""["'](\w+)(?=["'])""", source))
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, *_RESERVED} - {"documents"}
        self._reserved |= {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}
        self._forms = lru_cache(maxsize=None)(self._try_forms)

    def adapt(self, chat: Chat) -> Chat:
        """The chat with the roles that the template knows, and with only the arguments that it reads."""
        given = chat.template_args or {}
        if taken := sorted(self._reserved & given.keys()):
            raise InvalidRequest(f"template_args cannot set {taken[0]}, which the renderer sets.", "template_args")
        roles = {} if "developer" in self._quoted_words else {"developer": "system"}
        messages = [{**message, "role": roles.get(message["role"], message["role"])} for message in chat.messages]
        arguments = {name: given[name] for name in self.words & given.keys()}
        if (effort := arguments.get("reasoning_effort")) in REASONING_EFFORTS:
            arguments["reasoning_effort"] = self._nearest_efforts.get(effort, effort)
        return replace(chat, messages=messages, template_args=arguments)

    def render(self, chat: Chat) -> str:
        return self._render_as_given(replace(chat, messages=list(map(self._fit_message, chat.messages))))

    def try_render(self, chat: Chat) -> str:
        """Empty if the template refuses the chat."""
        try:
            return self.render(chat)
        except Exception:  # A template may raise any exception.
            return ""

    def knows(self, role: str) -> bool:
        return role in _COMMON_ROLES or role in self._quoted_words

    @cached_property
    def sample(self) -> str:
        """What the template writes around a message of each common role."""
        contents = ("a", [{"type": "text", "text": "a"}])
        return "\n".join(self._try(role, content=each, name="a") for role in _COMMON_ROLES for each in contents)

    @cached_property
    def _nearest_efforts(self) -> dict[str, str]:
        """Some templates refuse all but a few efforts. Each other becomes the next higher of those, or the highest."""
        asking = Chat([{"role": "user", "content": "a"}])
        chats = {effort: replace(asking, template_args={"reasoning_effort": effort}) for effort in REASONING_EFFORTS}
        taken = [effort for effort, chat in chats.items() if self.try_render(chat)]
        return {
            effort: next((higher for higher in REASONING_EFFORTS[place:] if higher in taken), taken[-1])
            for place, effort in enumerate(REASONING_EFFORTS if taken else ())
        }

    def _render_as_given(self, chat: Chat) -> str:
        text = self._tokenizer.apply_chat_template(
            chat.messages,
            tools=chat.tools,
            chat_template=self.source,
            tokenize=False,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_last,
            continue_final_message=chat.continue_last,
            **chat.template_args or {},
        )
        return str(text)

    def _fit_message(self, message: Message) -> Message:
        """The message with its content in a form that the template shows, and its reasoning where that reads it."""
        role, content = message["role"], message["content"]
        takes_text, takes_parts = self._forms(role if self.knows(role) else "user")
        content = content if takes_parts else as_text(content)
        if isinstance(content, str) and not takes_text:
            content = [{"type": "text", "text": content}]
        names = self.words.intersection(REASONING_ALIASES) if "reasoning_content" in message else ()
        return {**message, "content": content, **dict.fromkeys(names, message.get("reasoning_content"))}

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
                return self._render_as_given(Chat(chat))
            except Exception:  # A template may raise any exception.
                continue
        return ""
