"""From messages to token ids, such that only the chat template can write a control token.

A chat is rendered twice, as it is and masked. In masked messages, the characters that begin or end a control token,
such as `<` and `>`, become placeholders. The control tokens of the second text are the template's own, however
the template cuts or joins the messages. If the first text has no others, it is tokenised as transformers would.
Otherwise the second text is cut at the template's tokens, and what lies between them is restored and tokenised as text.

The placeholders are lone surrogates. No message can hold one, since the checks of a request refuse them.

The `sanitize_control_tokens` of recent transformers sees only whole tokens within one string, and alters the text.
"""

import re
from typing import Any

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.text.controls import ControlTokens
from shardstep.cluster.text.template import ChatTemplate, Message

_FIRST_SURROGATE = 0xD800


class ChatEncoder:
    """Wraps a tokeniser of transformers that has a chat template. Safe to call from several threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._controls = ControlTokens(tokenizer, self._template)
        names = [name.strip() for name in self._controls.id_of]
        self._names = "\0".join(names).lower()
        alphabet = sorted(set(self._names + self._names.upper() + "".join(names)))
        self._hide_all = {ord(each): _FIRST_SURROGATE + i for i, each in enumerate(alphabet) if not each.isspace()}
        self._hide_ends = {ord(end): self._hide_all[ord(end)] for name in names for end in (name[0], name[-1])}
        self._restore = {placeholder: original for original, placeholder in self._hide_all.items()}
        # The template must still find the tags that it looks for, such as the </think> at which it cuts a reply.
        tags = set(re.findall(r"</?[\w:|]+>|\[/?\w+\]", self._template.source))
        tags = {tag for tag in tags if tag.lower() not in self._names and len(self._controls.split(tag)) == 1}
        self._tags = re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")

    def encode(self, chat: Chat) -> list[int]:
        if chat.tools or chat.template_args or any(each.keys() - {"role", "content", "name"} for each in chat.messages):
            raise ValueError("tools, reasoning and template_args are not rendered.")
        messages = list(map(self._template.adapt, map(dict, chat.messages)))
        masked = list(map(self._mask_message, messages))
        ending = chat.continue_last, chat.add_generation_prompt
        text = self._template.render(messages, *ending)
        masked_text = text if masked == messages else self._template.render(masked, *ending)
        pieces = self._controls.split(self._unescape(masked_text, text))
        if pieces[1::2] == self._controls.split(text)[1::2]:
            token_ids = list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
            # A normaliser or the vocabulary can make a control token of text that does not spell one. They can also
            # miss one of the template's, so the tokens that were found need only be a subsequence of those.
            own_ids = (self._controls.id_of[name] for name in pieces[1::2])
            if all(token_id in own_ids for token_id in token_ids if token_id in self._controls.ids):
                return token_ids
        return self._controls.encode([piece.translate(self._restore) for piece in pieces])

    def _unescape(self, text: str, plain_text: str) -> str:
        """A template that writes JSON in ASCII, or a repr, turns the placeholders into escapes."""
        for placeholder in self._restore if "\\ud" in text else ():
            if (escape := f"\\u{placeholder:x}") not in plain_text:
                text = text.replace(escape, chr(placeholder))
        return text

    def _mask_message(self, message: Message) -> Message:
        masked = dict(message)
        for key, value in message.items():
            if isinstance(value, list):
                masked[key] = [part | {"text": self._mask(part["text"])} for part in value]
            elif key != "role" or not self._template.knows(value):  # Some templates build <|user|> from the role.
                masked[key] = self._mask(value)
        return masked

    def _mask(self, text: str) -> str:
        if text.strip().lower() in self._names:  # The template could supply both ends of a token.
            return text.translate(self._hide_all)
        pieces = self._tags.split(text)
        pieces[::2] = [piece.translate(self._hide_ends) for piece in pieces[::2]]
        return "".join(pieces)
