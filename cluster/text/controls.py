"""A model's control tokens, and tokenising in which only chosen occurrences of them count.

Control tokens are the special tokens, and the other added tokens with which the chat template marks turns, such as
DeepSeek's tokens for the user and the assistant, or Qwen's `<tool_response>`. In a chat that involves tools, so are
those that mark tools, calls, results and reasoning. Other added tokens are ordinary vocabulary.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

from shardstep.cluster.text.template import ChatTemplate


class ControlTokens:
    def __init__(self, tokenizer: Any, template: ChatTemplate, tool_sample: str | None = None) -> None:
        """`tool_sample` is what the template writes around tools, or None for the chats that involve none."""
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._added = dict(tokenizer.added_tokens_decoder)
        special_ids = set(tokenizer.all_special_ids)
        self.reasoning_tags = frozenset(
            token.content
            for token_id, token in self._added.items()
            if tool_sample is not None and not (token.special or token_id in special_ids)
            if _marks_reasoning(token.content)
        )
        """A message may still hold these, such as `<think>`, since replies hold them and come back as messages."""
        self.id_of: dict[str, int] = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.content.strip()
            and (
                token.special
                or token_id in special_ids
                or token.content in self.reasoning_tags
                or _marks_turns(token.content, template, tool_sample)
            )
        }
        self.ids = frozenset(self.id_of.values()) - {tokenizer.unk_token_id}
        """The control tokens' ids, except the unknown token's, which any text may give."""
        self._pattern = re.compile(f"({_any_of(self.id_of)})")

    def split(self, text: str) -> list[str]:
        """Returns text at the even indices, and the names of control tokens at the odd ones."""
        return self._pattern.split(text)

    def encode(self, pieces: list[str]) -> list[int]:
        """Tokenise pieces laid out as by `split`. The even ones give no control token, whatever they spell."""
        return self._encode_in_python(pieces) if self._backend is None else self._encode_in_rust(pieces)

    def _encode_in_rust(self, pieces: list[str]) -> list[int]:
        """Encodes in one pass, so that spaces at the start and around control tokens are treated as in any text."""
        backend, aliases, added_ids = self._aliased
        encoding = backend.encode("".join(aliases[piece] if i % 2 else piece for i, piece in enumerate(pieces)))
        control_ids = {aliases[name]: self.id_of[name] for name in pieces[1::2]}
        token_ids = []
        for token_id, token in zip(encoding.ids, encoding.tokens, strict=True):
            if token.strip() in control_ids:
                token_ids.append(control_ids[token.strip()])
            else:
                token_ids += self._as_text(added_ids.get(token_id, token_id))
        return token_ids

    def _encode_in_python(self, pieces: list[str]) -> list[int]:
        token_ids, names = [], [None, *pieces[1::2], None]
        for before, text, after in zip(names, pieces[::2], names[1:], strict=False):
            text = text.lstrip() if before and self._added[self.id_of[before]].rstrip else text
            text = text.rstrip() if after and self._added[self.id_of[after]].lstrip else text
            tokens = self._tokenizer.tokenize(text, split_special_tokens=True) if text else []
            for token_id in self._tokenizer.convert_tokens_to_ids(tokens):
                token_ids += self._as_text(token_id)
            token_ids += [self.id_of[after]] if after else []
        return token_ids

    def _as_text(self, token_id: int) -> list[int]:
        """Some vocabularies, such as Unigram's, reach a control token from plain text. It is then spelled out."""
        if token_id not in self.ids:
            return [token_id]
        name = self._added[token_id].content
        if self._backend is None:
            return list(self._tokenizer.convert_tokens_to_ids(list(name)))
        return [token.id for character in name for token in self._backend.model.tokenize(character)]

    @cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A second tokeniser on the same vocabulary, which knows each control token only by an unguessable alias.

        It is returned with each name's alias, and the model's id for each of its ids of an ordinary added token.
        """
        import tokenizers

        original: Any = self._backend
        backend: Any = tokenizers.Tokenizer(original.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(original, step) is not None:
                setattr(backend, step, getattr(original, step))
        ordinary = {token_id: token for token_id, token in self._added.items() if token.content not in self.id_of}
        # U+FDD0 is a noncharacter, so no other added token can overlap an alias.
        aliases = {name: f"\ufdd0{secrets.token_hex(12)}\ufdd0" for name in self.id_of}
        renamed = [
            tokenizers.AddedToken(aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for token in self._added.values()
            if token.content in aliases
        ]
        backend.add_tokens([*ordinary.values(), *renamed])
        return backend, aliases, {backend.token_to_id(token.content): token_id for token_id, token in ordinary.items()}


def _is_markup(name: str) -> bool:
    return bool(re.search(r"\w", name) and re.search(r"[^\w\s\N{LOWER ONE EIGHTH BLOCK}]", name))


def _marks_reasoning(name: str) -> bool:
    return _is_markup(name) and bool(re.search("think|thought|reason", name, re.IGNORECASE))


def _marks_turns(name: str, template: ChatTemplate, tool_sample: str | None) -> bool:
    if not _is_markup(name) or _marks_reasoning(name):
        return False
    if tool_sample is not None and (name in tool_sample or "tool" in name.lower()):
        return True
    # The source also shows the markers of rarer turns, but only this form tells them from tags in its prose.
    return name in template.sample or (
        name.startswith(("<|", "<\N{FULLWIDTH VERTICAL LINE}")) and name in template.source
    )


def _any_of(names: Iterable[str]) -> str:
    """A regex for the longest of these names. It is a trie, so its speed does not depend on how many there are."""
    ordered = sorted(names)
    by_first = groupby(filter(None, ordered), key=lambda name: name[0])
    branches = [re.escape(first) + _any_of(name[1:] for name in alike) for first, alike in by_first]
    branches += [""] if "" in ordered else []
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
