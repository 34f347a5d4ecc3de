"""Writing rules in llguidance's dialect of Lark.

Its lexer is greedy and never goes back. So free text that ends at a marker is one lazy lexeme with that marker, and
white space belongs to the lexeme after it.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from hashlib import sha256
from itertools import groupby, takewhile

from shardstep.cluster.replies.syntax import Piece, Syntax

ANY = "/(?s:.*)/"


def short_hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:12]


class Lark:
    """A set of rules. A rule is named after its body, so the sets of several tools share what they have in common."""

    def __init__(self, syntax: Syntax, eos_token_ids: Collection[int], special_ids: Collection[int] = ()) -> None:
        self.syntax, self._eos_token_ids, self._special_ids = syntax, eos_token_ids, special_ids
        self.rules: dict[str, str] = {}

    def write(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self.rules}.items())

    def rule(self, *alternatives: str) -> str:
        body = " | ".join(each.strip() or '""' for each in alternatives)
        self.rules[name := f"r{short_hash(body)}"] = body
        return name

    def lexeme(self, body: str) -> str:
        """Only in a lexeme do `&` and `~` work."""
        self.rules[name := f"L{short_hash(body).upper()}"] = body
        return name

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it matches, whatever longer ones might."""
        self.rules[f"z{short_hash(body)}[lazy]"] = body
        return f"z{short_hash(body)}"

    def pieces(self, pattern: str, **slots: str) -> list[Piece]:
        """An EOS token ends a reply, so a pattern stops before one."""
        return list(takewhile(lambda each: each not in self._eos_token_ids, self.syntax.pieces(pattern, **slots)))

    def pattern(self, pattern: str, **slots: str) -> str:
        return sequence(self.pieces(pattern, **slots))

    @cached_property
    def other_tokens(self) -> frozenset[int]:
        """The added tokens that are text, though no regex matches them. A special one could begin a user's turn."""
        added = frozenset(self.syntax.whole_tokens.keys() - self.syntax.marks.keys())
        return added.difference(self._eos_token_ids, self._special_ids)

    def text(self, tokens: Collection[int], characters: str = "/(?s:.+)/") -> str:
        """Any number of these tokens and characters."""
        return self.rule(f"{characters}? ({token_set(tokens)} {characters}?)*" if tokens else f"{characters}?")

    def until(self, pattern: str, tokens: Collection[int]) -> str:
        """Any characters and any of these tokens, up to and including the pattern's first occurrence."""
        first, *rest = self.pieces(pattern)
        if isinstance(first, int):
            return f"{self.text(set(tokens) - {first})} {sequence([first, *rest])}"
        before = f"(/(?s:.+)/? {token_set(tokens)})* " if tokens else ""
        return self.rule(f"{before}{self.lazy(f'{ANY} /{first}/')} {sequence(rest)}")


def sequence(pieces: Iterable[Piece]) -> str:
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else f"/{piece}/" for piece in pieces)


def token_set(token_ids: Collection[int]) -> str:
    runs = (list(run) for _, run in groupby(enumerate(sorted(token_ids)), key=lambda pair: pair[1] - pair[0]))
    return f"<[{','.join(f'{run[0][1]}-{run[-1][1]}' for run in runs)}]>"
