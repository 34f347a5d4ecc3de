"""Which format a model's replies have, from the model's own files."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.replies.formats import CALLS_BY_SIGNS, FORMATS_BY_SIGNS, REASONING_BY_SIGNS, Calls, ReplyFormat
from shardstep.cluster.replies.response_template import convert
from shardstep.cluster.replies.syntax import Syntax

logger = logging.getLogger(__name__)
_Format = TypeVar("_Format")


def find_syntax(tokenizer: Any, response_template: str | None) -> Syntax:
    """`tokenizer` is transformers', or None. `response_template` is a file that replaces what the model's files say."""
    added = {} if tokenizer is None else tokenizer.added_tokens_decoder
    # These are the tokens that llguidance takes for special.
    whole = {
        token_id: token.content
        for token_id, token in added.items()
        if token.special or (token.content.startswith("<") and token.content.endswith(">"))
    }
    if response_template:
        try:
            return Syntax(convert(json.loads(Path(response_template).expanduser().read_bytes())), whole)
        except (OSError, ValueError) as error:
            raise InvalidOption(f"The response_template {response_template} cannot be used: {error}") from None
    templates = getattr(tokenizer, "chat_template", None) or ""
    source = "\n".join(templates.values()) if isinstance(templates, Mapping) else templates
    found = _recognise(source, {token.content for token in added.values()})
    if shipped := getattr(tokenizer, "response_template", None):
        try:
            found = _prefer_shipped(convert(shipped), found)
        except ValueError as error:
            logger.warning("The model's own response_template is left unused: %s", error)
    return Syntax(found, whole)


def _recognise(template: str, tokens: set[str]) -> ReplyFormat:
    """A template need not spell the markers that only the model writes, so the tokeniser has a say too."""
    in_template, in_tokens = template.__contains__, tokens.__contains__
    calls = _first(CALLS_BY_SIGNS, in_template)
    # A template that writes calls with other markers has a format of its own, whatever tokens it inherited.
    if not calls and "tools" in template and "tool_calls" not in template:
        calls = _first(CALLS_BY_SIGNS, in_tokens)
    reasoning = _first(REASONING_BY_SIGNS, in_template) or _first(REASONING_BY_SIGNS, in_tokens)
    return _first(FORMATS_BY_SIGNS, in_template) or ReplyFormat(reasoning, calls)


def _first(table: Mapping[tuple[str, ...], _Format], has: Callable[[str], bool]) -> _Format | None:
    return next((each for signs, each in table.items() if all(map(has, signs))), None)


def _prefer_shipped(shipped: ReplyFormat, known: ReplyFormat) -> ReplyFormat:
    """Where the two describe the same calls, the known format is kept, since it also has their variants and ids."""
    if not shipped.calls or (known.calls and _outline(known.calls) == _outline(shipped.calls)):
        return (
            known
            if known.frame
            else replace(shipped, reasoning=shipped.reasoning or known.reasoning, calls=known.calls)
        )
    return replace(shipped, reasoning=shipped.reasoning or known.reasoning)


def _outline(calls: Calls) -> tuple[str, type, bool]:
    return calls.opening, type(calls.arguments), '"{name}"' in calls.heads[0]
