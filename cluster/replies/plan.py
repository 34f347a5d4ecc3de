"""What one request's replies may hold. The parser and the grammar are made from the same plan, so that they agree."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal

from shardstep.cluster.replies.arguments import Parameters
from shardstep.cluster.replies.formats import Calls
from shardstep.cluster.replies.syntax import Syntax

Place = Literal["start", "reasoning", "text", "call"]
"""`start` is before a message's first words, where a marker may say what the message is."""

_ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class ReplyPlan:
    syntax: Syntax
    place: Place = "start"
    """Where the prompt leaves off."""
    may_reason: bool = False
    """Whether reasoning may begin at the start."""
    follows_reasoning: bool = False
    """Whether the prompt ends with the close of the reasoning."""
    continues: bool = False
    """Whether the reply goes on with text that the prompt began."""
    has_grammar: bool = False
    has_free_text: bool = True
    """If not, the text fits a `json_schema` or a `regex`, or there is none."""
    keeps_newlines: bool = False
    """Whether newlines straight after the reasoning belong to the text, as they do if a `regex` allows them."""
    calls: Calls | None = None
    """None if no tool may be called."""
    tools: Mapping[str, Parameters] = field(default_factory=dict, hash=False)
    id_seed: bytes = b""
    num_earlier_calls: int = 0

    def call_id(self, choice: int, index: int, name: str) -> str:
        assert self.calls is not None
        if self.calls.ids == "name and count":
            return f"functions.{name}:{self.num_earlier_calls + index}"
        digest = sha256(self.id_seed + f"{choice} {index} {name}".encode()).digest()
        characters = "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)
        return characters[:9] if self.calls.ids == "nine characters" else f"call_{characters[:24]}"
