"""From a chat to token ids, such that only the chat template can write a control token.

A chat is rendered twice, as it is and masked. The control tokens of the second text are the template's own, however
the template cuts or joins what it is given. If the first text has no others, it is tokenised as transformers would.
Otherwise the second text is cut at the template's tokens, and what lies between them is restored and tokenised as text.

The `sanitize_control_tokens` of recent transformers sees only whole tokens within one string, and alters the text.
"""

from typing import Any

from jinja2 import TemplateError

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.text.controls import ControlTokens
from shardstep.cluster.text.masking import Masker
from shardstep.cluster.text.omissions import OmissionGuard
from shardstep.cluster.text.template import ChatTemplate
from shardstep.cluster.text.tool_adapter import ToolAdapter


class ChatEncoder:
    """Encodes the chats that involve tools, or the others, with one template. Safe to call from several threads."""

    def __init__(self, tokenizer: Any, source: str, for_tools: bool) -> None:
        """`tokenizer` is transformers' own, and `source` is the text of the template."""
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, source)
        added = tokenizer.added_tokens_decoder.values()
        self._tools = ToolAdapter(self._template, {token.content for token in added}) if for_tools else None
        self._controls = ControlTokens(tokenizer, self._template, self._tools.forms.sample if self._tools else None)
        self._masker = Masker(self._controls, self._template, {token.content for token in added if token.special})
        self._guard = OmissionGuard(self._render)

    def encode(self, chat: Chat) -> list[int]:
        chat = self._template.adapt(chat)
        chat = self._guard.keep_whole(self._tools.adapt(chat) if self._tools else chat)
        masked = self._masker.mask(chat)
        try:
            text = self._render(chat)
        except TemplateError as error:  # Some templates refuse text that spells one of their control tokens.
            try:
                return self._encode_masked(self._masker.unescape(self._render(masked), ""))
            except TemplateError:
                raise error from None
        masked_text = text if masked == chat else self._render(masked)
        masked_text = self._masker.unescape(masked_text, text)
        if (own_names := self._controls.split(masked_text)[1::2]) == self._controls.split(text)[1::2]:
            token_ids = list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
            # A normaliser or the vocabulary can make a control token of text that does not spell one. They can also
            # miss one of the template's, so the tokens that were found need only be a subsequence of those.
            own_ids = (self._controls.id_of[name] for name in own_names)
            if all(token_id in own_ids for token_id in token_ids if token_id in self._controls.ids):
                return token_ids
        return self._encode_masked(masked_text)

    def _encode_masked(self, text: str) -> list[int]:
        return self._controls.encode(list(map(self._masker.restore, self._controls.split(text))))

    def _render(self, chat: Chat) -> str:
        return self._tools.render(chat) if self._tools else self._template.render(chat)
