"""A reply format in terms of one model's tokens.

A marker that the tokeniser has as a token counts only as that token. The same characters in several tokens are text,
as when a model quotes what a tool returned. In the parser's input such a token is a mark: a lone surrogate, which no
decoded text holds. Every other marker is matched as text.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import astuple

from shardstep.cluster.replies.formats import ReplyFormat

SPACE = r"[ \t\n]{0,8}"
"""It is bounded so that a grammar cannot let a model write white space for ever."""
BARRIER = "\udc00"
"""The mark of any other token that gives no text. A marker in text cannot reach across it."""

Piece = int | str
"""A token id, or a regex that means the same to Python and to llguidance."""

_SLOTS = {"{id}": "[A-Za-z0-9_]{1,32}", "{key}": ".+?"}


class Syntax:
    def __init__(self, reply_format: ReplyFormat, whole_tokens: Mapping[int, str]) -> None:
        """`whole_tokens` are the added tokens that a grammar can match only by their ids."""
        self.format, self.whole_tokens = reply_format, whole_tokens
        patterns = "\0".join(_texts_in(astuple(reply_format)))
        self.id_of = {name: token_id for token_id, name in whole_tokens.items() if name.strip() and name in patterns}
        self.marks = {token_id: chr(ord(BARRIER) + 1 + index) for index, token_id in enumerate(self.id_of.values())}
        ends = reply_format.calls.ends if reply_format.calls else ()
        self.end_token_ids = frozenset(self.id_of[name] for name in ends if name in self.id_of)
        names = map(re.escape, sorted(self.id_of, key=len, reverse=True))
        self._parts = re.compile(f"({'|'.join([*names, '{name}', *_SLOTS])})")

    def pieces(self, pattern: str, **slots: str) -> list[Piece]:
        """`slots` has a regex for `name`, and may have one for `key`. No two regexes in the result are neighbours."""
        regexes = _SLOTS | {f"{{{slot}}}": regex for slot, regex in slots.items()}
        pieces: list[Piece] = [""]
        # Without a space after its name, `read json` would be a call of `readjson` too.
        regexes["{name}"] = regexes.get("{name}", "") + "[ \\t\\n]" * bool(re.search(r"\{name\}\s+\w", pattern))
        for part in self._parts.split(pattern):
            if part in self.id_of:
                pieces += [self.id_of[part], ""]
            else:
                pieces[-1] = f"{pieces[-1]}{regexes[part] if part in regexes else _flexible(part)}"
        return [piece for piece in pieces if piece != ""]

    def regex(self, pattern: str, **slots: str) -> str:
        """The pattern as the parser matches it."""
        return "".join(self.marks[each] if isinstance(each, int) else each for each in self.pieces(pattern, **slots))

    def spell(self, pattern: str) -> list[int | str]:
        """The token ids and the plain texts of a pattern that has no slot."""
        return [self.id_of.get(part, part) for part in self._parts.split(pattern) if part]


def escape(text: str) -> str:
    """A regex for exactly this text."""
    return "".join(each if each.isalnum() or not each.isascii() else rf"\x{ord(each):02x}" for each in text)


def _flexible(text: str) -> str:
    text = re.sub(r'(?<=\{)(?=")|(?<!\s)(?=\})', " ", text)  # JSON may have white space inside its braces.
    return SPACE.join(map(escape, re.split(r"\s+", text)))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from _texts_in(each)
