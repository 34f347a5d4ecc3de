"""/tokenize and /detokenize, with vLLM's fields."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from shardstep.cluster.api.errors import InvalidRequest
from shardstep.cluster.api.validation import Flag
from shardstep.cluster.openai.bodies import CHAT_NAMES, ChatFields
from shardstep.cluster.openai.fields import Json, malformed, naming_fields, refuse_the_rest
from shardstep.cluster.text.tokenizer import Tokenizer

TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"
_MAX_DETOKENIZED = 1 << 18  # A token can stand for hundreds of characters. A longer context raises this.

Tokenize = Callable[[Any, bool], list[int]]
"""Checks a prompt against the limits, and gives its ids. The flag adds special tokens to text."""


class _Flags(BaseModel):
    return_token_strs: Flag = False
    add_special_tokens: Flag = True


def answer_tokenize(tokenize: Tokenize, tokenizer: Tokenizer, max_context: int, body: Json) -> Json:
    flags, prompt = _Flags.model_validate(body), body.get("prompt")
    if "messages" in body:
        refuse_the_rest(
            body, {"model", "return_token_strs", *ChatFields.model_fields}, {"add_special_tokens": (False,)}
        )
        with naming_fields(CHAT_NAMES):
            token_ids = tokenize(ChatFields.model_validate(body).chat(), False)
    elif isinstance(prompt, str):
        refuse_the_rest(body, {"model", "prompt", *_Flags.model_fields}, {})
        # A request may not be empty, but empty text has its tokens like any other.
        token_ids = (tokenize if prompt else tokenizer.encode)(prompt, flags.add_special_tokens)
    else:
        raise malformed("prompt", "text, unless the body has messages", prompt)
    names = tokenizer.token_names(token_ids) if flags.return_token_strs else None
    return {"count": len(token_ids), "max_model_len": max_context, "tokens": token_ids, "token_strs": names}


def answer_detokenize(tokenize: Tokenize, tokenizer: Tokenizer, max_context: int, body: Json) -> Json:
    refuse_the_rest(body, {"model", "tokens"}, {})
    tokens, most = body.get("tokens"), max(max_context, _MAX_DETOKENIZED)
    if not isinstance(tokens, list) or (tokens and isinstance(tokens[0], dict)):
        raise malformed("tokens", "a list of token ids", tokens)
    if len(tokens) > most:
        raise InvalidRequest(f"tokens has {len(tokens):,} ids; the limit is {most:,}.", "tokens")
    with naming_fields({"prompt": "tokens"}):
        token_ids = tokenize(tokens, False) if tokens else []
    return {"prompt": tokenizer.decode(token_ids, skip_special_tokens=False)}
